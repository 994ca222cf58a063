//! Stores copied rows as the parts of snapshots.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;

use super::{Copier, LeafCopy, RangeSink};
use crate::archive::Store;
use crate::columns::{Rows, fields};
use crate::encode::FileEncoder;
use crate::error::Result;
use crate::manifest::{DataFile, Snapshot, TableId, paths};
use crate::postgres::ExportedSnapshot;
use crate::runtime::block_on;

/// Calls `copied` for each leaf as soon as all its parts are stored. A leaf that DDL got in the
/// way of is passed over, and leaves no files.
pub fn store(
    copier: &Copier,
    exported: &ExportedSnapshot,
    leaves: &[LeafCopy],
    (store, part_bytes): (&Store, u64),
    copied: &(dyn Fn(TableId, Snapshot, Vec<DataFile>) + Sync),
) -> Result<()> {
    let parts: Vec<_> = leaves.iter().map(|_| AtomicU64::new(0)).collect();
    let new_sink = |index: usize, leaf| Parts {
        store,
        leaf,
        schema: fields::state(&leaf.columns),
        part_bytes,
        next_part: &parts[index],
        encoder: FileEncoder::default(),
        inexact: 0,
        stored: Vec::new(),
    };
    copier.copy(exported, leaves, new_sink, |index, ranges, whole| {
        let mut files = ranges.concat();
        if !whole {
            return delete(store, &files);
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let (leaf, rows) = (&leaves[index], files.iter().map(|file| file.rows).sum());
        copied(leaf.table, Snapshot { rows, ..leaf.snapshot.clone() }, files);
        Ok(())
    })
}

fn delete(store: &Store, files: &[DataFile]) -> Result<()> {
    files.iter().try_for_each(|file| block_on(store.delete(&file.path)))
}

struct Parts<'a> {
    store: &'a Store,
    leaf: &'a LeafCopy,
    schema: SchemaRef,
    part_bytes: u64,
    next_part: &'a AtomicU64,
    encoder: FileEncoder,
    inexact: u64,
    stored: Vec<DataFile>,
}

impl Parts<'_> {
    fn store_part(&mut self) -> Result<()> {
        let (encoder, Snapshot { id, leaf, schema, position, .. }) =
            (std::mem::take(&mut self.encoder), &self.leaf.snapshot);
        if encoder.rows == 0 {
            return Ok(());
        }
        let path = paths::snapshot_file(&self.leaf.folder, id, self.next_part.fetch_add(1, Relaxed));
        let mut file = DataFile::empty(path, (self.leaf.table, *leaf), *schema, *position);
        file.inexact = std::mem::take(&mut self.inexact);
        self.stored.push(encoder.store(self.store, file)?);
        Ok(())
    }
}

impl RangeSink for Parts<'_> {
    type Output = Vec<DataFile>;

    fn write(&mut self, rows: Rows, inexact: u64) -> Result<()> {
        self.inexact += inexact;
        self.encoder
            .write(&RecordBatch::try_new(self.schema.clone(), rows.into_state(&self.leaf.columns))?)?;
        if self.encoder.decoded_size >= self.part_bytes { self.store_part() } else { Ok(()) }
    }

    fn finish(&mut self) -> Result<Vec<DataFile>> {
        self.store_part()?;
        Ok(std::mem::take(&mut self.stored))
    }

    fn abandon(self) -> Result<()> {
        delete(self.store, &self.stored)
    }
}
