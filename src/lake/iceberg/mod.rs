//! Iceberg tables inside the archive, with no catalog: for each table its state, and its changes.
//! They are derived from the log, which knows nothing of them.

mod avro;
mod changes;
mod deletes;
mod metadata;
mod state;
mod table;

use std::collections::HashMap;

use serde::Serialize;
use table::{Commit, IcebergTable};
use tracing::info;

use crate::archive::Archive;
use crate::error::Result;
use crate::manifest::{Table, TableId, paths};
use crate::model::{Position, Time};
use crate::replay::{Chosen, Moment, Selection, batch};
use crate::runtime::map_in_parallel;

/// Tables whose metadata is read or written at once.
const TABLES_AT_ONCE: usize = 16;

/// Remembers the tables between updates.
pub struct Lake {
    selection: Selection,
    memory: usize,
    tables: HashMap<String, IcebergTable>,
}

#[derive(Serialize)]
pub struct Report {
    pub position: Position,
    /// Those that got a new snapshot.
    pub tables: Vec<Updated>,
    /// Why each table that stays where it was does so.
    pub waiting: Vec<String>,
}

#[derive(Serialize)]
pub struct Updated {
    pub location: String,
    pub rows: u64,
    /// Of new data and delete files.
    pub written_bytes: u64,
}

/// What all the snapshots of one update share, so that a time means one point in every table.
struct Round<'a> {
    archive: &'a Archive,
    time: Time,
    memory: usize,
}

fn folder(table: &Table, changes: bool) -> String {
    paths::iceberg_folder(&table.folder, changes)
}

impl Lake {
    pub fn new(selection: Selection, memory: usize) -> Lake {
        Lake { selection, memory, tables: HashMap::new() }
    }

    /// Updates after each manifest, until an error that a retry cannot mend.
    pub fn follow(&mut self, archive: &mut Archive) -> Result<()> {
        archive.follow(|archive| {
            let report = self.update(archive)?;
            if !report.tables.is_empty() {
                info!(position = %report.position, tables = report.tables.len(), "updated Iceberg");
            }
            Ok(report.waiting)
        })
    }

    pub fn update(&mut self, archive: &mut Archive) -> Result<Report> {
        let mut updated = Vec::new();
        loop {
            archive.refresh()?;
            // After a failure, what is remembered may not be what is stored.
            if let Some((position, waiting)) =
                self.try_update(archive, &mut updated).inspect_err(|_| self.tables.clear())?
            {
                return Ok(Report { position, tables: updated, waiting });
            }
        }
    }

    /// None if another writer was ahead of us in some table.
    fn try_update(
        &mut self,
        archive: &Archive,
        updated: &mut Vec<Updated>,
    ) -> Result<Option<(Position, Vec<String>)>> {
        let (round, end) = (Round { archive, time: Time::now(), memory: self.memory }, archive.extent()?.1);
        let logs = self.selection.changes_through(archive, Moment::at(end.position))?;
        let has_state = |table: &Table| table.id != TableId::MESSAGES;
        let folders = logs.iter().flat_map(|it| {
            [Some(folder(it.table, true)), has_state(it.table).then(|| folder(it.table, false))]
        });
        let folders: Vec<_> = folders.flatten().collect();
        if self.open(archive, &folders)? {
            return Ok(None);
        }
        let reached =
            folders.iter().filter_map(|folder| Some(self.tables[folder].ledger.reached.as_ref()?.position));
        let to = Moment::at(
            reached.filter(|at| *at <= end.position).fold(self.selection.latest(archive)?, Ord::max),
        );
        let states = logs
            .iter()
            .filter(|it| has_state(it.table) && it.exists_at(to))
            .map(|it| it.as_of(to.position))
            .collect::<Vec<_>>();
        let before = |chosen| {
            (chosen, state::basis(archive, &chosen, &self.tables[&folder(chosen.table, false)].ledger))
        };
        let batches = batch::plan(archive, &Vec::from_iter(states.iter().copied().map(before)), to)?;

        let (mut commits, mut waiting, seq) = (Vec::<Commit>::new(), Vec::new(), to.seq(archive)?);
        for (chosen, batch) in states.iter().zip(batches) {
            match batch {
                Ok(batch) => commits.extend(state::prepare(
                    &round,
                    &self.tables[&folder(chosen.table, false)],
                    chosen,
                    batch,
                    (to, seq),
                )?),
                Err(error) => waiting.push(error.to_string()),
            }
        }
        let prepare =
            |chosen: &Chosen| changes::prepare(&round, &self.tables[&folder(chosen.table, true)], chosen);
        commits.extend(map_in_parallel(&logs, TABLES_AT_ONCE, prepare)?.into_iter().flatten());
        let committed = map_in_parallel(&commits, TABLES_AT_ONCE, |commit| {
            Ok((commit, self.tables[&commit.folder].commit(&round, commit)?))
        })?;
        let mut all_won = true;
        for (commit, table) in committed {
            self.tables.remove(&commit.folder);
            all_won &= table.is_some();
            if let Some(table) = table {
                updated.push(Updated {
                    location: archive.store().url_of(&commit.folder),
                    rows: commit.rows,
                    written_bytes: commit.written_bytes,
                });
                self.tables.insert(commit.folder.clone(), table);
            }
        }
        updated.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(all_won.then_some((to.position, waiting)))
    }

    /// Returns whether it read any, which may then be ahead of our view of the archive.
    fn open(&mut self, archive: &Archive, folders: &[String]) -> Result<bool> {
        let unknown: Vec<_> = folders.iter().filter(|folder| !self.tables.contains_key(*folder)).collect();
        let open = |folder: &&String| Ok(((*folder).clone(), IcebergTable::open(archive.store(), folder)?));
        self.tables.extend(map_in_parallel(&unknown, TABLES_AT_ONCE, open)?);
        Ok(!unknown.is_empty())
    }
}
