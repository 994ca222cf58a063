//! Drops old history: moves the archive's start, and removes what no point from there on needs.

use std::time::Duration;

use super::roll;
use super::upkeep::{Chores, Done};
use crate::archive::{Archive, Keeper};
use crate::error::Result;
use crate::manifest::{Content, DataFile, Leaf, LeafId, Progress, Snapshot, State, Table, TableId, Upkeep};
use crate::model::{Position, Time};

/// Expiry can mean rewriting every table, so routine upkeep lets this share more history gather first.
const SLACK: u32 = 8;

pub(super) fn expire(keeper: &mut Keeper, chores: &Chores, keep: Duration, done: &mut Done) -> Result<()> {
    let ago = |age: Duration| Time(Time::now().0.saturating_sub(age.as_micros() as i64));
    if chores.routine && keeper.archive().extent()?.0.complete_through > ago(keep + keep / SLACK) {
        return Ok(());
    }
    let Some(mut start) = new_start(keeper.archive(), ago(keep), done)? else { return Ok(()) };
    if !chores.dry_run && !keeper.begin()? {
        start = new_start(keeper.archive(), ago(keep), done)?.unwrap_or(keeper.archive().extent()?.0);
    }
    for table in Vec::from_iter(keeper.archive().state().tables.keys().copied()) {
        let mut rolled = Vec::new();
        for leaf in to_roll(keeper.archive(), table, start.position, done)? {
            if chores.dry_run {
                rolled.push(leaf);
                done.rolled_snapshots += 1;
            } else if let Some(content) = roll::roll(keeper, (table, leaf), start, chores, done)? {
                keeper.commit(content)?;
            }
        }
        let (archive, own) = (keeper.archive(), &keeper.archive().state().tables[&table]);
        let base =
            |leaf| if rolled.contains(&leaf) { None } else { base(own, own.leaf(leaf), start.position) };
        // A file is needed for the changes after the start, or for the state at it.
        let is_needed = |file: &DataFile| match (base(file.leaf), &file.changes) {
            (base, Some(_)) => base.map_or(start.position, |base| base.position) < file.last,
            (base, None) => start.position < file.first || base.is_some_and(|base| base.has(file)),
        };
        let mut removed = archive.files(&[table], Position::ORIGIN..=start.position)?;
        removed.retain(|file| !is_needed(file));
        let gone = own
            .snapshots
            .iter()
            .filter(|it| it.position <= start.position && base(it.leaf).is_none_or(|base| base.id != it.id));
        let dropped = Vec::from_iter(gone.map(|snapshot| (table, snapshot.id.clone())));
        done.expired_files += removed.iter().map(|file| file.stored().0).sum::<u64>();
        done.expired_bytes += removed.iter().map(|file| file.stored().1).sum::<u64>();
        if !chores.dry_run && (removed.len() + dropped.len() > 0 || archive.extent()?.0 != start) {
            keeper.commit(Content {
                removed,
                upkeep: Some(Upkeep { dropped, start: Some(start), ..Upkeep::default() }),
                ..Content::default()
            })?;
        }
    }
    done.start = Some((start.position, start.complete_through));
    Ok(())
}

/// The end of the last manifest before `oldest`, which is where that time begins to resolve. The
/// present start counts too if an earlier expiry made it, since that may have been cut short.
fn new_start(archive: &Archive, oldest: Time, done: &mut Done) -> Result<Option<Progress>> {
    if let Some(leaf) = being_copied(archive.state()) {
        done.notes.push(format!("the archive's start stays until {} has its snapshot", leaf.name));
        return Ok(None);
    }
    let (start, end) = archive.extent()?;
    let leaves = archive.state().tables.values().flat_map(Table::live_leaves);
    let verified = leaves.filter_map(|leaf| leaf.verified).fold(end.verified, Ord::min);
    let is_kept = |progress: &Progress| progress.complete_through >= oldest || progress.position > verified;
    let found = if is_kept(&end) { archive.first_manifest_where(is_kept)?.before } else { Some(end) };
    Ok(found
        .filter(|found| found.position > start.position)
        .or(Some(start).filter(|_| archive.state().has_expired())))
}

/// A copy that is under way needs the changes since a position that the log does not have yet.
/// One that the log gives no cause for begins later than the log's end.
fn being_copied(state: &State) -> Option<&Leaf> {
    let automatic = state.stream_job.and(state.capture.as_ref())?.snapshots;
    state.tables.values().find_map(|table| {
        table.live_leaves().find(|leaf| table.awaits_snapshot(leaf, automatic, state.requests.get(&table.id)))
    })
}

/// The snapshot that the points from `start` on are replayed from.
fn base<'a>(table: &'a Table, leaf: &Leaf, start: Position) -> Option<&'a Snapshot> {
    let newest = table.snapshots_of(leaf.id).rfind(|snapshot| snapshot.position <= start)?;
    (leaf.exists_within(start, start) && table.break_between(leaf.id, newest.position, start).is_none())
        .then_some(newest)
}

/// The leaves that have changes between their base and `start`.
fn to_roll(archive: &Archive, table: TableId, start: Position, done: &mut Done) -> Result<Vec<LeafId>> {
    let own = &archive.state().tables[&table];
    let leaves = Vec::from_iter(
        own.leaves.iter().filter(|leaf| base(own, leaf, start).is_some_and(|base| base.position < start)),
    );
    let mut due = Vec::new();
    for (leaf, plan) in leaves.iter().zip(roll::plans(archive, table, leaves.iter().copied(), start)?) {
        match plan {
            Ok(plan) => due.extend(
                plan.files.iter().any(|file| file.changes.is_some() && file.last <= start).then_some(leaf.id),
            ),
            Err(error) => done.notes.push(format!("{} keeps its older history, since {error}", leaf.name)),
        }
    }
    Ok(due)
}
