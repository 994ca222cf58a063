//! Random concurrent writes and DDL on real Postgres, with what each table held after every step.

use std::collections::BTreeMap;

use fastrand::Rng;
use walden::model::Lsn;

use super::{Postgres, Row, Session};

const SCHEMA: &str = "
    create type mood as enum ('first', 'second'); create type pair as (x int);
    create function large(seed int) returns text language sql as $$ select string_agg(md5(seed || '.' || n), '') from generate_series(1, 100) n $$;
    create table one (id int primary key, n int, big text, m mood default 'second');
    create table two (id int primary key, n int, big text, p pair default row(1));
    create table bag (id int, n int, big text);
    create table deferred (id int primary key deferrable initially deferred, n int, big text);
    create table parts (id int primary key, n int, big text) partition by range (id);
    create table parts_low partition of parts for values from (0) to (20);
    create table parts_high (big text, n int, id int not null); alter table parts attach partition parts_high for values from (20) to (40)";
pub const SETTLED: &str = "run --once";
pub const TABLES: [&str; 5] = ["one", "two", "bag", "deferred", "parts"];

/// What a step did to a table, as far as it bears on what may be refused.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Effect {
    Rows,
    /// Explainable by itself.
    Columns,
    AddedColumn,
    DroppedColumn,
    /// Explainable by itself, but not together with a change of columns.
    NewFile,
    /// Of two names. When it happened cannot be told, which makes points near it unknown.
    Swap,
    /// A column was dropped and added again, which is only an addition if no check had seen it.
    Replaced,
    Unexplainable,
}

pub struct History<'a> {
    postgres: &'a Postgres,
    pub random: Rng,
    /// Transactions that stay open over other steps, each in a session of its own.
    open: Vec<Session>,
    serial: u32,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub sql: String,
    pub effects: Vec<(&'static str, Effect)>,
    /// After the step: the point, and every table.
    pub point: Lsn,
    tables: BTreeMap<&'static str, Vec<Row>>,
}

impl<'a> History<'a> {
    pub fn new(postgres: &'a Postgres, seed: u64) -> History<'a> {
        postgres.run(SCHEMA);
        for table in TABLES {
            postgres.run(&format!(
                "insert into {table} (id, n, big) select n, 0, large(n) from generate_series(0, 39, 3) n"
            ));
        }
        History { postgres, random: Rng::with_seed(seed), open: Vec::new(), serial: 0, steps: Vec::new() }
    }

    fn session(&self) -> Session {
        let session = self.postgres.session();
        session.run("set lock_timeout = '30ms'");
        session
    }

    fn write(&mut self, table: &str) -> String {
        let (id, other, n) = (self.random.u32(..40), self.random.u32(..40), self.random.u32(..4));
        let big = if self.random.bool() { format!("large({other})") } else { "null".into() };
        match self.random.u32(..12) {
            0..3 => format!("insert into {table} (id, n, big) values ({id}, {n}, {big})"),
            3..5 => format!("update {table} set n = {n} where id % 4 = {id} % 4"),
            5..7 => format!("update {table} set id = {other} where id between {id} and {id} + 1"),
            7 => format!("update {table} set big = {big} where id between {id} and {id} + 3"),
            8 => format!("delete from {table} where id between {id} and {id} + 1"),
            9 => format!(
                "insert into bag select * from bag limit 2; update deferred set id = 39 - id; select pg_logical_emit_message({}, 'p', '{id}')",
                id < 20
            ),
            _ => match self.extra_columns(table).as_slice() {
                [] if table == "one" => format!("update one set m = enum_last(m) where id < {id}"),
                [] => format!("update {table} set n = n + 1"),
                extra => format!(
                    "update {table} set {} = '{n}' where id < {id}",
                    extra[self.random.usize(..extra.len())]
                ),
            },
        }
    }

    /// Some writes. Those that fail, and some that do not, are rolled back to a savepoint.
    fn writes(&mut self, session: &Session) -> String {
        let mut kept = Vec::new();
        for _ in 0..self.random.u32(1..5) {
            let table = TABLES[self.random.usize(..TABLES.len())];
            let write = self.write(table);
            match session.try_run(&format!(
                "savepoint s; {write}; set constraints all immediate; set constraints all deferred"
            )) {
                Ok(()) if self.random.u32(..6) > 0 => kept.push(write),
                _ => session.run("rollback to s"),
            }
        }
        kept.join("; ")
    }

    fn extra_columns(&self, table: &str) -> Vec<String> {
        let query = format!(
            "select attname from pg_attribute where attrelid = '{table}'::regclass and attname like 'x%' and attnum > 0 order by attnum"
        );
        self.postgres.rows(&query).into_iter().map(|mut row| row.remove(0).unwrap()).collect()
    }

    fn ddl(&mut self) -> (String, Vec<(&'static str, Effect)>) {
        use Effect::*;
        self.serial += 1;
        let (table, serial) = (TABLES[self.random.usize(..TABLES.len())], self.serial);
        let (mut extra, alter) = (self.extra_columns(table), format!("alter table {table}"));
        self.random.shuffle(&mut extra);
        let leaf = if table == "parts" { "parts_low" } else { table };
        let on = |effect| vec![(table, effect)];
        let kind =
            ["int", "int default 7", "text default 'old'", "numeric default 'NaN'", "bigint default 1"]
                [self.random.usize(..5)];
        match (self.random.u32(..30), &extra[..]) {
            (0..3, [x, ..]) => (format!("{alter} drop {x}"), on(DroppedColumn)),
            (3..6, [x, ..]) => (format!("{alter} rename {x} to x{serial}"), on(Columns)),
            (6, [x, y, ..]) => (format!("{alter} rename {x} to z; {alter} rename {y} to {x}; {alter} rename z to {y}"), on(Swap)),
            (7, [x, ..]) => (format!("{alter} drop {x}; {alter} add {x} {kind}"), on(Replaced)),
            (8..10, _) => (format!("truncate {leaf}"), on(NewFile)),
            (10, _) => (format!("vacuum full {table}"), on(if extra.is_empty() { NewFile } else { Unexplainable })),
            (11, _) => (format!("{alter} alter n type {} using n * 2 % 100", ["int", "bigint"][self.random.usize(..2)]), on(Unexplainable)),
            (12, _) => {
                let label = self.postgres.value("select enum_last(null::mood)");
                (format!("alter type mood rename value '{label}' to 'v{serial}'"), vec![("one", Unexplainable), ("two", Unexplainable)])
            }
            (13, _) => (format!("alter type pair add attribute a{serial} int"), vec![("one", Unexplainable), ("two", Unexplainable)]),
            (14, _) => (
                format!("alter publication walden drop table {table}; update {table} set n = 3; alter publication walden add table {table}"),
                on(Unexplainable),
            ),
            (15, _) => (
                format!("alter publication walden set (publish = 'insert'); update {table} set n = 2; alter publication walden set (publish = 'insert, update, delete, truncate')"),
                TABLES.map(|table| (table, Unexplainable)).into(),
            ),
            (16, _) => ("alter table parts detach partition parts_high".into(), vec![("parts", Unexplainable)]),
            (17..19, _) => (
                "alter table parts attach partition parts_high for values from (20) to (40)".into(),
                vec![("parts", Unexplainable)],
            ),
            (19, _) => (
                "create table parts_new partition of parts for values from (40) to (50); insert into parts (id) values (45)".into(),
                vec![("parts", Unexplainable)],
            ),
            (20..22, _) => ("drop table parts_new".into(), vec![("parts", Unexplainable)]),
            (22, _) => (
                "alter table one rename to z; alter table two rename to one; alter table z rename to two".into(),
                vec![("one", Swap), ("two", Swap)],
            ),
            (23, _) => (format!("alter table one replica identity {}", ["full", "default"][self.random.usize(..2)]), Vec::new()),
            // No hole by itself, but one together with another, or with a restart while walden is behind.
            (24, _) => (format!("alter type mood add value 'v{serial}'"), vec![("one", Unexplainable), ("two", Unexplainable)]),
            _ => (format!("{alter} add x{serial} {kind}"), on(AddedColumn)),
        }
    }

    pub fn step(&mut self) {
        let (session, mut effects) = (self.session(), Vec::new());
        let sql = match self.random.u32(..20) {
            0..4 => {
                let (sql, planned) = self.ddl();
                if session.try_run(&sql).is_ok() {
                    effects = planned;
                }
                sql
            }
            4..6 if self.open.len() < 2 => {
                session.run("begin");
                let sql = self.writes(&session);
                self.open.push(session);
                format!("left open: {sql}")
            }
            4..10 if !self.open.is_empty() => {
                let session = self.open.remove(self.random.usize(..self.open.len()));
                let (sql, end) =
                    (self.writes(&session), if self.random.u32(..4) > 0 { "commit" } else { "rollback" });
                session.run(end);
                format!("{sql}; {end} of an open one")
            }
            _ => {
                session.run("begin");
                let sql = self.writes(&session);
                session.run("commit");
                sql
            }
        };
        self.record(sql, effects);
    }

    pub fn commit_open_transactions(&mut self) {
        while let Some(session) = self.open.pop() {
            session.run("commit");
            self.record("commit of an open one".into(), Vec::new());
        }
    }

    pub fn record(&mut self, sql: String, mut effects: Vec<(&'static str, Effect)>) {
        let (point, tables) = (
            self.postgres.now().parse().unwrap(),
            BTreeMap::from(TABLES.map(|table| (table, self.postgres.table(table)))),
        );
        if let (Some(before), true) = (self.steps.last(), effects.is_empty()) {
            effects.extend(
                TABLES
                    .into_iter()
                    .filter(|table| before.tables[table] != tables[table])
                    .map(|table| (table, Effect::Rows)),
            );
        }
        self.steps.push(Step { sql, effects, point, tables });
    }

    /// What was done to a table in the steps after `from` up to `to`.
    pub fn effects(&self, table: &str, from: Lsn, to: Lsn) -> Vec<Effect> {
        let first = self.steps.partition_point(|step| step.point <= from);
        let steps = self
            .steps
            .iter()
            .enumerate()
            .skip(first)
            .take_while(|(at, _)| *at == 0 || self.steps[at - 1].point < to);
        steps
            .flat_map(|(_, step)| &step.effects)
            .filter(|(of, _)| *of == table)
            .map(|(_, effect)| *effect)
            .collect()
    }

    /// The stream does not say when DDL committed, so until a table's next change it may be given as
    /// it was before a column was added, dropped or renamed, or before a swap that was undone.
    pub fn is_right(&self, table: &str, at: usize, exported: &Vec<Row>) -> bool {
        let did = |step: &Step, kinds: &[Effect]| {
            step.effects.iter().any(|(of, effect)| *of == table && kinds.contains(effect))
        };
        let mut later = self.steps[at + 1..].iter().take_while(|step| step.sql != SETTLED);
        let barriers: &[_] = match later.any(|step| did(step, &[Effect::Swap])) {
            true => &[Effect::Rows, Effect::Unexplainable],
            false => &[Effect::Rows, Effect::Unexplainable, Effect::Swap],
        };
        let passable =
            |pair: &&[Step]| pair[0].tables[table] == pair[1].tables[table] || !did(&pair[1], barriers);
        let stale = self.steps[..=at].windows(2).rev().take_while(passable).count();
        // A replacement that loses the name before a check sees it leaves no sign that it ever had that name.
        let loses_name_unseen = |name: &str, replaced: usize| {
            let mut later = self.steps[replaced + 1..].iter().take_while(|step| step.sql != SETTLED);
            later.any(|step| {
                let is_dropped =
                    did(step, &[Effect::DroppedColumn]) && step.sql.ends_with(&format!(" {name}"));
                is_dropped
                    || (did(step, &[Effect::Columns]) && step.sql.contains(&format!(" rename {name} ")))
            })
        };
        // Otherwise the values of a column that has been replaced are never right again.
        let is_replaced = |name: &Option<String>, since: usize| {
            let name = name.as_deref().unwrap();
            (since + 1..=at).any(|index| {
                let step = &self.steps[index];
                let replaces =
                    did(step, &[Effect::Replaced]) && step.sql.contains(&format!(" drop {name}; "));
                replaces && !loses_name_unseen(name, index)
            })
        };
        (at - stale..=at).any(|then| {
            self.steps[then].tables[table] == *exported
                && !exported[0].iter().any(|name| is_replaced(name, then))
        })
    }
}

pub fn seeds(usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var("MODEL_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}
