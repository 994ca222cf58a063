//! Checks the archive against itself: the log from its start, and every file that it names.

use std::collections::HashMap;

use serde::Serialize;

use crate::archive::{Archive, Content};
use crate::error::{Error, Failure, Result};
use crate::manifest::{DataFile, Progress, State, paths};
use crate::model::{Position, Seq};
use crate::replay::ParquetFile;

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

pub fn check_integrity(archive: &Archive, memory: usize) -> Result<Integrity> {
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
    let mut snapshot_rows: HashMap<_, u64> = HashMap::new();
    for part in files.iter().filter(|file| file.changes.is_none()) {
        *snapshot_rows.entry(paths::parse_snapshot_file(&part.path).map(|(id, _)| id)).or_default() +=
            part.rows;
    }
    report.snapshot_rows = snapshot_rows.values().sum();
    for table in state.tables.values() {
        for snapshot in &table.snapshots {
            let rows = snapshot_rows.get(&Some(&*snapshot.id)).copied().unwrap_or_default();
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

    let seq_at = |progress: Option<Progress>| progress.map(|it| it.last_seq).unwrap_or_default();
    let (after, last) = (seq_at(state.start), seq_at(state.progress));
    report.changes = (last.0 - after.0) as u64;
    let sum_of = |files: &[DataFile], report: &mut Integrity| {
        report.files += files.len() as u64;
        files.iter().zip(archive.fetch_ahead(files, memory / 2)).try_fold(0u64, |sum, (file, content)| {
            Ok::<_, Error>(
                sum.wrapping_add(
                    report
                        .note(content.and_then(|content| check_file(file, content, after)))?
                        .unwrap_or_default(),
                ),
            )
        })
    };
    let (merged, plain): (Vec<_>, Vec<_>) = files.iter().cloned().partition(|file| file.merged.is_some());
    let mut sum = sum_of(&plain, &mut report)?;
    for file in merged {
        let own = sum_of(std::slice::from_ref(&file), &mut report)?;
        let originals = report.note(archive.originals(vec![file.clone()]))?.unwrap_or_default();
        if sum_of(&originals, &mut report)? != own && report.problems.is_empty() {
            report
                .problems
                .push(format!("{} does not hold the changes of the files that it stands for", file.path));
        }
        sum = sum.wrapping_add(own);
    }
    // Equal sums of scrambled numbers mean equal sets, without a bit for each of billions.
    let expected = (after.0 + 1..=last.0).map(|seq| scrambled(Seq(seq))).fold(0, u64::wrapping_add);
    if report.problems.is_empty() && sum != expected {
        report
            .problems
            .push(format!("the files do not hold each _seq from {} to {last} exactly once", after.next()));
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

/// Returns the sum of the file's scrambled `_seq`s, of those `after` one.
fn check_file(file: &DataFile, content: Content, after: Seq) -> Result<u64> {
    let parquet = ParquetFile::new(file, content)?;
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
    Ok(stamps
        .iter()
        .filter(|(seq, ..)| *seq > after)
        .map(|(seq, ..)| scrambled(*seq))
        .fold(0, u64::wrapping_add))
}

fn scrambled(seq: Seq) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&seq.0.to_le_bytes())
}
