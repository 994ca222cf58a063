//! A plan's files as one run of numbered rows, oldest first.

use std::ops::Range;

use super::ParquetFile;
use super::plan::LeafPlan;
use crate::archive::{Archive, Content};
use crate::error::Result;
use crate::manifest::DataFile;
use crate::runtime::threads_within;

pub(super) struct Pieces<'a> {
    archive: &'a Archive,
    pub all: Vec<Piece>,
    /// How many threads the memory allows.
    pub threads: usize,
}

pub(super) struct Piece {
    pub file: DataFile,
    pub rows: Range<u64>,
    downloaded: Option<Content>,
}

impl<'a> Pieces<'a> {
    /// Files of changes are many, small and read twice, so those in a bucket are downloaded first.
    pub fn new(archive: &'a Archive, plan: &LeafPlan, memory: usize) -> Result<Self> {
        let mut end = 0;
        let piece = |file: &DataFile| {
            end += file.rows;
            Piece { file: file.clone(), rows: end - file.rows..end, downloaded: None }
        };
        let (mut all, downloads) = (Vec::from_iter(plan.files.iter().map(piece)), Default::default());
        if !archive.store().is_local() {
            let parts = plan.files.iter().take_while(|file| file.changes.is_none()).count();
            for (piece, content) in
                all[parts..].iter_mut().zip(archive.fetch_ahead(&plan.files[parts..], memory / 8))
            {
                piece.downloaded = Some(content?.move_to(&downloads)?);
            }
        }
        Ok(Pieces { archive, all, threads: threads_within(memory) })
    }

    pub fn rows(&self) -> u64 {
        self.all.last().map_or(0, |piece| piece.rows.end)
    }

    pub fn open(&self, piece: &Piece) -> Result<ParquetFile> {
        let content = piece.downloaded.clone().map_or_else(|| self.archive.fetch(&piece.file), Ok)?;
        ParquetFile::new(&piece.file, content)
    }
}
