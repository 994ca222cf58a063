//! One table's changes as one Parquet file, whatever schema versions they span.

use std::io::Write;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StructArray, new_null_array};
use arrow_schema::{DataType, FieldRef};
use arrow_select::coalesce::BatchCoalescer;

use crate::columns::fields;
use crate::encode::SharedWriter;
use crate::error::Result;
use crate::replay::Changes;
use crate::replay::changes::columns_of;

/// Rows of interleaved partitions come one at a time, and are gathered into batches of this many.
const GATHERED_ROWS: usize = 256;

/// `changes` are those of one table. Returns how many it wrote.
pub fn write_change_parquet(changes: &Changes, memory: usize, out: &mut (dyn Write + Send)) -> Result<u64> {
    let table = changes.tables[0].table;
    let columns = if changes.files.is_empty() {
        changes.tables[0].schema.columns.clone()
    } else {
        columns_of(table, &changes.files)
    };
    let in_old = |at: &usize| {
        changes
            .files
            .iter()
            .flat_map(|file| &file.changes)
            .any(|range| range.identity.contains(&columns[*at].id))
    };
    let schema =
        fields::changes(&columns, &Vec::from_iter((0..columns.len()).filter(in_old)), table.partitioned);
    let writer = SharedWriter::new(out, schema.clone(), memory / 8);
    let mut gathered = BatchCoalescer::new(schema.clone(), GATHERED_ROWS)
        .with_biggest_coalesce_batch_size(Some(GATHERED_ROWS / 2));
    let (mut row_groups, mut count) = (writer.row_groups(), 0);
    let mut write = |gathered: &mut BatchCoalescer| {
        std::iter::from_fn(|| gathered.next_completed_batch()).try_for_each(|batch| row_groups.write(&batch))
    };
    let widen = |batch: RecordBatch| {
        let arrays = schema
            .fields()
            .iter()
            .map(|field| widened(field, batch.column_by_name(field.name()), batch.num_rows()));
        Ok(RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_>>()?)?)
    };
    changes.merge(
        memory,
        |changes| widen(changes.batch),
        |batch, rows| {
            count += rows.len() as u64;
            gathered.push_batch(batch.slice(rows.start, rows.len()))?;
            write(&mut gathered)
        },
    )?;
    gathered.finish_buffered_batch()?;
    write(&mut gathered)?;
    row_groups.flush()?;
    writer.finish().map(|()| count)
}

/// `array` with nulls for whatever of `field` it lacks.
fn widened(field: &FieldRef, array: Option<&ArrayRef>, rows: usize) -> Result<ArrayRef> {
    Ok(match (array, field.data_type()) {
        (None, data_type) => new_null_array(data_type, rows),
        (Some(array), DataType::Struct(fields)) => {
            let children = fields
                .iter()
                .map(|field| widened(field, array.as_struct().column_by_name(field.name()), rows));
            Arc::new(StructArray::try_new(
                fields.clone(),
                children.collect::<Result<_>>()?,
                array.nulls().cloned(),
            )?)
        }
        (Some(array), _) => array.clone(),
    })
}
