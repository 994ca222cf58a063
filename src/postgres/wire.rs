//! Our own connection, for what moves rows: the replication stream and `COPY`. It hands over whole
//! buffers of frames, where a client library would hand over messages one by one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::Source;
use super::dial::{SESSION_SETTINGS, Socket, dial, in_time};
use super::errors::{Refusal, connection_lost, password_missing, unexpected};
use crate::error::{Error, Result};

const BUFFER_BYTES: usize = 1 << 20;
/// Above this, what the server pays for each frame is little beside what it pays for the bytes.
pub(super) const SMALL_FRAME: usize = 16 << 10;
const HEADER_BYTES: usize = 5;
/// Postgres cannot build a longer message.
const LONGEST_FRAME: usize = 1 << 30;
/// `COPY` sends 8 kB at a time, and can fill the socket's buffers within a few of these.
const COPY_PAUSE: Duration = Duration::from_millis(1);
/// How often a long wait looks up to see whether it should end.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) type TextRows = Vec<Vec<Option<String>>>;

pub struct Wire {
    link: Link,
    /// One of its own, so that nothing watches the socket during a pause.
    runtime: Runtime,
    /// Whether the last read gave only a few small frames' worth.
    trickling: bool,
    pub(super) pid: i32,
}

struct Link {
    socket: Box<dyn Socket>,
    incoming: BytesMut,
}

impl Wire {
    pub fn for_replication(source: &Source) -> Result<Wire> {
        Self::connect(source, "database")
    }

    pub fn for_sql(source: &Source) -> Result<Wire> {
        Self::connect(source, "off")
    }

    fn connect(source: &Source, replication: &str) -> Result<Wire> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (link, pid) = runtime.block_on(in_time(source, async {
            let mut link = Link { socket: dial(source).await?, incoming: BytesMut::new() };
            let pid = link.log_in(source, replication).await?;
            Ok((link, pid))
        }))?;
        let mut wire = Wire { link, runtime, trickling: false, pid };
        // Asked for UTF-8, a SQL_ASCII database would fail for ever on the first stray byte.
        wire.query(&format!(
            "{SESSION_SETTINGS}; select set_config('client_encoding', 'SQL_ASCII', false)
             where current_setting('server_encoding') = 'SQL_ASCII'"
        ))?;
        Ok(wire)
    }

    pub(super) fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        self.runtime.block_on(self.link.send(write))
    }

    /// The rows of the last statement that gave any.
    pub(super) fn query(&mut self, statements: &str) -> Result<TextRows> {
        Ok(self.try_query(statements)??)
    }

    /// For a statement that may wait a long time. After a `cancel` the connection is of no use.
    pub(super) fn query_unless(&mut self, statement: &str, cancel: &AtomicBool) -> Result<TextRows> {
        self.send(|out| frontend::query(statement, out))?;
        while self.runtime.block_on(async { timeout(PATIENCE, self.link.fill()).await }).is_err() {
            if cancel.load(Ordering::Relaxed) {
                return Err(Error::transient("stopped"));
            }
        }
        Ok(self.runtime.block_on(self.link.results())??)
    }

    /// Keeps the server's refusal apart from a broken connection.
    pub(super) fn try_query(&mut self, statements: &str) -> Result<Result<TextRows, Refusal>> {
        self.send(|out| frontend::query(statements, out))?;
        self.runtime.block_on(self.link.results())
    }

    /// Runs a statement that starts a `COPY`, whose data [`Wire::read_frames`] then gives.
    pub(super) fn start_copy(&mut self, statement: &str) -> Result<Result<(), Refusal>> {
        self.send(|out| frontend::query(statement, out))?;
        self.runtime.block_on(async {
            loop {
                match self.link.frame().await? {
                    (b'H' | b'W', _) => return Ok(Ok(())),
                    (b'E', body) => {
                        // A fatal error is followed by the end of the connection, and says more.
                        let _ = self.link.results().await;
                        return Ok(Err(refusal(&body)));
                    }
                    (b'Z', _) => return Err(unexpected("end of a command")),
                    _ => {}
                }
            }
        })
    }

    /// The whole frames that have arrived, after waiting up to `patience` for any bytes at all.
    /// They end early at one that is not `COPY` data; None means that such a frame is next, and
    /// that [`Wire::finish_copy`] is due.
    ///
    /// While small frames trickle in, we first stay away from the socket for `pause`. The server's
    /// sends then wake nobody and coalesce, which otherwise costs it more than decoding does.
    pub(super) fn read_frames(&mut self, pause: Duration, patience: Duration) -> Result<Option<Bytes>> {
        if whole_frame(&self.link.incoming)?.is_none() {
            if self.trickling {
                std::thread::sleep(pause);
            }
            self.runtime.block_on(async { timeout(patience, self.link.fill()).await }).unwrap_or(Ok(()))?;
        }
        let (mut length, mut frames) = (0, 0);
        while let Some(frame) = whole_frame(&self.link.incoming[length..])? {
            match self.link.incoming[length] {
                // Notices and changed settings may come at any time.
                b'd' | b'N' | b'S' => (length, frames) = (length + frame, frames + 1),
                _ if length == 0 => return Ok(None),
                _ => break,
            }
        }
        let drained = self.link.incoming.len() < self.link.incoming.capacity();
        self.trickling = drained && frames > 2 && length / frames < SMALL_FRAME;
        Ok(Some(self.link.incoming.split_to(length).freeze()))
    }

    /// Reads on to the end of the command, dropping any data on the way.
    pub(super) fn finish_copy(&mut self, patience: Duration) -> Result<()> {
        let finished = self.runtime.block_on(async { timeout(patience, self.link.results()).await });
        finished
            .map_err(|_| connection_lost("it did not end the command in time"))??
            .map(drop)
            .map_err(Error::from)
    }

    /// Runs a `COPY … TO STDOUT`, giving each buffer of frames to `consume`. That is also called,
    /// with none, while the server is silent, so that it can give up.
    pub(super) fn copy_out(
        &mut self,
        statement: &str,
        mut consume: impl FnMut(Bytes) -> Result<()>,
    ) -> Result<()> {
        self.start_copy(statement)??;
        while let Some(frames) = self.read_frames(COPY_PAUSE, PATIENCE)? {
            consume(frames)?;
        }
        self.finish_copy(Duration::MAX)
    }
}

impl Drop for Wire {
    /// Saying goodbye keeps a complaint out of the server's log.
    fn drop(&mut self) {
        let mut goodbye = BytesMut::new();
        frontend::terminate(&mut goodbye);
        let _ = self.link.socket.write_all(&goodbye).now_or_never();
    }
}

impl Link {
    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out).map_err(Error::settings)?;
        self.socket.write_all(&out).await.map_err(connection_lost)?;
        self.socket.flush().await.map_err(connection_lost)
    }

    /// Waits for some bytes, and takes what else has arrived. Safe to cancel.
    async fn fill(&mut self) -> Result<()> {
        if self.incoming.capacity() - self.incoming.len() < BUFFER_BYTES / 2 {
            self.incoming.reserve(BUFFER_BYTES);
        }
        if self.socket.read_buf(&mut self.incoming).await.map_err(connection_lost)? == 0 {
            return Err(connection_lost("the server closed it"));
        }
        while self.incoming.len() < self.incoming.capacity()
            && let Some(Ok(1..)) =
                tokio::task::unconstrained(self.socket.read_buf(&mut self.incoming)).now_or_never()
        {}
        Ok(())
    }

    async fn frame(&mut self) -> Result<(u8, Bytes)> {
        loop {
            if let Some(length) = whole_frame(&self.incoming)? {
                let frame = self.incoming.split_to(length).freeze();
                return Ok((frame[0], frame.slice(HEADER_BYTES..)));
            }
            self.fill().await?;
        }
    }

    async fn results(&mut self) -> Result<Result<TextRows, Refusal>> {
        let mut results = Ok(Vec::new());
        loop {
            match (self.frame().await, &mut results) {
                (Ok((b'T', _)), Ok(rows)) => rows.clear(),
                (Ok((b'D', body)), Ok(rows)) => rows.push(text_row(body).ok_or_else(|| unexpected("row"))?),
                (Ok((b'E', body)), _) => results = Err(refusal(&body)),
                (Ok((b'Z', _)), _) => return Ok(results),
                (Ok(_), _) => {}
                (Err(lost), _) => return Err(results.err().map_or(lost, Error::from)),
            }
        }
    }

    /// Returns the backend's process id.
    async fn log_in(&mut self, source: &Source, replication: &str) -> Result<i32> {
        let parameters = [
            ("user", &*source.user),
            ("database", &source.database),
            ("application_name", &source.application_name),
            ("options", &source.options),
            ("replication", replication),
            ("client_encoding", "UTF8"),
        ];
        self.send(|out| frontend::startup_message(parameters, out)).await?;
        let mut pid = 0;
        loop {
            match self.frame().await? {
                (b'R', request) => self.authenticate(source, request).await?,
                (b'K', mut key) => pid = key.try_get_i32().unwrap_or_default(),
                (b'E', body) => return Err(refusal(&body).into()),
                (b'Z', _) => return Ok(pid),
                _ => {}
            }
        }
    }

    async fn authenticate(&mut self, source: &Source, mut request: Bytes) -> Result<()> {
        let password = || source.password.as_deref().map(str::as_bytes).ok_or_else(password_missing);
        match (request.try_get_u32(), request.first_chunk()) {
            (Ok(0), _) => Ok(()),
            (Ok(3), _) => {
                let password = password()?;
                self.send(|out| frontend::password_message(password, out)).await
            }
            (Ok(5), Some(salt)) => {
                let hash = md5_hash(source.user.as_bytes(), password()?, *salt);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await
            }
            (Ok(10), _) => {
                let mut scram = ScramSha256::new(password()?, ChannelBinding::unsupported());
                self.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)).await?;
                scram.update(&self.scram_step().await?).map_err(connection_lost)?;
                self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                scram.finish(&self.scram_step().await?).map_err(connection_lost)
            }
            _ => Err(Error::settings(
                "the source wants a kind of log-in that walden lacks; allow scram-sha-256 in pg_hba.conf",
            )),
        }
    }

    async fn scram_step(&mut self) -> Result<Bytes> {
        match self.frame().await? {
            (b'R', body) if body.len() >= 4 => Ok(body.slice(4..)),
            (b'E', body) => Err(refusal(&body).into()),
            _ => Err(unexpected("message during log-in")),
        }
    }
}

/// The length of the frame that `bytes` starts with, once all of it is there.
#[inline]
fn whole_frame(bytes: &[u8]) -> Result<Option<usize>> {
    let Some([_, length @ ..]) = bytes.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize + 1 {
        length @ HEADER_BYTES..=LONGEST_FRAME => Ok((length <= bytes.len()).then_some(length)),
        _ => Err(unexpected("message length")),
    }
}

/// The bodies of the `COPY` data frames in what [`Wire::read_frames`] gave.
pub(super) fn copy_data(mut frames: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let frame = frames.split_off(..whole_frame(frames).ok()??)?;
            if frame[0] == b'd' {
                return Some(&frame[HEADER_BYTES..]);
            }
        }
    })
}

/// The fields of a row of binary `COPY`, each still led by its length. None for the trailer.
#[inline]
pub(super) fn binary_row(body: &[u8]) -> Option<&[u8]> {
    // The first row shares its frame with the header.
    let (count, fields) =
        body.strip_prefix(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0").unwrap_or(body).split_first_chunk()?;
    (i16::from_be_bytes(*count) >= 0).then_some(fields)
}

/// Takes the next of [`binary_row`]'s fields. The inner None is SQL's NULL.
#[inline]
pub(super) fn take_field<'a>(fields: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(i32::from_be_bytes(fields.split_off(..4)?.try_into().ok()?)) {
        Ok(length) => fields.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

fn text_row(body: Bytes) -> Option<Vec<Option<String>>> {
    let (count, mut fields) = body.split_first_chunk()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (0..u16::from_be_bytes(*count)).map(|_| Some(take_field(&mut fields)?.map(text))).collect()
}

fn refusal(body: &[u8]) -> Refusal {
    let field = |tag: &[u8]| {
        let text = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(tag))?;
        Some(String::from_utf8_lossy(text).into_owned())
    };
    Refusal {
        code: field(b"C").unwrap_or_default(),
        message: field(b"M").unwrap_or_default(),
        detail: field(b"D"),
    }
}

/// A column of a result's only row.
pub(super) fn value<T: std::str::FromStr>(rows: &TextRows, column: usize) -> Result<T> {
    super::sql::parsed(rows.first().and_then(|row| row.get(column)?.as_deref()).unwrap_or_default())
}
