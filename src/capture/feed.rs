//! Feeds the decoder from the replication stream, and tells the server what has become durable.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::{Duration, Instant};

use super::Shared;
use super::decoder::Input;
use crate::error::{Error, Result};
use crate::postgres::{Sql, Stream};
use crate::runtime::lock;

/// A new connection makes the server read its WAL again, so a stalled store gets this long.
const LONGEST_STALL: Duration = Duration::from_secs(60);
/// A stopping server waits until we have acknowledged everything or gone.
const LONGEST_DELAY_OF_A_SHUTDOWN: Duration = Duration::from_secs(3);
const REST: Duration = Duration::from_millis(2);

/// Runs until everything is committed and acknowledged. `sentinel` is an idle connection, whose
/// end shows a shutdown even while we cannot read. `wants_restart` is asked often.
pub(super) fn run(
    stream: &mut Stream,
    sentinel: &Sql,
    inbox: &SyncSender<Input>,
    shared: &Shared,
    mut wants_restart: impl FnMut() -> Option<&'static str>,
) -> Result<()> {
    let (mut waiting, mut listening) = (None, true);
    let (mut stopping_since, mut last_sign_of_life) = (None::<Instant>, (0, Instant::now()));
    loop {
        let (finished, durable) = (shared.finished.load(Relaxed), *lock(&shared.durable));
        durable.map(|durable| stream.acknowledge(durable)).transpose()?;
        if finished {
            return Ok(());
        }
        if sentinel.is_closed()
            && stopping_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_DELAY_OF_A_SHUTDOWN
        {
            return Err(Error::transient("the source is closing its connections"));
        }
        let heartbeat = shared.live.heartbeat.load(Relaxed);
        if heartbeat != last_sign_of_life.0 {
            last_sign_of_life = (heartbeat, Instant::now());
        } else if last_sign_of_life.1.elapsed() > LONGEST_STALL {
            return Err(Error::transient(
                "nothing could be stored for a minute, so walden let go of the source",
            ));
        }

        if listening && waiting.is_none() {
            let restart = wants_restart().inspect(|reason| *lock(&shared.restart) = Some(reason));
            listening = restart.is_none() && !shared.live.is_stopping();
            waiting = if listening {
                stream.read(shared.eager.load(Relaxed))?.map(Input::Chunk)
            } else {
                Some(Input::Stop)
            };
        }
        match waiting.take().map(|input| inbox.try_send(input)) {
            Some(Err(TrySendError::Full(input))) => waiting = Some(input),
            Some(Err(TrySendError::Disconnected(_))) => listening = false,
            Some(Ok(())) | None => {}
        }
        if waiting.is_some() || !listening {
            stream.keep_alive()?;
            std::thread::sleep(REST);
        }
    }
}
