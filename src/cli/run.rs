//! `walden run`

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::options::{Common, List, Reading, Tables, interval};
use super::terminal::{counted, with_progress};
use crate::archive::{Archive, Store};
use crate::capture::{self, Choices, Live, Settings};
use crate::error::{Error, Result};
use crate::lake::iceberg::Lake;
use crate::manifest::Keyless;
use crate::model::{ColumnPattern, ColumnType};
use crate::replay::Selection;
use crate::runtime::{block_on, lock, spawn};

const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub(super) struct Run {
    #[command(flatten)]
    common: Common,
    /// Archive all that was committed before now, finish the snapshots that are due, and exit
    #[arg(long)]
    once: bool,
    /// The replication slot, and the name of walden's own publication [default: walden]
    #[arg(long, value_name = "NAME")]
    slot: Option<String>,
    /// Use this publication, and never alter it
    #[arg(long, value_name = "NAME")]
    publication: Option<String>,
    #[command(flatten)]
    tables: Tables,
    /// Keep these columns out of the archive: schema.table.column; repeats
    #[arg(long, value_name = "COLUMN")]
    exclude_column: Vec<List<ColumnPattern>>,
    /// Store columns as text, double or decimal(P,S): schema.table.column=TYPE; repeats
    #[arg(long, value_name = "COLUMN=TYPE")]
    column_type: Vec<List<ColumnType>>,
    /// What to do with a table that has no key
    #[arg(long, ignore_case = true)]
    keyless: Option<Keyless>,
    /// Archive changes only, and take no snapshot unless asked
    #[arg(long)]
    no_snapshot: bool,
    /// The longest that a change waits for its manifest
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = interval)]
    flush_interval: Duration,
    /// Keep the Iceberg tables up to date too
    #[arg(long)]
    iceberg: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let selection = self.tables.selection();
        let choices = Choices {
            slot: self.slot,
            publication: self.publication,
            tables: selection.tables,
            exclude: selection.exclude,
            exclude_columns: List::flatten(&self.exclude_column),
            column_types: List::flatten(&self.column_type),
            keyless: self.keyless,
            snapshots: self.no_snapshot.then_some(false),
        };
        let settings = self.reading.settings(self.common.store()?)?;
        let settings = Settings { choices, once: self.once, flush_interval: self.flush_interval, ..settings };
        let live = stopped_by_signals()?;
        let mut lake = self.iceberg.then(|| Lake::new(Selection::default(), settings.memory));
        if let Some(mut lake) = lake.take_if(|_| !self.once) {
            beside_the_stream("Iceberg", &settings.store, &live, move |archive| lake.follow(archive));
        }
        with_progress(Some(&live), &live.snapshot, || capture::run(&settings, &live))?;
        if self.once && live.stop.load(Relaxed) {
            return Err(Error::transient("stopped before catching up; what had arrived is archived"));
        }
        let totals = lock(&live.totals).clone();
        self.common.report(&totals, || {
            let end = totals
                .position
                .map(|position| format!("; the archive ends at {position}"))
                .unwrap_or_default();
            format!(
                "archived {} and {} in {} ({}){end}",
                counted(totals.changes, "change"),
                counted(totals.snapshots, "snapshot"),
                counted(totals.files, "file"),
                ByteSize(totals.bytes)
            )
        })?;
        if let Some(mut lake) = lake {
            lake.update(&mut Archive::open(settings.store)?)?
                .waiting
                .iter()
                .for_each(|reason| warn!("{reason}"));
        }
        Ok(())
    }
}

/// Runs `job` once the stream has started, on a thread that the stream never waits for, even to end.
fn beside_the_stream(
    name: &'static str,
    store: &Store,
    live: &Arc<Live>,
    mut job: impl FnMut(&mut Archive) -> Result<()> + Send + 'static,
) {
    let (store, live) = (store.clone(), live.clone());
    std::thread::spawn(move || {
        while !live.streaming.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(100));
        }
        while let Err(error) = Archive::open(store.clone()).and_then(|mut archive| job(&mut archive)) {
            warn!(%error, "{name} has stopped, and the stream goes on; trying again in {PAUSE_AFTER_A_FAILURE:?}");
            std::thread::sleep(PAUSE_AFTER_A_FAILURE);
        }
    });
}

/// The first signal makes a streaming run commit and end. Any other ends the process at once, which is always safe.
pub(super) fn stopped_by_signals() -> Result<Arc<Live>> {
    let live = Arc::new(Live::default());
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, live) = (block_on(async { signal(kind) })?, live.clone());
        spawn(async move {
            while signals.recv().await.is_some() {
                if live.stop.swap(true, Relaxed) || !live.streaming.load(Relaxed) {
                    std::process::exit(128 + kind.as_raw_value());
                }
                info!("committing what has arrived, then stopping");
            }
        });
    }
    Ok(live)
}
