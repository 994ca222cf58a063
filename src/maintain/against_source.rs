//! Compares every row of the archive with the source's, at one point.
//!
//! Each side sums its rows' hashes into buckets by key, which takes no memory to speak of. Only
//! where sums differ are both sides read again, to name the keys.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::archive::Archive;
use crate::columns::Rows;
use crate::error::{Error, Failure, Result};
use crate::manifest::Capture;
use crate::model::{Column, Point, Position, Schema};
use crate::postgres::catalog::Relation;
use crate::postgres::{ExportedSnapshot, Sql, types};
use crate::replay::plan::{self, LeafPlan};
use crate::replay::{RowSink, Selection, read_state};
use crate::runtime::lock;
use crate::snapshot::{Copier, LeafCopy, RangeSink};

const BUCKETS: usize = 4096;
/// About how many rows of each side are held to find the keys that differ.
const MOST_ROWS_EXAMINED: u64 = 250_000;

#[derive(Debug, Serialize)]
pub struct SourceReport {
    pub position: Position,
    pub tables: Vec<TableVerdict>,
    /// Tables that the archive is meant to capture and does not, or not yet.
    pub not_archived: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct TableVerdict {
    pub table: String,
    pub source_rows: u64,
    pub archive_rows: u64,
    /// Why it could not be compared.
    pub unknown: Option<String>,
    pub differences: Vec<Difference>,
    /// Whether there are more differences than are listed.
    pub more: bool,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub key: String,
    pub fault: &'static str,
}

/// `archive` reaches the snapshot's point.
pub fn compare_with_source(
    archive: &Archive,
    selection: &Selection,
    (copier, exported): (&Copier, &ExportedSnapshot),
    memory: usize,
) -> Result<SourceReport> {
    let position = archive.extent()?.1.position.at(exported.lsn);
    let (moment, chosen) = selection.state_at(archive, Point::Position(position))?;
    let sql = Sql::connect(&copier.source)?;
    let comparison =
        Comparison { archive, copier, exported, sql, position, memory, seed: RandomState::new().hash_one(0) };
    let mut verdicts = Vec::new();
    for (chosen, plans) in chosen.iter().zip(plan::state(archive, &chosen, moment)?) {
        let table = chosen.schema.name.to_string();
        let mut verdict = TableVerdict {
            table,
            source_rows: 0,
            archive_rows: 0,
            unknown: None,
            differences: Vec::new(),
            more: false,
        };
        let compared = plans.and_then(|plans| {
            plans.into_iter().try_for_each(|plan| comparison.leaf(plan, chosen.schema, &mut verdict))
        });
        match compared {
            Err(error) if error.failure == Failure::NeedsPerson => verdict.unknown = Some(error.to_string()),
            other => other?,
        }
        verdicts.push(verdict);
    }
    let (state, reading) = (archive.state(), &exported.reading);
    let archived: HashSet<_> =
        state.tables.values().flat_map(|table| table.live_leaves()).map(|leaf| leaf.oid).collect();
    let meant = |leaf: &Relation, capture: &Capture| {
        let ordinary = !leaf.in_extension && leaf.unlogged.is_none();
        capture.owns_publication
            && ordinary
            && capture.includes(&reading.lineage(leaf))
            && selection.includes(&leaf.name)
    };
    let missing = reading.leaves().filter(|(leaf, _)| {
        !archived.contains(&leaf.oid) && state.capture.as_ref().is_some_and(|it| meant(leaf, it))
    });
    Ok(SourceReport {
        position,
        tables: verdicts,
        not_archived: missing.map(|(leaf, _)| leaf.name.to_string()).collect(),
    })
}

struct Comparison<'a> {
    archive: &'a Archive,
    copier: &'a Copier,
    exported: &'a ExportedSnapshot,
    sql: Sql,
    position: Position,
    memory: usize,
    seed: u64,
}

impl Comparison<'_> {
    fn leaf(&self, mut plan: LeafPlan, schema: &Schema, verdict: &mut TableVerdict) -> Result<()> {
        let changed = || {
            Error::transient(format_args!("DDL changed {} during the comparison; try again", plan.leaf.name))
        };
        // The archive may not know yet of a column that was dropped just now.
        let facts = self
            .exported
            .reading
            .relations
            .get(&plan.leaf.oid)
            .and_then(|it| it.facts.as_ref())
            .ok_or_else(changed)?;
        plan.columns.retain(|column| facts.sent().any(|it| it.table_number == column.number));
        let schema = Schema { columns: plan.columns.clone(), ..schema.clone() };
        let describe = |pg_type| types::describe(&self.sql, pg_type, None);
        let copy = LeafCopy::new(
            plan.table,
            plan.leaf,
            &schema,
            String::new(),
            (self.exported, self.position),
            describe,
        )?;
        let copy = [copy.ok_or_else(changed)?];
        let key: Vec<_> = (0..plan.columns.len())
            .filter(|at| plan.key.is_empty() || plan.key.iter().any(|it| it.id == plan.columns[*at].id))
            .collect();

        let read_both = |examined: &[bool]| {
            let new_sink = || Tally {
                columns: &plan.columns,
                key: &key,
                seed: self.seed,
                examined,
                side: Side::default(),
            };
            let source = Mutex::new(None);
            self.copier.copy(
                self.exported,
                &copy,
                |_, _| new_sink(),
                |_, ranges, whole| {
                    *lock(&source) = whole.then(|| Side::sum(ranges));
                    Ok(())
                },
            )?;
            let source = lock(&source).take().ok_or_else(changed)?;
            Ok::<_, Error>((source, Side::sum(read_state(self.archive, &plan, self.memory, new_sink)?)))
        };
        let (source, archive) = read_both(&[false; BUCKETS])?;
        (verdict.source_rows, verdict.archive_rows) =
            (verdict.source_rows + source.count, verdict.archive_rows + archive.count);
        let mut differing = (0..BUCKETS).filter(|bucket| source.sums[*bucket] != archive.sums[*bucket]);
        let affordable = MOST_ROWS_EXAMINED * BUCKETS as u64 / source.count.max(archive.count).max(1);
        let mut examined = [false; BUCKETS];
        differing.by_ref().take(affordable.max(1) as usize).for_each(|bucket| examined[bucket] = true);
        verdict.more |= differing.next().is_some();
        if examined.contains(&true) {
            let (source, archive) = read_both(&examined)?;
            verdict.differences.extend(differences(source.rows, archive.rows));
        }
        Ok(())
    }
}

/// Rows are the text of their key and their hash.
fn differences(
    source: Vec<(String, u128)>,
    archive: Vec<(String, u128)>,
) -> impl Iterator<Item = Difference> {
    let mut by_key: BTreeMap<String, [(u64, u128); 2]> = BTreeMap::new();
    for (side, rows) in [source, archive].into_iter().enumerate() {
        for (key, hash) in rows {
            let (count, sum) = &mut by_key.entry(key).or_default()[side];
            (*count, *sum) = (*count + 1, sum.wrapping_add(hash));
        }
    }
    by_key.into_iter().filter(|(_, [source, archive])| source != archive).map(|(key, [source, archive])| {
        let fault = match source.0.cmp(&archive.0) {
            std::cmp::Ordering::Greater => "is missing from the archive",
            std::cmp::Ordering::Less => "is not in the source",
            std::cmp::Ordering::Equal => "differs",
        };
        Difference { key, fault }
    })
}

struct Side {
    count: u64,
    sums: Vec<u128>,
    /// Those of the examined buckets.
    rows: Vec<(String, u128)>,
}

impl Default for Side {
    fn default() -> Self {
        Side { count: 0, sums: vec![0; BUCKETS], rows: Vec::new() }
    }
}

impl Side {
    fn sum(parts: Vec<Side>) -> Side {
        parts.into_iter().fold(Side::default(), |mut total, part| {
            total.count += part.count;
            total.sums.iter_mut().zip(part.sums).for_each(|(total, part)| *total = total.wrapping_add(part));
            total.rows.extend(part.rows);
            total
        })
    }
}

struct Tally<'a> {
    columns: &'a [Column],
    key: &'a [usize],
    seed: u64,
    examined: &'a [bool],
    side: Side,
}

impl RowSink for Tally<'_> {
    type Output = Side;

    fn write(&mut self, rows: Rows) -> Result<()> {
        let (cells, all, mut bytes) =
            (rows.cells(self.columns), Vec::from_iter(0..self.columns.len()), Vec::new());
        self.side.count += rows.count as u64;
        for row in 0..rows.count {
            let mut hash = |columns: &[usize]| {
                bytes.clear();
                rows.identify(&cells, row, columns, &mut bytes);
                xxh3_128_with_seed(&bytes, self.seed)
            };
            let (bucket, content) = (hash(self.key) as usize % BUCKETS, hash(&all));
            self.side.sums[bucket] = self.side.sums[bucket].wrapping_add(content);
            if self.examined[bucket] {
                self.side.rows.push((rows.describe(self.columns, row, self.key), content));
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Side> {
        Ok(self.side)
    }
}

impl RangeSink for Tally<'_> {
    type Output = Side;

    fn write(&mut self, rows: Rows, _inexact: u64) -> Result<()> {
        RowSink::write(self, rows)
    }

    fn finish(&mut self) -> Result<Side> {
        Ok(std::mem::take(&mut self.side))
    }

    fn abandon(self) -> Result<()> {
        Ok(())
    }
}
