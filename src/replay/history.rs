//! Every version of every row of a table, with the times between which it held.

use super::fill::Fill;
use super::fold::{Fold, Purpose, Run};
use super::pieces::Pieces;
use super::plan::{self, LeafPlan};
use super::state::{RowSink, read_rows};
use super::{Chosen, Moment};
use crate::archive::Archive;
use crate::columns::Rows;
use crate::error::{Error, Result};
use crate::manifest::{Hole, HoleKind};
use crate::model::{Position, Time};
use crate::runtime::share_out;

pub struct History<'a> {
    plans: Vec<LeafPlan<'a>>,
    /// Versions that ended at or before this are left out.
    from: Position,
    /// From where the history is complete.
    pub start: Position,
}

/// When a version began, and when it ended if it has.
pub type Validity = (Time, Option<Time>);

impl<'a> History<'a> {
    /// Without `from`, or with `allow_holes`, it reaches back as far as it can without a hole.
    pub fn plan(
        archive: &Archive,
        chosen: &Chosen<'a>,
        from: Option<Moment>,
        to: Moment,
        allow_holes: bool,
    ) -> Result<Self> {
        let table = chosen.table;
        let earliest = from.map_or(Position::ORIGIN, |from| from.position);
        let mut bases = Vec::new();
        for (leaf, newest) in plan::bases(archive, chosen, to)? {
            let usable = || {
                let unbroken = move |at| table.break_between(leaf.id, at, to.latest_possible).is_none();
                table
                    .snapshots_of(leaf.id)
                    .filter(move |snapshot| snapshot.position <= to.position && unbroken(snapshot.position))
            };
            bases.push((
                leaf,
                usable()
                    .rfind(|snapshot| snapshot.position <= earliest)
                    .or(usable().next())
                    .unwrap_or(newest),
            ));
        }
        // A partition that came later does not shorten the history of the others; one that is gone does.
        let first_leaves = table.leaves.first().map(|first| first.since);
        let restarted = bases.iter().filter(|(leaf, snapshot)| {
            Some(leaf.since) == first_leaves || table.snapshots_of(leaf.id).next() != Some(snapshot)
        });
        let ended = table.leaves.iter().filter_map(|leaf| leaf.until).filter(|until| *until <= to.position);
        let oldest = bases.iter().map(|(_, snapshot)| snapshot.position).min();
        let start = restarted
            .map(|(_, snapshot)| snapshot.position)
            .chain(ended)
            .chain(oldest)
            .fold(earliest, Ord::max);
        if from.is_some() && start > earliest && !allow_holes {
            let crossed = table
                .holes
                .iter()
                .rfind(|hole| hole.kind != HoleKind::Changes && hole.overlaps(earliest, start));
            let reason = crossed.map_or("it has no snapshot that early".into(), Hole::describe);
            return Err(Error::needs_person(format_args!(
                "the history of {} is known only from {start}: {reason}; start there, or pass --allow-holes",
                chosen.schema.name
            )));
        }
        let files = archive.files(&[table.id], oldest.unwrap_or(to.position)..=to.position)?;
        let plans = bases.into_iter().map(|(leaf, snapshot)| LeafPlan {
            columns: chosen.schema.columns.clone(),
            ..LeafPlan::new(table, leaf, Some(snapshot), (snapshot.position, to.position), &files)
        });
        Ok(History { plans: plans.collect(), from: earliest, start })
    }

    pub fn read<S: RowSink<(Rows, Vec<Validity>)>>(
        &self,
        archive: &Archive,
        memory: usize,
        new_sink: impl Fn() -> S + Sync,
    ) -> Result<Vec<S::Output>> {
        let mut outputs = Vec::new();
        for plan in &self.plans {
            let pieces = Pieces::new(archive, plan, memory)?;
            let mut fold = Fold::new(plan, &pieces, Purpose::History, memory)?;
            let gaps = std::mem::take(&mut fold.gaps);
            let validity = |row| self.validity(plan, &fold, row);
            let fill = Fill::new(plan, &pieces, gaps, |row| validity(row).is_some())?;
            outputs.extend(share_out(&pieces.all, pieces.threads, |share| {
                let mut sink = new_sink();
                for piece in share {
                    let write = |rows, numbers: &[u64]| {
                        sink.write((rows, numbers.iter().filter_map(|row| validity(*row)).collect()))
                    };
                    read_rows(plan, &pieces, piece, &fill, |row| validity(row).is_some(), write)?;
                }
                sink.finish()
            })?);
        }
        Ok(outputs)
    }

    /// None for a row that is no version, or one that no other transaction could ever see.
    fn validity(&self, plan: &LeafPlan, fold: &Fold, row: u64) -> Option<Validity> {
        let run_of = |row: u64| -> Option<&Run> {
            fold.runs[..fold.runs.partition_point(|run| run.row <= row)].last()
        };
        let (began, ended) = (run_of(row), fold.version_end(row)?.and_then(run_of));
        if ended.is_some_and(|ended| {
            began.is_some_and(|began| began.lsn == ended.lsn) || plan.to.at(ended.lsn) <= self.from
        }) {
            return None;
        }
        Some((
            began.map(|run| run.time).or(plan.snapshot.map(|snapshot| snapshot.time))?,
            ended.map(|run| run.time),
        ))
    }
}
