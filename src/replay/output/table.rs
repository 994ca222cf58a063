//! A table's state or history as one Parquet or CSV file.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, Mutex};

use arrow_array::{ArrayRef, RecordBatch, TimestampMicrosecondArray};
use arrow_schema::SchemaRef;

use super::write_all;
use crate::archive::Archive;
use crate::columns::{Cells, Rows, fields};
use crate::encode::{RowGroupWriter, SharedWriter};
use crate::error::Result;
use crate::model::{Column, Kind, Schema, unique_field_name};
use crate::replay::history::Validity;
use crate::replay::plan::LeafPlan;
use crate::replay::{History, RowSink, read_state};
use crate::runtime::{cores, lock};

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum TableFormat {
    Parquet,
    Csv,
}

impl TableFormat {
    pub fn extension(self) -> &'static str {
        match self {
            TableFormat::Parquet => "parquet",
            TableFormat::Csv => "csv",
        }
    }
}

type Out<'a> = &'a mut (dyn Write + Send);

/// Returns how many rows it wrote.
pub fn write_table(
    archive: &Archive,
    schema: &Schema,
    plans: &[LeafPlan],
    memory: usize,
    format: TableFormat,
    out: Out,
) -> Result<u64> {
    let file = TableFile::new(&schema.columns, false, memory, format, out)?;
    let mut rows = 0;
    for plan in plans {
        rows += read_state(archive, plan, memory, || file.share())?.iter().sum::<u64>();
    }
    file.finish().map(|()| rows)
}

/// Returns how many versions it wrote.
pub fn write_history(
    archive: &Archive,
    history: &History,
    memory: usize,
    format: TableFormat,
    out: Out,
) -> Result<u64> {
    let file = TableFile::new(&history.columns, true, memory, format, out)?;
    let rows = history.read(archive, memory, || file.share())?.iter().sum();
    file.finish().map(|()| rows)
}

struct TableFile<'a> {
    /// With the names of the point as their field names.
    columns: Vec<Column>,
    target: Target<'a>,
}

enum Target<'a> {
    Parquet(SchemaRef, Box<SharedWriter<Out<'a>>>),
    Csv(Mutex<Out<'a>>),
}

impl<'a> TableFile<'a> {
    fn new(
        columns: &[Column],
        with_validity: bool,
        memory: usize,
        format: TableFormat,
        out: Out<'a>,
    ) -> Result<Self> {
        let (mut taken, mut names) = (HashSet::new(), HashSet::new());
        let renamed = |column: &Column| {
            let field = unique_field_name(&column.name, |name| taken.contains(name));
            taken.insert(field.to_lowercase());
            // Only in a history across a hole can two columns have one name.
            let name = if names.insert(column.name.clone()) { column.name.clone() } else { field.clone() };
            Column { field, name, ..column.clone() }
        };
        let columns: Vec<_> = columns.iter().map(renamed).collect();
        let target = match format {
            TableFormat::Parquet => {
                let fields = if with_validity { fields::history(&columns) } else { fields::state(&columns) };
                Target::Parquet(
                    fields.clone(),
                    Box::new(SharedWriter::new(out, fields, memory / 8 / cores())),
                )
            }
            TableFormat::Csv => {
                let ours = [fields::VALID_FROM, fields::VALID_TO].into_iter().filter(|_| with_validity);
                let mut header = Vec::new();
                for name in columns.iter().map(|column| &*column.name).chain(ours) {
                    push_csv_field(&mut header, |out| {
                        out.extend_from_slice(name.as_bytes());
                        true
                    });
                }
                end_csv_line(&mut header);
                write_all(out, &header)?;
                Target::Csv(Mutex::new(out))
            }
        };
        Ok(TableFile { columns, target })
    }

    fn share(&self) -> Share<'_, 'a> {
        Share { file: self, row_groups: None, text: Vec::new(), rows: 0 }
    }

    fn finish(self) -> Result<()> {
        match self.target {
            Target::Parquet(_, writer) => writer.finish(),
            Target::Csv(_) => Ok(()),
        }
    }
}

/// One thread's part of a file.
struct Share<'f, 'a> {
    file: &'f TableFile<'a>,
    row_groups: Option<RowGroupWriter<'f, Out<'a>>>,
    text: Vec<u8>,
    rows: u64,
}

impl Share<'_, '_> {
    /// `times` are further columns.
    fn write_with(&mut self, rows: Rows, times: Vec<ArrayRef>) -> Result<()> {
        let columns = &self.file.columns;
        self.rows += rows.count as u64;
        match &self.file.target {
            Target::Parquet(schema, writer) => {
                let batch = RecordBatch::try_new(schema.clone(), [rows.into_state(columns), times].concat())?;
                self.row_groups.get_or_insert_with(|| writer.row_groups()).write(&batch)
            }
            Target::Csv(out) => {
                let mut cells = rows.cells(columns);
                cells.extend(times.iter().map(|times| Cells::new(times, Kind::Timestamptz.into())));
                self.text.clear();
                for row in 0..rows.count {
                    (0..cells.len()).for_each(|column| {
                        push_csv_field(&mut self.text, |out| rows.print(&cells, row, column, out))
                    });
                    end_csv_line(&mut self.text);
                }
                write_all(*lock(out), &self.text)
            }
        }
    }

    fn close(self) -> Result<u64> {
        self.row_groups.map(|mut row_groups| row_groups.flush()).transpose().map(|_| self.rows)
    }
}

impl RowSink for Share<'_, '_> {
    type Output = u64;

    fn write(&mut self, rows: Rows) -> Result<()> {
        self.write_with(rows, Vec::new())
    }

    fn finish(self) -> Result<u64> {
        self.close()
    }
}

impl RowSink<(Rows, Vec<Validity>)> for Share<'_, '_> {
    type Output = u64;

    fn write(&mut self, (rows, validity): (Rows, Vec<Validity>)) -> Result<()> {
        let from = TimestampMicrosecondArray::from_iter_values(validity.iter().map(|(from, _)| from.0));
        let to: TimestampMicrosecondArray = validity.iter().map(|(_, to)| to.map(|to| to.0)).collect();
        self.write_with(rows, vec![Arc::new(from.with_timezone("UTC")), Arc::new(to.with_timezone("UTC"))])
    }

    fn finish(self) -> Result<u64> {
        self.close()
    }
}

/// CSV as `COPY` has it, which CSV libraries cannot write: nothing is NULL, and `""` is the empty string.
#[inline]
fn push_csv_field(out: &mut Vec<u8>, print: impl FnOnce(&mut Vec<u8>) -> bool) {
    let start = out.len();
    if print(out) {
        let text = &out[start..];
        let special =
            text.iter().fold(false, |found, byte| found | matches!(byte, b',' | b'"' | b'\n' | b'\r'));
        if special || text.is_empty() || text == b"\\." {
            let text = out.split_off(start);
            for part in text.split(|byte| *byte == b'"') {
                out.push(b'"');
                out.extend_from_slice(part);
                out.push(b'"');
            }
        }
    }
    out.push(b',');
}

fn end_csv_line(out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.push(b'\n');
}
