//! One Parquet file that several threads write, each encoding row groups of its own.

use std::io::Write;
use std::sync::Mutex;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::file::writer::SerializedFileWriter;

use super::properties;
use crate::error::Result;
use crate::runtime::lock;

const ROW_GROUP_ROWS: usize = 256 * 1024;

pub struct SharedWriter<W: Write + Send> {
    schema: SchemaRef,
    row_group_bytes: usize,
    file: Mutex<File<W>>,
}

/// The file is opened by the first batch, which its settings depend on.
struct File<W: Write + Send> {
    sink: Option<W>,
    open: Option<(SerializedFileWriter<W>, ArrowRowGroupWriterFactory)>,
}

impl<W: Write + Send> File<W> {
    fn open(
        &mut self,
        first: &RecordBatch,
    ) -> Result<&mut (SerializedFileWriter<W>, ArrowRowGroupWriterFactory)> {
        if let Some(sink) = self.sink.take() {
            self.open = Some(properties::writer(sink, first, false)?.into_serialized_writer()?);
        }
        self.open.as_mut().ok_or_else(|| crate::error::Error::transient("the output could not be started"))
    }
}

impl<W: Write + Send> SharedWriter<W> {
    /// Each thread holds up to `row_group_bytes` of its row group in memory.
    pub fn new(sink: W, schema: SchemaRef, row_group_bytes: usize) -> Self {
        Self { schema, row_group_bytes, file: Mutex::new(File { sink: Some(sink), open: None }) }
    }

    pub fn row_groups(&self) -> RowGroupWriter<'_, W> {
        RowGroupWriter { shared: self, columns: Vec::new(), rows: 0 }
    }

    pub fn finish(self) -> Result<()> {
        let mut file = lock(&self.file);
        let (writer, _) = file.open(&RecordBatch::new_empty(self.schema.clone()))?;
        writer.finish()?;
        Ok(writer.flush()?)
    }
}

/// One thread's part. Rows that are not flushed are lost.
pub struct RowGroupWriter<'a, W: Write + Send> {
    shared: &'a SharedWriter<W>,
    columns: Vec<ArrowColumnWriter>,
    rows: usize,
}

impl<W: Write + Send> RowGroupWriter<'_, W> {
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.columns.is_empty() {
            // The row group's index matters only to encryption.
            self.columns = lock(&self.shared.file).open(batch)?.1.create_column_writers(0)?;
        }
        let mut columns = self.columns.iter_mut();
        for (field, array) in self.shared.schema.fields().iter().zip(batch.columns()) {
            for (leaf, column) in compute_leaves(field, array)?.iter().zip(&mut columns) {
                column.write(leaf)?;
            }
        }
        self.rows += batch.num_rows();
        let held: usize = self.columns.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum();
        if self.rows >= ROW_GROUP_ROWS || held >= self.shared.row_group_bytes { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let chunks = self.columns.drain(..).map(ArrowColumnWriter::close).collect::<Result<Vec<_>, _>>()?;
        self.rows = 0;
        if let (Some((writer, _)), false) = (&mut lock(&self.shared.file).open, chunks.is_empty()) {
            let mut row_group = writer.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut row_group))?;
            row_group.close()?;
        }
        Ok(())
    }
}
