//! Feeds the decoder from the replication stream, and tells the server what has become durable.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::{Duration, Instant};

use tracing::info;

use super::Shared;
use super::decoder::Input;
use crate::error::{Error, Result};
use crate::postgres::Stream;
use crate::runtime::lock;

/// A stopping server waits for us, and while we cannot read we do not see that it is stopping.
const LONGEST_STALL: Duration = Duration::from_secs(60);
const LONGEST_DELAY_OF_A_SHUTDOWN: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_millis(2);

/// How a stream that met no error ended.
#[derive(PartialEq)]
pub(super) enum Ending {
    /// Everything is committed and acknowledged.
    Finished,
    /// As `Finished`, but only because windows would now be faster.
    FellBehind,
}

/// `is_behind` is asked now and then whether to hand over to catch-up.
pub(super) fn run(
    stream: &mut Stream,
    inbox: &SyncSender<Input>,
    shared: &Shared,
    mut is_behind: impl FnMut() -> bool,
) -> Result<Ending> {
    let (mut ending, mut flushed_for_shutdown, mut deaf_since) = (Ending::Finished, false, None::<Instant>);
    loop {
        let finished = shared.finished.load(Relaxed);
        acknowledge(stream, shared)?;
        if finished {
            return Ok(ending);
        }
        if let Some(since) = deaf_since {
            if since.elapsed() > LONGEST_STALL {
                return Err(stalled());
            }
            std::thread::sleep(REST);
            continue;
        }
        if is_behind() {
            ending = Ending::FellBehind;
        }
        let input = match stream.server_stopping_for() {
            _ if shared.live.is_stopping() || ending == Ending::FellBehind => Some(Input::Stop),
            Some(delay) if delay > LONGEST_DELAY_OF_A_SHUTDOWN => {
                return Err(Error::transient("the source is shutting down"));
            }
            Some(_) if !std::mem::replace(&mut flushed_for_shutdown, true) => {
                info!("the source is shutting down; committing what has arrived");
                Some(Input::Flush)
            }
            _ => stream.read(shared.eager.load(Relaxed))?.map(Input::Chunk),
        };
        if let Some(input) = input {
            let last = matches!(input, Input::Stop);
            let delivered = deliver(inbox, input, shared, || acknowledge(stream, shared))?;
            deaf_since = (last || !delivered).then(Instant::now);
        }
    }
}

fn acknowledge(stream: &mut Stream, shared: &Shared) -> Result<()> {
    let durable = *lock(&shared.durable);
    durable.map(|durable| stream.acknowledge(durable)).transpose()?;
    stream.keep_alive()
}

/// Calls `meanwhile` while the decoder has no room. False if it has ended.
fn deliver(
    inbox: &SyncSender<Input>,
    mut input: Input,
    shared: &Shared,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<bool> {
    let mut last_sign_of_life = (shared.live.heartbeat.load(Relaxed), Instant::now());
    loop {
        match inbox.try_send(input) {
            Ok(()) => return Ok(true),
            Err(TrySendError::Disconnected(_)) => return Ok(false),
            Err(TrySendError::Full(returned)) => input = returned,
        }
        meanwhile()?;
        let heartbeat = shared.live.heartbeat.load(Relaxed);
        if heartbeat != last_sign_of_life.0 {
            last_sign_of_life = (heartbeat, Instant::now());
        } else if last_sign_of_life.1.elapsed() > LONGEST_STALL {
            return Err(stalled());
        }
        std::thread::sleep(REST);
    }
}

fn stalled() -> Error {
    Error::transient("the store has taken nothing for a minute, so walden let go of the source")
}
