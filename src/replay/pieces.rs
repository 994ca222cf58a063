//! A plan's files as one run of numbered rows, oldest first.

use std::ops::Range;

use super::ParquetFile;
use super::plan::LeafPlan;
use crate::archive::Archive;
use crate::error::Result;
use crate::manifest::DataFile;
use crate::runtime::{cores, share_out};
use crate::scratch::{Extent, Scratch};

const MOST_DOWNLOADS_AT_ONCE: u64 = 32;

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
        let (mut all, downloads): (Vec<_>, _) = (plan.files.iter().map(piece).collect(), Scratch::default());
        let largest = plan.files.iter().map(|file| file.size).max().unwrap_or(0);
        let at_once = |most: u64| (memory as u64 / 2 / largest.max(1)).clamp(1, most) as usize;
        if !archive.store().is_local() {
            let changes: Vec<_> = (0..all.len()).filter(|index| all[*index].file.changes.is_some()).collect();
            let download =
                |index: &usize| Ok((*index, downloads.append(&archive.fetch(&all[*index].file)?)?));
            let shares = share_out(&changes, at_once(MOST_DOWNLOADS_AT_ONCE), |share| {
                share.map(download).collect::<Result<Vec<_>>>()
            })?;
            shares.into_iter().flatten().for_each(|(index, extent)| all[index].downloaded = Some(extent));
        }
        let by_working_space = (memory / (16 << 20)).max(1);
        Ok(Pieces { archive, all, threads: at_once(cores().min(by_working_space) as u64), downloads })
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
