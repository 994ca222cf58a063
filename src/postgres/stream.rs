//! The replication stream, and our side of it: status updates on their own clock.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes, BytesMut};
use postgres_protocol::message::frontend;

use super::errors::{OBJECT_IN_USE, connection_lost};
use super::wire::{SMALL_FRAME, binary_row, copy_data, take_field};
use super::{Wire, slot};
use crate::archive::Durable;
use crate::error::Result;
use crate::model::{Lsn, Time, quote_identifier, quote_literal};

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// While it skips a large transaction the server answers only once in half its `wal_sender_timeout`.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);
/// The walsender makes one `send` for each message, so these take long to add up.
const PAUSE: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_millis(20);

/// A run of the slot's output.
pub enum Chunk {
    Stream(Bytes),
    /// Rows of a catch-up window.
    Window(Bytes),
    /// Every transaction whose commit starts before this has been given.
    Reached(Lsn),
}

pub enum Item<'a> {
    Message(&'a [u8]),
    Reached(Lsn),
}

/// Counts what a window gave, to tell whether the next is worth having.
#[derive(Default)]
pub struct Volume {
    messages: usize,
    bytes: usize,
}

impl Volume {
    pub fn add(&mut self, chunk: &Chunk) {
        if let Chunk::Window(frames) = chunk {
            (self.messages, self.bytes) =
                (self.messages + copy_data(frames).count(), self.bytes + frames.len());
        }
    }

    /// Then the stream's cost for each message is less than a window's for its temporary file.
    pub fn is_mostly_large_rows(&self) -> bool {
        self.bytes > self.messages * SMALL_FRAME
    }
}

impl Chunk {
    pub fn try_for_each(&self, mut each: impl FnMut(Item) -> Result<()>) -> Result<()> {
        match self {
            Chunk::Stream(frames) => copy_data(frames).filter_map(stream_item).try_for_each(each),
            Chunk::Window(frames) => {
                let messages = copy_data(frames).filter_map(|row| take_field(&mut binary_row(row)?)?);
                messages.map(Item::Message).try_for_each(each)
            }
            Chunk::Reached(lsn) => each(Item::Reached(*lsn)),
        }
    }
}

fn stream_item(body: &[u8]) -> Option<Item<'_>> {
    match body.split_first()? {
        (b'w', data) => data.get(24..).map(Item::Message),
        (b'k', keepalive) => Some(Item::Reached(Lsn(u64::from_be_bytes(*keepalive.first_chunk()?)))),
        _ => None,
    }
}

pub struct Stream {
    wire: Wire,
    received: Lsn,
    acknowledged: Lsn,
    last_status: Instant,
    last_heard: Instant,
    /// How many times in a row the server has demanded a reply, and since when.
    demands: Option<(u32, Instant)>,
}

impl Stream {
    /// Starts at `from` or at the slot's position, whichever is later. Waits for the slot if it is in use.
    pub fn start(mut wire: Wire, slot: &str, publication: &str, from: Lsn) -> Result<Stream> {
        let options = slot::plugin_options(publication)
            .map(|(name, value)| format!("{name} {}", quote_literal(&value)));
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {from} ({})",
            quote_identifier(slot),
            options.join(", ")
        );
        slot::wait_until_free(slot, || match wire.start_copy(&command)? {
            Err(refusal) if refusal.code == OBJECT_IN_USE => Ok(false),
            started => Ok(started.map(|()| true)?),
        })?;
        let now = Instant::now();
        Ok(Stream {
            wire,
            received: Lsn(0),
            acknowledged: Lsn(0),
            last_status: now,
            last_heard: now,
            demands: None,
        })
    }

    /// Whatever has arrived, after a short wait if nothing has. With `eager`, silence makes us ask
    /// the server how far it has read.
    pub fn read(&mut self, eager: bool) -> Result<Option<Chunk>> {
        let Some(frames) = self.wire.read_frames(PAUSE, PATIENCE)? else {
            self.wire.finish_copy(Duration::from_secs(1))?;
            return Err(connection_lost("the server ended the stream"));
        };
        if frames.is_empty() {
            if self.last_heard.elapsed() > LONGEST_SILENCE {
                return Err(connection_lost("the server has gone silent"));
            }
            if eager { self.send_status() } else { self.keep_alive() }?;
            return Ok(None);
        }
        self.last_heard = Instant::now();
        // Only the last frame matters: a server that waits for a reply sends nothing after asking.
        match copy_data(&frames).last() {
            Some(body @ [b'k', .., demanded]) => {
                if let Some(Item::Reached(lsn)) = stream_item(body) {
                    self.received = self.received.max(lsn);
                }
                let (count, since) = self.demands.unwrap_or((0, self.last_heard));
                self.demands = (*demanded == 1).then_some((count + 1, since)).or(self.demands);
                if *demanded == 1 { self.send_status() } else { self.keep_alive() }?
            }
            _ => {
                self.demands = None;
                self.keep_alive()?
            }
        }
        self.demands.take_if(|(count, since)| *count < 3 && since.elapsed() > STATUS_INTERVAL);
        Ok(Some(Chunk::Stream(frames)))
    }

    /// For how long the server has been trying to shut down, which it cannot until we have
    /// acknowledged everything. It shows this by demanding replies without pause.
    pub fn server_stopping_for(&self) -> Option<Duration> {
        self.demands.filter(|(count, _)| *count >= 3).map(|(_, since)| since.elapsed())
    }

    pub fn acknowledge(&mut self, durable: Durable) -> Result<()> {
        if durable.lsn() <= self.acknowledged {
            return Ok(());
        }
        self.acknowledged = durable.lsn();
        self.send_status()
    }

    /// To be called often, even while nothing can be read.
    pub fn keep_alive(&mut self) -> Result<()> {
        if self.last_status.elapsed() < STATUS_INTERVAL { Ok(()) } else { self.send_status() }
    }

    fn send_status(&mut self) -> Result<()> {
        self.last_status = Instant::now();
        let mut status = BytesMut::from(&b"r"[..]);
        // Until we have acknowledged something, "written" alone would let a stopping server go
        // before we have flushed. That is safe: the slot follows only "flushed".
        for lsn in [self.received.max(self.acknowledged), self.acknowledged, self.acknowledged] {
            status.put_u64(lsn.0);
        }
        status.put_i64(Time::now().0 - Time::POSTGRES_EPOCH.0);
        status.put_u8(self.demands.is_none().into());
        self.wire.send(|out| frontend::CopyData::new(status).map(|message| message.write(out)))
    }

    /// Ends the stream. Once this returns, the server has taken in every acknowledgement.
    pub fn finish(mut self) -> Result<Wire> {
        self.wire.send(|out| {
            frontend::copy_done(out);
            Ok(())
        })?;
        self.wire.finish_copy(Duration::from_secs(3))?;
        Ok(self.wire)
    }
}
