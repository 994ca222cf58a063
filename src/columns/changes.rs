//! Builds batches of change rows: a table's columns, and then walden's own.

use std::mem::take;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, Int64Array, ListArray, RecordBatch, StringArray, StructArray, TimestampMicrosecondArray,
};
use arrow_buffer::{NullBufferBuilder, OffsetBuffer};
use arrow_schema::SchemaRef;

use super::builder::trimmed;
use super::rows::{entries_by_row, raw_column};
use super::{RowsBuilder, fields};
use crate::error::Result;
use crate::model::{Column, Lsn, Seq, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Op::Insert => "insert",
            Op::Update => "update",
            Op::Delete => "delete",
            Op::Truncate => "truncate",
        }
    }

    pub fn from_name(name: &str) -> Option<Op> {
        [Op::Update, Op::Insert, Op::Delete, Op::Truncate].into_iter().find(|op| op.name() == name)
    }
}

/// What all the changes of one transaction share.
#[derive(Debug, Clone, Default)]
pub struct Stamp {
    pub lsn: Lsn,
    pub time: Time,
    pub xid: i64,
    pub origin: Option<Arc<str>>,
}

pub struct ChangeBuilder {
    schema: SchemaRef,
    columns: Vec<Column>,
    old_columns: Vec<Column>,
    partition: Option<String>,
    new: RowsBuilder,
    /// Behind `new` by the rows since the last that had old values.
    old: RowsBuilder,
    has_old: NullBufferBuilder,
    ops: Vec<Op>,
    seqs: Vec<i64>,
    /// Each transaction, with how many rows it has here.
    stamps: Vec<(Stamp, usize)>,
    /// Row and column of each value that was not sent.
    unchanged: Vec<(usize, usize)>,
}

impl ChangeBuilder {
    /// `identity` lists the columns of `_old`.
    pub fn new(columns: &[Column], identity: &[usize], partition: Option<String>) -> Self {
        let old_columns: Vec<_> = identity.iter().map(|index| columns[*index].clone()).collect();
        Self {
            schema: fields::changes(columns, identity, partition.is_some()),
            columns: columns.to_vec(),
            new: RowsBuilder::new(columns, fields::column),
            old: RowsBuilder::new(&old_columns, fields::old_column),
            old_columns,
            partition,
            has_old: NullBufferBuilder::new(0),
            ops: Vec::new(),
            seqs: Vec::new(),
            stamps: Vec::new(),
            unchanged: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.new.count()
    }

    /// Takes the count of values that lost something in their typed cell.
    pub fn take_inexact(&mut self) -> u64 {
        take(&mut self.new.inexact) + take(&mut self.old.inexact)
    }

    #[inline]
    pub fn push_value(&mut self, column: usize, text: Option<&[u8]>) -> Result<()> {
        self.new.push_text(column, text)
    }

    pub fn push_unchanged(&mut self, column: usize) -> Result<()> {
        self.unchanged.push((self.count(), column));
        self.new.push_text(column, None)
    }

    /// Gives the current row its `_old`.
    pub fn push_old<'a>(&mut self, values: impl Iterator<Item = Option<&'a [u8]>>) -> Result<()> {
        self.pad_old();
        for (column, text) in values.enumerate() {
            self.old.push_text(column, text)?;
        }
        self.old.end_row();
        self.has_old.append_non_null();
        Ok(())
    }

    fn pad_old(&mut self) {
        let behind = self.new.count() - self.old.count();
        self.old.push_null_rows(behind);
        self.has_old.append_n_nulls(behind);
    }

    #[inline]
    pub fn end_row(&mut self, op: Op, seq: Seq, stamp: &Stamp) {
        self.new.end_row();
        self.ops.push(op);
        self.seqs.push(seq.0);
        match self.stamps.last_mut() {
            Some((last, rows)) if last.lsn == stamp.lsn => *rows += 1,
            _ => self.stamps.push((stamp.clone(), 1)),
        }
    }

    pub fn finish(&mut self) -> Result<RecordBatch> {
        self.pad_old();
        let (new, old, stamps) = (self.new.finish(), self.old.finish(), take(&mut self.stamps));
        let count = new.count;
        let mut raw: Vec<_> = new
            .raw_entries(&self.columns, "")
            .chain(old.raw_entries(&self.old_columns, fields::OLD_PREFIX))
            .collect();
        raw.sort_by_key(|(row, ..)| *row);
        let raw = raw_column(&raw, count);
        let repeated = |value: fn(&Stamp) -> i64| {
            let mut values = Vec::with_capacity(count);
            stamps.iter().for_each(|(stamp, rows)| values.resize(values.len() + rows, value(stamp)));
            values
        };

        let mut arrays = new.arrays;
        arrays.extend::<[ArrayRef; 5]>([
            Arc::new(StringArray::from_iter_values(take(&mut self.ops).into_iter().map(Op::name))),
            Arc::new(Int64Array::from(trimmed(&mut self.seqs))),
            Arc::new(Int64Array::from(repeated(|stamp| stamp.lsn.0 as i64))),
            Arc::new(TimestampMicrosecondArray::from(repeated(|stamp| stamp.time.0)).with_timezone("UTC")),
            Arc::new(Int64Array::from(repeated(|stamp| stamp.xid))),
        ]);
        let has_old = self.has_old.finish();
        if !self.old_columns.is_empty() {
            let fields = self.old_columns.iter().map(fields::old_column).collect();
            arrays.push(Arc::new(StructArray::try_new(fields, old.arrays, has_old)?));
        }
        arrays.extend([self.finish_unchanged(count), raw, origins(&stamps, count)]);
        if let Some(partition) = &self.partition {
            arrays.push(Arc::new(StringArray::new_repeated(partition, count)));
        }
        Ok(RecordBatch::try_new(self.schema.clone(), arrays)?)
    }

    fn finish_unchanged(&mut self, count: usize) -> ArrayRef {
        let unchanged =
            take(&mut self.unchanged).into_iter().map(|(row, column)| (row, &*self.columns[column].field));
        unchanged_column(&unchanged.collect::<Vec<_>>(), count)
    }
}

/// An `_unchanged` column from the row and field name of each entry, in row order.
pub fn unchanged_column(entries: &[(usize, &str)], rows: usize) -> ArrayRef {
    let mut lengths = vec![0; rows];
    entries.iter().for_each(|(row, _)| lengths[*row] += 1);
    let names = StringArray::from_iter_values(entries.iter().map(|(_, name)| name));
    let element = fields::UNCHANGED_ELEMENT.clone();
    Arc::new(ListArray::new(element, OffsetBuffer::from_lengths(lengths), Arc::new(names), None))
}

/// The row and field name of every entry in an `_unchanged` column.
pub fn unchanged_entries(unchanged: &dyn Array) -> impl Iterator<Item = (usize, &str)> {
    let list = unchanged.as_list::<i32>();
    let names = list.values().as_string::<i32>();
    entries_by_row(list.value_offsets()).map(|(row, entry)| (row, names.value(entry)))
}

fn origins(stamps: &[(Stamp, usize)], count: usize) -> ArrayRef {
    if stamps.iter().all(|(stamp, _)| stamp.origin.is_none()) {
        return Arc::new(StringArray::new_null(count));
    }
    let each_row =
        stamps.iter().flat_map(|(stamp, rows)| std::iter::repeat_n(stamp.origin.as_deref(), *rows));
    Arc::new(each_row.collect::<StringArray>())
}
