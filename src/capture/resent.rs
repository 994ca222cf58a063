//! Checks what the slot sends again against the manifests that already hold it. A server restored
//! from a disk image looks like one whose slot is merely behind; only its transactions differ.

use std::collections::VecDeque;

use crate::archive::Archive;
use crate::error::{Error, Result};
use crate::manifest::Digest;
use crate::model::{Lsn, Position, Time};

pub(super) struct Resent {
    /// The end and the digest of each manifest still to be passed. One that starts before the slot's
    /// position is sent only in part, and has no digest to compare.
    expected: VecDeque<(Lsn, Option<Digest>)>,
    seen: Digest,
}

impl Resent {
    pub fn new(archive: &Archive, slot: Position) -> Result<Resent> {
        let mut expected = VecDeque::new();
        if slot < archive.extent()?.1.position {
            let first = archive.first_manifest_where(|progress| progress.position > slot)?;
            for manifest in archive.manifests(first.number..=archive.state().number) {
                let manifest = manifest?;
                let Some(end) = manifest.content.after.map(|after| after.position.lsn) else { continue };
                let whole = manifest.before.is_some_and(|before| before.position >= slot);
                expected.push_back((end, whole.then_some(manifest.content.transactions)));
            }
        }
        Ok(Resent { expected, seen: Digest::default() })
    }

    /// For a transaction that ends within the archive.
    pub fn transaction(&mut self, xid: u32, end: Lsn, time: Time) -> Result<()> {
        self.reached(Lsn(end.0 - 1))?;
        self.seen.add(xid, end, time);
        Ok(())
    }

    pub fn reached(&mut self, lsn: Lsn) -> Result<()> {
        while let Some((end, expected)) = self.expected.pop_front_if(|(end, _)| *end <= lsn) {
            let seen = std::mem::take(&mut self.seen);
            if expected.is_some_and(|expected| expected != seen) {
                return Err(Error::stream_lost(format_args!(
                    "the source's transactions up to {end} are not those that were archived: it was restored from a backup"
                )));
            }
        }
        Ok(())
    }
}
