//! A plan's files as one run of numbered rows, oldest first.

use std::ops::Range;

use super::ParquetFile;
use super::plan::LeafPlan;
use crate::archive::Archive;
use crate::error::Result;
use crate::manifest::DataFile;
use crate::runtime::cores;
use crate::scratch::{Extent, Scratch};

/// What a thread needs beside its file, to decode and encode.
const WORKING_SPACE: usize = 16 << 20;

pub(super) struct Pieces<'a> {
    archive: &'a Archive,
    pub all: Vec<Piece>,
    /// How many threads the memory allows, each with one file open.
    pub threads: usize,
    downloads: Scratch,
}

pub(super) struct Piece {
    pub file: DataFile,
    pub rows: Range<u64>,
    downloaded: Option<Extent>,
}

impl<'a> Pieces<'a> {
    /// Files of changes are many, small and read twice, so those in a bucket are downloaded first.
    pub fn new(archive: &'a Archive, plan: &LeafPlan, memory: usize) -> Result<Self> {
        let mut end = 0;
        let piece = |file: &DataFile| {
            end += file.rows;
            Piece { file: file.clone(), rows: end - file.rows..end, downloaded: None }
        };
        let (mut all, downloads): (Vec<_>, Scratch) =
            (plan.files.iter().map(piece).collect(), Scratch::default());
        if !archive.store().is_local() {
            let parts = plan.files.iter().take_while(|file| file.changes.is_none()).count();
            for (piece, bytes) in
                all[parts..].iter_mut().zip(archive.fetch_ahead(&plan.files[parts..], memory / 2))
            {
                piece.downloaded = Some(downloads.append(&bytes?)?);
            }
        }
        let largest = plan.files.iter().map(|file| file.size as usize).max().unwrap_or_default();
        Ok(Pieces {
            archive,
            all,
            threads: (memory / (2 * largest + WORKING_SPACE)).clamp(1, cores()),
            downloads,
        })
    }

    pub fn rows(&self) -> u64 {
        self.all.last().map_or(0, |piece| piece.rows.end)
    }

    pub fn open(&self, piece: &Piece) -> Result<ParquetFile> {
        let Some(extent) = piece.downloaded else {
            return ParquetFile::new(&piece.file, self.archive.fetch(&piece.file)?);
        };
        let mut bytes = Vec::new();
        self.downloads.read(extent, &mut bytes)?;
        ParquetFile::new(&piece.file, bytes.into())
    }
}
