//! Committing to the log. Put-if-absent on the next number is the only lock there is.

use std::time::Duration;

use bytes::Bytes;
use tracing::warn;

use super::Archive;
use super::log::random_id;
use crate::error::{Error, Failure, Result};
use crate::manifest::{
    self, Action, Capture, Content, Format, JobId, Manifest, SnapshotRequest, SourceIdentity, paths,
};
use crate::model::{Lsn, Time};
use crate::runtime::block_on;

const ATTEMPTS_AT_AN_UNCLEAR_PUT: u32 = 4;

/// Proof that the archive holds everything up to an LSN. Only a committed manifest yields one,
/// and nothing else can move the slot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Durable(Lsn);

impl Durable {
    pub fn lsn(self) -> Lsn {
        self.0
    }
}

/// The job that holds the stream.
pub struct Writer {
    archive: Archive,
    id: String,
    job: JobId,
}

impl Writer {
    /// Takes the stream from whoever had it, and only then sweeps what they left: in the other
    /// order a paused predecessor could still commit files that were deleted.
    pub fn claim(mut archive: Archive, source: Option<SourceIdentity>, capture: Capture) -> Result<Writer> {
        archive.require_conditional_puts()?;
        let (id, planned_for) = (random_id(), archive.state.capture.clone());
        archive.append(&id, Action::Claim, |archive| {
            if archive.state.capture != planned_for {
                return Err(superseded(archive));
            }
            let content =
                Content { source: source.clone(), capture: Some(capture.clone()), ..archive.no_change() };
            Ok((Some(archive.state.number + 1), content))
        })?;
        archive.sweep()?;
        Ok(Writer { job: archive.state.number, archive, id })
    }

    pub fn archive(&self) -> &Archive {
        &self.archive
    }

    pub fn into_archive(self) -> Archive {
        self.archive
    }

    pub fn job(&self) -> JobId {
        self.job
    }

    /// `content`'s files are already stored. With `release` this job ends, and must have no others.
    pub fn commit(&mut self, content: Content, release: bool) -> Result<Durable> {
        let (job, end) = (self.job, content.after.map(|progress| progress.position.lsn));
        self.archive.append(&self.id, if release { Action::Release } else { Action::Commit }, |archive| {
            require_live(archive, job)?;
            Ok((Some(job), content.clone()))
        })?;
        Ok(Durable(end.unwrap_or_default()))
    }

    /// Upkeep that no commit should wait for.
    pub fn checkpoint_if_due(&mut self) {
        if let Err(error) = self.archive.checkpoint_if_due() {
            warn!(%error, "could not write a checkpoint; the next commit tries again");
        }
    }

    /// Reads what others have committed, and fails if one of them took the stream.
    pub fn refresh(&mut self) -> Result<()> {
        self.archive.refresh()?;
        require_live(&self.archive, self.job)
    }
}

fn require_live(archive: &Archive, job: JobId) -> Result<()> {
    if archive.state.stream_job == Some(job) { Ok(()) } else { Err(superseded(archive)) }
}

fn superseded(archive: &Archive) -> Error {
    let store = &archive.store;
    Error::new(Failure::Superseded, format_args!("a newer walden has taken over {store}, so this one stops"))
}

impl Archive {
    pub fn request_snapshots(&mut self, requests: &[SnapshotRequest]) -> Result<()> {
        self.append(&random_id(), Action::Request, |archive| {
            Ok((None, Content { requests: requests.to_vec(), ..archive.no_change() }))
        })
    }

    fn no_change(&self) -> Content {
        Content { after: self.state.progress, ..Content::default() }
    }

    /// Commits the next manifest. After losing a race it asks `draft` again, with the winner folded in.
    fn append(
        &mut self,
        writer: &str,
        action: Action,
        draft: impl Fn(&Archive) -> Result<(Option<JobId>, Content)>,
    ) -> Result<()> {
        loop {
            Format::require(self.state.format.writer, "write to")?;
            let (job, content) = draft(self)?;
            let checked = self.state.check(Manifest {
                format: Format::CURRENT,
                archive: self.state.archive.clone(),
                number: self.state.number + 1,
                writer: writer.into(),
                job,
                action,
                created: Time::now(),
                before: self.state.progress,
                content,
            })?;
            if block_on(self.create(checked.manifest()))? {
                self.state.apply(checked);
                return Ok(());
            }
            self.refresh()?;
        }
    }

    /// Whether `manifest` is now in the log, as opposed to another's. Short of plain success the
    /// store's answer proves nothing, so what is there decides.
    async fn create(&self, manifest: &Manifest) -> Result<bool> {
        let (path, bytes) = (paths::manifest(manifest.number), Bytes::from(manifest::to_json(manifest)));
        let mut failure =
            Error::transient(format_args!("the store keeps refusing {}", self.store.url_of(&path)));
        for attempt in 0..ATTEMPTS_AT_AN_UNCLEAR_PUT {
            match self.store.put_if_absent(&path, bytes.clone()).await {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(error) if error.failure == Failure::Transient => failure = error,
                Err(error) => return Err(error),
            }
            if let Some(stored) = self.store.get(&path).await? {
                return Ok(stored == bytes);
            }
            tokio::time::sleep(Duration::from_millis(5 << (3 * attempt))).await;
        }
        Err(failure)
    }

    fn require_conditional_puts(&self) -> Result<()> {
        let create = || block_on(self.store.put_if_absent(paths::PROBE, Bytes::from_static(b"walden\n")));
        if create()? && create()? {
            return Err(Error::settings(format_args!(
                "{} ignores conditional writes, so two writers could corrupt an archive there; use a store that \
                 honours If-None-Match",
                self.store
            )));
        }
        Ok(())
    }
}
