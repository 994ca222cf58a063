//! The main job: from the source's slot to the archive.

mod buffers;
mod catch_up;
mod changes;
mod choices;
mod committer;
mod continuity;
mod decoder;
mod detach;
mod feed;
mod first_start;
mod preflight;
mod publish;
mod recover;
mod request;
mod resent;
mod session;
mod setup;
mod snapshots;
mod spool;
mod timing;
mod tracker;
mod transactions;
mod uploads;
mod windows;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;
use tracing::{info, warn};

pub use choices::Choices;
pub use detach::{Detached, detach};
pub use preflight::{Preflight, preflight};
pub use recover::{Recovered, recover};
pub use request::snapshot;
pub use windows::WindowLimits;

use crate::archive::{Archive, Durable, Store};
use crate::error::{Failure, Result};
use crate::manifest::{Progress, State, TableId};
use crate::model::{Lsn, Position, Time};
use crate::postgres::Source;
use crate::runtime::lock;
use crate::snapshot::CopyProgress;

/// The log target of what a live display shows anyway.
pub const ROUTINE: &str = "routine";

const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Settings {
    pub source: Source,
    pub store: Store,
    pub choices: Choices,
    pub once: bool,
    pub flush_interval: Duration,
    pub memory: usize,
    pub catch_up_workers: usize,
    pub windows: WindowLimits,
    pub snapshot_workers: usize,
    /// Set by [`trial`] alone.
    pub trial: bool,
}

impl Settings {
    /// With one server chosen among the source's hosts.
    pub fn pinned(&self) -> Result<Settings> {
        Ok(Settings { source: self.source.pinned()?, ..self.clone() })
    }
}

/// What a run shows of itself, and how it is told to stop.
#[derive(Default)]
pub struct Live {
    /// False while stopping at once would lose nothing.
    pub streaming: AtomicBool,
    pub stop: AtomicBool,
    /// Of the newest change that was decoded.
    pub last_seq: AtomicU64,
    /// Bytes of WAL not yet decoded.
    pub lag: AtomicU64,
    pub totals: Mutex<Totals>,
    pub snapshot: Arc<CopyProgress>,
    /// Fresh starts after a failure.
    pub retries: AtomicU64,
    /// As of the last manifest.
    pub archive: Mutex<Option<Summary>>,
    /// Goes up as long as the decoder gets anywhere.
    heartbeat: AtomicU64,
    /// Up to here, transactions have to be sent whole.
    whole_through: Mutex<Lsn>,
}

/// What this run has committed.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Totals {
    pub changes: u64,
    pub snapshots: u64,
    pub files: u64,
    pub bytes: u64,
    pub position: Option<Position>,
    pub committed: Option<Time>,
}

#[derive(Debug, Clone)]
pub struct Summary {
    pub slot: String,
    pub end: Progress,
    pub tables: usize,
    /// Tables that are meant to have a snapshot to replay from, and have none.
    pub unknown: usize,
    pub left_out: usize,
}

impl Live {
    fn note(&self, state: &State) {
        let captured = state
            .tables
            .values()
            .filter(|table| table.id != TableId::MESSAGES && table.live_leaves().next().is_some());
        *lock(&self.archive) = state.capture.as_ref().zip(state.progress).map(|(capture, end)| Summary {
            slot: capture.slot.clone(),
            end,
            tables: captured.clone().count(),
            unknown: captured.filter(|table| capture.snapshots && table.replayable_from().is_none()).count(),
            left_out: capture.left_out.len(),
        });
    }

    fn is_stopping(&self) -> bool {
        self.stop.load(Relaxed)
    }
}

/// What the threads of one session tell each other.
struct Shared<'a> {
    live: &'a Live,
    durable: Mutex<Option<Durable>>,
    requests: Mutex<BTreeMap<TableId, Position>>,
    /// The decoder is waiting for the stream to reach some LSN.
    eager: AtomicBool,
    /// Nothing more will be committed.
    finished: AtomicBool,
    /// Why a new session has to follow this one.
    restart: Mutex<Option<&'static str>>,
}

impl<'a> Shared<'a> {
    fn new(live: &'a Live, requests: BTreeMap<TableId, Position>) -> Self {
        Self {
            live,
            durable: Mutex::new(None),
            requests: Mutex::new(requests),
            eager: true.into(),
            finished: false.into(),
            restart: Mutex::new(None),
        }
    }
}

/// Archives until told to stop or, with `once`, until caught up. Once it has started, it outlasts
/// whatever a retry may mend.
pub fn run(settings: &Settings, live: &Live) -> Result<()> {
    let (mut has_started, mut backoff) = (false, Duration::ZERO);
    while !live.is_stopping() {
        let began = Instant::now();
        let outcome = settings.pinned().and_then(|settings| {
            let ready = setup::prepare(&settings)?;
            has_started = true;
            live.note(ready.writer.archive().state());
            info!(source = %settings.source, archive = %settings.store, position = %ready.progress.position, "started");
            live.streaming.store(true, Relaxed);
            session::run(&settings, live, ready)
        });
        live.streaming.store(false, Relaxed);
        match outcome {
            Ok((_, None)) => break,
            Ok((_, Some(reason))) => info!("starting again: {reason}"),
            Err(error)
                if error.failure == Failure::Transient
                    && has_started
                    && !settings.once
                    && !live.is_stopping() =>
            {
                let so_far = if began.elapsed() > LONGEST_BACKOFF { Duration::ZERO } else { backoff };
                backoff = (2 * so_far).clamp(Duration::from_millis(500), LONGEST_BACKOFF);
                live.retries.fetch_add(1, Relaxed);
                warn!(%error, "trying again in {backoff:?}");
                std::thread::sleep(backoff);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The archive as it would be after a `run --once` now, with neither it nor the source changed:
/// the missing changes come from a temporary copy of the slot, and go to a temporary folder.
pub fn trial(settings: &Settings) -> Result<Archive> {
    let settings = Settings { once: true, trial: true, choices: Choices::default(), ..settings.clone() };
    Ok(session::run(&settings, &Live::default(), setup::prepare_trial(&settings)?)?.0)
}
