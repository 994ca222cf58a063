//! Rolls snapshots forward: stores a leaf's replayed state, so that later points need nothing before it.

use std::sync::Mutex;

use arrow_array::RecordBatch;

use super::upkeep::{Chores, Done, plan_and_begin};
use crate::archive::{Archive, Keeper};
use crate::columns::{Rows, fields};
use crate::encode::FileEncoder;
use crate::error::{Error, Failure, Result};
use crate::manifest::{Content, DataFile, Leaf, LeafId, Progress, Snapshot, TableId, Upkeep, paths};
use crate::model::Position;
use crate::replay::plan::{self, LeafPlan};
use crate::replay::{Moment, RowSink, read_state};
use crate::runtime::{lock, threads_within};

/// Fewer bytes of changes than this cost a replay too little to matter.
const LEAST_WEIGHT: u64 = 1 << 20;
const LARGEST_PART: usize = 128 << 20;

pub(super) fn roll_outweighed(
    keeper: &mut Keeper,
    tables: &[TableId],
    chores: &Chores,
    done: &mut Done,
) -> Result<()> {
    for table in tables {
        let end = keeper.archive().extent()?.1;
        let due = plan_and_begin(keeper, |archive| {
            // While the catalog is ahead of the stream, a leaf's columns are not settled.
            let leaves =
                archive.state().tables[table].live_leaves().filter(|leaf| leaf.unchanged_through.is_none());
            let plans = plans(archive, *table, leaves, end.position)?.into_iter().flatten();
            Ok(plans.filter(is_outweighed).map(|plan| plan.leaf.id).collect())
        })?;
        for leaf in due {
            let Some(mut content) = roll(keeper, (*table, leaf), end, chores, done)? else { continue };
            // One a day is enough to keep replays short, and more would swell the checkpoints.
            let (archive, start) = (keeper.archive(), keeper.archive().extent()?.0.position);
            let previous = archive.state().tables[table].snapshots_of(leaf).next_back();
            let is_spare = |it: &&Snapshot| {
                it.copied.is_some() && start < it.position && it.time.day() == end.complete_through.day()
            };
            if let Some(spare) = previous.filter(is_spare) {
                content.removed = archive.files(&[*table], spare.position..=spare.position)?;
                content.removed.retain(|file| spare.has(file));
                content.upkeep.get_or_insert_default().dropped.push((*table, spare.id.clone()));
            }
            keeper.commit(content)?;
        }
    }
    Ok(())
}

/// Inserts alone leave nothing for a snapshot to shed.
fn is_outweighed(plan: &LeafPlan) -> bool {
    let snapshot: u64 =
        plan.files.iter().filter(|file| file.changes.is_none()).map(|file| file.decoded_size).sum();
    let newer = |file: &&DataFile| {
        plan.from < file.first && file.changes.as_ref().is_some_and(|it| it.updates + it.deletes > 0)
    };
    let changes: u64 = plan.files.iter().filter(newer).map(|file| file.decoded_size).sum();
    changes > snapshot.max(LEAST_WEIGHT)
}

/// The plan for each leaf's state at `at`, or why no snapshot can be rolled to there.
pub(super) fn plans<'a>(
    archive: &'a Archive,
    table: TableId,
    leaves: impl Iterator<Item = &'a Leaf>,
    at: Position,
) -> Result<Vec<Result<LeafPlan<'a>>>> {
    let table = &archive.state().tables[&table];
    let mut plans = plan::leaves(archive, table, leaves, Moment::at(at))?;
    let Some(schema) = table.schema_at(at) else { return Ok(plans) };
    let (earlier, later) = table.schemas.split_at(schema.version as usize);
    let mut later =
        later.iter().flat_map(|later| &later.columns).filter(|column| schema.index_of(column.id).is_none());
    if let Some(column) =
        later.find(|column| earlier.iter().any(|earlier| earlier.index_of(column.id).is_some()))
    {
        plans.fill_with(|| {
            Err(Error::needs_person(format_args!(
                "column {:?} of {} is absent just then",
                column.name, schema.name
            )))
        });
    }
    Ok(plans)
}

/// Stores the snapshot, and gives what commits it. None, with a note, if the leaf's state cannot be replayed.
pub(super) fn roll(
    keeper: &Keeper,
    (table, leaf): (TableId, LeafId),
    to: Progress,
    chores: &Chores,
    done: &mut Done,
) -> Result<Option<Content>> {
    let archive = keeper.archive();
    let own = &archive.state().tables[&table];
    let (id, stored) = (keeper.tag(), Mutex::new(Vec::new()));
    let written =
        plans(archive, table, [own.leaf(leaf)].into_iter(), to.position)?.remove(0).and_then(|plan| {
            let (base, schema) =
                plan.snapshot.zip(own.schema_at(to.position)).expect("a plan for state has both");
            let (position, time, copied) = (to.position, to.complete_through, Some(base.copied_at()));
            let snapshot = Snapshot {
                id,
                leaf,
                position,
                time,
                schema: schema.version,
                key: base.key.clone(),
                rows: 0,
                copied,
            };
            let part_bytes = (chores.memory / 2 / threads_within(chores.memory)).min(LARGEST_PART) as u64;
            let new_sink = || Parts {
                archive,
                plan: &plan,
                snapshot: &snapshot,
                part_bytes,
                encoder: FileEncoder::default(),
                inexact: 0,
                stored: &stored,
            };
            read_state(archive, &plan, chores.memory / 2, new_sink).map(|_| snapshot.clone())
        });
    let added: Vec<DataFile> = std::mem::take(&mut lock(&stored));
    match written {
        Err(error) if error.failure == Failure::NeedsPerson => {
            done.notes.push(format!("no snapshot was rolled forward, since {error}"));
            archive.store().delete_all(Vec::from_iter(added.into_iter().map(|file| file.path))).map(|()| None)
        }
        snapshot => {
            let snapshot = Snapshot { rows: added.iter().map(|file| file.rows).sum(), ..snapshot? };
            done.rolled_snapshots += 1;
            Ok(Some(Content {
                added,
                upkeep: Some(Upkeep { rolled: vec![(table, snapshot)], ..Upkeep::default() }),
                ..Content::default()
            }))
        }
    }
}

struct Parts<'a> {
    archive: &'a Archive,
    plan: &'a LeafPlan<'a>,
    snapshot: &'a Snapshot,
    part_bytes: u64,
    encoder: FileEncoder,
    inexact: u64,
    stored: &'a Mutex<Vec<DataFile>>,
}

impl Parts<'_> {
    fn store_part(&mut self) -> Result<()> {
        let (encoder, Snapshot { id, leaf, schema, position, .. }) =
            (std::mem::take(&mut self.encoder), self.snapshot);
        if encoder.rows > 0 {
            let mut stored = lock(self.stored);
            let path = paths::snapshot_file(&self.plan.table.folder, id, stored.len() as u64);
            let file = DataFile {
                inexact: std::mem::take(&mut self.inexact),
                ..DataFile::empty(path, (self.plan.table.id, *leaf), *schema, *position)
            };
            let at = stored.len();
            stored.push(file.clone());
            drop(stored);
            let file = encoder.store(self.archive.store(), file)?;
            lock(self.stored)[at] = file;
        }
        Ok(())
    }
}

impl RowSink for Parts<'_> {
    type Output = ();

    fn write(&mut self, rows: Rows) -> Result<()> {
        let columns = &self.plan.columns;
        self.inexact += rows.count_inexact(columns)?;
        self.encoder.write(&RecordBatch::try_new(fields::state(columns), rows.into_state(columns))?)?;
        if self.encoder.decoded_size >= self.part_bytes { self.store_part() } else { Ok(()) }
    }

    fn finish(mut self) -> Result<()> {
        self.store_part()
    }
}
