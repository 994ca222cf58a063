//! Makes a target's table, or gives one that exists the batch's columns.

use std::collections::HashMap;

use super::holds;
use crate::error::{Error, Result};
use crate::load::reshape::{Reshape, column_list};
use crate::load::step::Step;
use crate::model::{quote_identifier, quote_literal};
use crate::postgres::Target;
use crate::replay::batch::BatchAction;

/// Postgres cuts a longer name short, which could make it another's.
const LONGEST_NAME: usize = 63;
/// Marks the tables, keys and types that walden made, and so may alter freely.
pub(super) const OURS: &str = "'made by walden load'";

/// A table that is ready for a batch's rows.
pub(super) struct Prepared {
    /// Its name, for reading and deleting: without any inheritance children.
    pub only: String,
    /// The batch's columns that it does not generate.
    pub written: Vec<usize>,
    /// Whether it has columns beside the batch's, whose values must stay.
    pub has_own_columns: bool,
    needs_key: bool,
}

pub(super) fn require_short_names(step: &Step) -> Result<()> {
    let name = &step.after.name;
    if name.schema.len().max(name.name.len()) > LONGEST_NAME {
        return Err(Error::settings(format_args!(
            "{name} is longer than Postgres's {LONGEST_NAME} bytes; give it another name with --map"
        )));
    }
    Ok(())
}

pub(super) fn prepare(target: &mut Target, step: &Step, is_replica: bool) -> Result<Prepared> {
    let (name, columns) = (step.after.name.sql(), &step.after.columns);
    let oid = format!("to_regclass({})", quote_literal(&name));
    let found = target.query(&format!(
        "select relkind, obj_description(oid, 'pg_class') = {OURS},
                exists (select from pg_trigger where tgenabled = 'O' and tgconstrindid not in (select indexrelid from pg_index where not indimmediate)
                        and (tgrelid = c.oid or tgrelid in (select relid from pg_partition_tree(c.oid)))),
                (select conname from pg_constraint where conrelid = c.oid and obj_description(oid, 'pg_constraint') = {OURS})
         from pg_class c where oid = {oid}"
    ))?;
    let Some([kind, ours, has_triggers, our_key]) = found.first().map(Vec::as_slice) else {
        let definitions = Vec::from_iter(
            columns.iter().map(|it| format!("{} {}", quote_identifier(&it.name), it.type_name)),
        );
        target.query(&format!(
            "create table {name} ({}); comment on table {name} is {OURS}",
            definitions.join(", ")
        ))?;
        return Ok(Prepared {
            only: name,
            written: (0..columns.len()).collect(),
            has_own_columns: false,
            needs_key: true,
        });
    };
    let is = |value: &Option<String>, expected| value.as_deref() == Some(expected);
    if is(has_triggers, "t") && !is_replica {
        return Err(Error::settings(format_args!(
            "{} has foreign keys or triggers, which would act on rows that the source has already acted on; load as a \
             superuser, or after GRANT SET ON PARAMETER session_replication_role to this role",
            step.after.name
        )));
    }
    let only = if is(kind, "p") { name.clone() } else { format!("only {name}") };
    let mut needs_key = false;
    if step.action() == BatchAction::Replace {
        if step.before.is_none() && !step.resync && holds(target, &format!("exists (select from {only})"))? {
            return Err(Error::settings(step.not_ours()));
        }
        // TRUNCATE would show an empty table to readers that began before it.
        target.query(&format!("delete from {only}"))?;
        let same_key = step
            .before
            .as_ref()
            .is_some_and(|it| (it.table, &it.reached.key) == (step.after.table, &step.after.reached.key));
        if let Some(key) = our_key.as_ref().filter(|_| !same_key) {
            let own =
                step.before.iter().flat_map(|before| before.columns.iter().filter(|it| before.is_key(it)));
            let nullable: String = own
                .map(|it| {
                    format!(
                        ", alter {} drop identity if exists, alter {0} drop not null",
                        quote_identifier(&it.name)
                    )
                })
                .collect();
            target
                .query(&format!("alter table {name} drop constraint {}{nullable}", quote_identifier(key)))?;
        }
        needs_key = is(ours, "t")
            && !holds(
                target,
                &format!("exists (select from pg_index where indrelid = {oid} and indisprimary)"),
            )?;
    }
    let mut present = present_columns(target, &oid)?;
    if step.reshapes() {
        target.query(&alter_columns(step, &mut present).join(";"))?;
    }
    let written = (0..columns.len())
        .filter(|at| !present.get(&columns[*at].name).is_some_and(|it| it.generated))
        .collect();
    let has_own_columns =
        present.iter().any(|(name, it)| !it.generated && columns.iter().all(|column| column.name != *name));
    Ok(Prepared { only, written, has_own_columns, needs_key })
}

struct Present {
    type_name: String,
    generated: bool,
}

fn present_columns(target: &mut Target, oid: &str) -> Result<HashMap<String, Present>> {
    let rows = target.query(&format!(
        "select attname, format_type(atttypid, atttypmod), nullif(attgenerated, '') from pg_attribute
         where attrelid = {oid} and attnum > 0 and not attisdropped"
    ))?;
    let column = |row: &Vec<Option<String>>| {
        Some((row[0].clone()?, Present { type_name: row[1].clone()?, generated: row[2].is_some() }))
    };
    Ok(rows.iter().filter_map(column).collect())
}

/// Passes over what somebody has already done by hand. `present` follows the renames and drops.
fn alter_columns(step: &Step, present: &mut HashMap<String, Present>) -> Vec<String> {
    let (reshape, table, mut sql) = (Reshape::of(step), step.after.name.sql(), Vec::new());
    let replacing = step.action() == BatchAction::Replace;
    for (from, to) in &reshape.renames {
        if let Some(column) = present.remove(from) {
            sql.push(format!(
                "alter table {table} rename {} to {}",
                quote_identifier(from),
                quote_identifier(to)
            ));
            present.insert(to.clone(), column);
        }
    }
    for ((new, source), column) in step.after.columns.iter().zip(&reshape.sources).zip(&step.columns) {
        let (name, type_name) = (quote_identifier(&new.name), &new.type_name);
        let alter = format!("alter table {table}");
        sql.extend(match (present.get(&new.name), source, step.default_of(column).map(quote_literal)) {
            (None, None, Some(default)) => Some(format!(
                "{alter} add {name} {type_name} default {default}; {alter} alter {name} drop default"
            )),
            (None, _, _) if source.is_none() || replacing => Some(format!("{alter} add {name} {type_name}")),
            (Some(has), None, Some(default)) if !has.generated => {
                Some(format!("update {table} set {name} = {default} where {name} is null"))
            }
            (Some(has), Some(old), _) if old.type_name != *type_name && has.type_name != *type_name => {
                let through_text = replacing || column.pg_type.oid >= crate::manifest::FIRST_USER_OID;
                let using = if through_text && !has.generated {
                    format!("using {name}::text::{type_name}")
                } else {
                    String::new()
                };
                Some(format!("{alter} alter {name} type {type_name} {using}"))
            }
            _ => None,
        });
    }
    for name in reshape.drops.iter().filter(|name| present.remove(*name).is_some()) {
        sql.push(format!("alter table {table} drop {}", quote_identifier(name)));
    }
    sql
}

/// An index is built fastest over all its rows at once.
pub(super) fn finish(target: &mut Target, step: &Step, table: &Prepared) -> Result<()> {
    let (after, name) = (&step.after, step.after.name.sql());
    if table.needs_key && !after.reached.key.is_empty() {
        let key = column_list(after.columns.iter().filter(|column| after.is_key(column)), "");
        let made = target.query(&format!(
            "alter table {name} add primary key ({key});
             select conname from pg_constraint where conrelid = to_regclass({}) and contype = 'p'",
            quote_literal(&name)
        ))?;
        for constraint in made.iter().flatten().flatten() {
            target.query(&format!(
                "comment on constraint {} on {name} is {OURS}",
                quote_identifier(constraint)
            ))?;
        }
    }
    Ok(())
}
