//! Checks the archive against itself: the log from its start, and every file that it names.

use std::sync::Mutex;

use serde::Serialize;

use crate::archive::Archive;
use crate::error::{Error, Failure, Result};
use crate::manifest::{DataFile, State, paths};
use crate::model::{Position, Seq};
use crate::replay::ParquetFile;
use crate::runtime::{cores, lock, share_out};

#[derive(Debug, Default, Serialize)]
pub struct Integrity {
    pub manifests: u64,
    pub files: u64,
    pub changes: u64,
    pub snapshot_rows: u64,
    pub problems: Vec<String>,
}

impl Integrity {
    /// Damage is noted and the check goes on; any other error ends it.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.failure == Failure::NeedsPerson => {
                self.problems.push(error.to_string());
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

pub fn check_integrity(archive: &Archive) -> Result<Integrity> {
    let (state, mut report) = (archive.state(), Integrity::default());
    let refolded = refold(archive, &mut report)?;
    let tables: Vec<_> = state.tables.keys().copied().collect();
    let files = report.note(archive.files(&tables, Position::ORIGIN..=Position::END))?.unwrap_or_default();
    if let Some(refolded) = refolded.filter(|_| report.problems.is_empty()) {
        let mut logged: Vec<_> =
            refolded.files.into_values().flat_map(|list| list.recent.into_files()).collect();
        let mut listed = files.clone();
        [&mut logged, &mut listed].into_iter().for_each(|files| files.sort_by(|a, b| a.path.cmp(&b.path)));
        if (logged, &refolded.tables, refolded.progress) != (listed, &state.tables, state.progress) {
            let hint = archive.store().url_of(paths::CHECKPOINT_HINT);
            report.problems.push(format!("the newest checkpoint does not agree with the log; delete {hint}"));
        }
    }
    for table in state.tables.values() {
        for snapshot in &table.snapshots {
            let is_part = |file: &&DataFile| {
                (file.table, file.leaf, file.first) == (table.id, snapshot.leaf, snapshot.position)
                    && file.changes.is_none()
            };
            let of_table = &files[files.partition_point(|file| file.table < table.id)
                ..files.partition_point(|file| file.table <= table.id)];
            let rows: u64 = of_table.iter().filter(is_part).map(|file| file.rows).sum();
            report.snapshot_rows += rows;
            if rows != snapshot.rows && report.problems.is_empty() {
                report.problems.push(format!(
                    "snapshot {} of {} has {rows} of its {} rows",
                    snapshot.id,
                    table.name(),
                    snapshot.rows
                ));
            }
        }
    }

    report.files = files.len() as u64;
    let (report, threads) = (Mutex::new(report), if archive.store().is_local() { cores() } else { 8 });
    let sums = share_out(&files, threads, |share| {
        let mut sum = 0u64;
        for file in share {
            let checked = check_file(archive, file);
            sum = sum.wrapping_add(lock(&report).note(checked)?.unwrap_or_default());
        }
        Ok(sum)
    })?;
    let mut report = std::mem::take(&mut *lock(&report));
    let last_seq = state.progress.map_or(0, |progress| progress.last_seq.0);
    report.changes = last_seq as u64;
    // Equal sums of scrambled numbers mean equal sets, without a bit for each of billions.
    let expected = (1..=last_seq).map(|seq| scrambled(Seq(seq))).fold(0, u64::wrapping_add);
    if report.problems.is_empty() && sums.into_iter().fold(0, u64::wrapping_add) != expected {
        report.problems.push(format!("the files do not hold each _seq from 1 to {last_seq} exactly once"));
    }
    Ok(report)
}

/// The state from the manifests alone, if none is missing or damaged.
fn refold(archive: &Archive, report: &mut Integrity) -> Result<Option<State>> {
    let state = archive.state();
    let mut refolded = Some(State::empty(state.archive.clone()));
    for manifest in archive.manifests(state.log_start..=state.number) {
        report.manifests += 1;
        refolded = match (refolded, report.note(manifest)?) {
            (Some(mut state), Some(manifest)) => report.note(state.check(manifest))?.map(|checked| {
                state.apply(checked);
                state
            }),
            _ => None,
        };
    }
    // Opening stops at a long gap, so later manifests are looked for. A writer's new ones have none.
    let later = archive.list_manifests()?.into_iter().filter(|number| *number > state.number).max();
    for manifest in archive.manifests(state.number + 1..=later.unwrap_or(0)) {
        report.note(manifest)?;
    }
    Ok(refolded)
}

/// Returns the sum of the file's scrambled `_seq`s.
fn check_file(archive: &Archive, file: &DataFile) -> Result<u64> {
    let parquet = ParquetFile::new(file, archive.fetch(file)?)?;
    let Some(range) = &file.changes else { return Ok(0) };
    let stamps = parquet.stamps()?;
    let ends = stamps.first().zip(stamps.last()).map(|(first, last)| (first.0, first.1, last.0, last.1));
    let in_order = stamps.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1);
    if !in_order || ends != Some((range.first_seq, file.first, range.last_seq, file.last)) {
        return Err(Error::needs_person(format_args!(
            "{} does not hold the range that its manifest says",
            file.path
        )));
    }
    Ok(stamps.iter().map(|(seq, ..)| scrambled(*seq)).fold(0, u64::wrapping_add))
}

fn scrambled(seq: Seq) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&seq.0.to_le_bytes())
}
