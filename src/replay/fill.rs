//! Fills in the TOASTed values that updates did not resend, from the row that last had them.
//! The values wait on local disk, since they are large by definition.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use arrow_select::interleave::interleave;

use super::parquet_file::{Side, Wanted, project, required};
use super::pieces::{Piece, Pieces};
use super::plan::LeafPlan;
use crate::columns::{RowsBuilder, fields, raw_column, raw_entries, unchanged_column, unchanged_entries};
use crate::error::Result;
use crate::model::Column;
use crate::runtime::share_out;
use crate::scratch::{Extent, Scratch};

const NONE: u64 = u64::MAX;

/// Each batch comes with its rows' numbers.
pub(super) type Batches<'a> = Box<dyn Iterator<Item = Result<(RecordBatch, Vec<u64>)>> + 'a>;

/// A value that is missing from a row.
pub(super) struct Gap {
    pub row: u64,
    /// Among the plan's columns.
    pub column: usize,
    /// The row's previous version at first, and in the end the row that has the value.
    donor: AtomicU64,
}

impl Gap {
    pub fn new(row: u64, column: usize) -> Gap {
        Gap { row, column, donor: AtomicU64::new(NONE) }
    }

    pub fn follows(&self, previous: u64) {
        self.donor.store(previous, Relaxed);
    }

    fn source(&self) -> (u64, usize) {
        (self.donor.load(Relaxed), self.column)
    }
}

#[derive(Default)]
pub(super) struct Fill {
    columns: Vec<Column>,
    /// Only those that can be filled, in order.
    gaps: Vec<Gap>,
    /// By row and column.
    values: Vec<((u64, usize), Extent)>,
    scratch: Arc<Scratch>,
}

impl Fill {
    /// `gaps` are in order. Values are fetched only for the rows that are `wanted`.
    pub fn new(
        plan: &LeafPlan,
        pieces: &Pieces,
        mut gaps: Vec<Gap>,
        scratch: Arc<Scratch>,
        wanted: impl Fn(u64) -> bool,
    ) -> Result<Fill> {
        // A donor is always earlier, so its own gap is already traced to the end.
        for gap in &gaps {
            if let Ok(inherited) = gaps.binary_search_by_key(&gap.source(), |gap| (gap.row, gap.column)) {
                gap.follows(gaps[inherited].source().0);
            }
        }
        gaps.retain(|gap| gap.source().0 != NONE && wanted(gap.row));
        gaps.shrink_to_fit();
        let mut sources: Vec<_> = gaps.iter().map(Gap::source).collect();
        sources.sort_unstable();
        sources.dedup();
        let shares = share_out(&pieces.all, pieces.threads, |share| {
            let mut values = Vec::new();
            for piece in share {
                let from = |row: u64| sources.partition_point(|(donor, _)| *donor < row);
                values.extend(fetch(
                    plan,
                    pieces,
                    piece,
                    &sources[from(piece.rows.start)..from(piece.rows.end)],
                    &scratch,
                )?);
            }
            Ok(values)
        })?;
        let mut values = shares.concat();
        values.sort_unstable_by_key(|(source, _)| *source);
        Ok(Fill { columns: plan.columns.clone(), gaps, values, scratch })
    }

    fn gaps_within(&self, first: u64, end: u64) -> &[Gap] {
        let from = |row: u64| self.gaps.partition_point(|gap| gap.row < row);
        &self.gaps[from(first)..from(end)]
    }

    fn value_of(&self, gap: &Gap) -> Option<Extent> {
        self.values
            .binary_search_by_key(&gap.source(), |(source, _)| *source)
            .ok()
            .map(|found| self.values[found].1)
    }

    /// Reads the `chosen` rows of a piece with their gaps filled.
    pub fn read<'a>(
        fill: impl std::borrow::Borrow<Fill> + 'a,
        parquet: &super::ParquetFile,
        first_row: u64,
        chosen: BooleanBuffer,
        mut wanted: Wanted,
    ) -> Result<Batches<'a>> {
        let gaps = fill.borrow().gaps_within(first_row, first_row + chosen.len() as u64);
        let lengths = || gaps.iter().filter_map(|gap| fill.borrow().value_of(gap)).map(Extent::length);
        // The large values may all be neighbours, so the mean alone would not bound a batch.
        let mean = lengths().sum::<usize>() / chosen.count_set_bits().max(1);
        wanted.growth_per_row = mean.max(lengths().max().unwrap_or(0) / 32) as u64;
        wanted.rows = Some(chosen.clone());
        wanted.fields.push(fields::RAW);
        let mut next = 0;
        Ok(Box::new(parquet.batches(wanted)?.map(move |batch| {
            let (batch, rest) = (batch?, chosen.slice(next, chosen.len() - next));
            let rows: Vec<_> = rest
                .set_indices()
                .take(batch.num_rows())
                .map(|index| first_row + (next + index) as u64)
                .collect();
            next = rows.last().map_or(next, |last| (last + 1 - first_row) as usize);
            Ok((fill.borrow().apply(batch, &rows)?, rows))
        })))
    }

    fn apply(&self, batch: RecordBatch, rows: &[u64]) -> Result<RecordBatch> {
        let gaps =
            rows.first().zip(rows.last()).map_or(&[][..], |(first, last)| self.gaps_within(*first, last + 1));
        let mut patches: Vec<_> = (gaps.iter())
            .filter_map(|gap| Some((gap.column, rows.binary_search(&gap.row).ok()?, self.value_of(gap)?)))
            .collect();
        if patches.is_empty() {
            return Ok(batch);
        }
        patches.sort_by_key(|(column, index, _)| (*column, *index));
        let (schema, mut arrays, mut text) = (batch.schema(), batch.columns().to_vec(), Vec::new());
        let mut new_raw = Vec::new();
        for patches in patches.chunk_by(|a, b| a.0 == b.0) {
            let column = &self.columns[patches[0].0];
            let mut values = RowsBuilder::new([column], fields::column);
            let mut picks: Vec<_> = (0..rows.len()).map(|index| (0, index)).collect();
            for (_, index, extent) in patches {
                self.scratch.read(*extent, &mut text)?;
                picks[*index] = (1, values.count());
                values.push_text(0, Some(&text))?;
                values.end_row();
            }
            let (values, array) = (values.finish(), &mut arrays[schema.index_of(&column.field)?]);
            *array = interleave(&[array, &values.arrays[0]], &picks)?;
            new_raw
                .extend(values.raw.into_iter().map(|raw| (patches[raw.row].1, &*column.field, raw.stored)));
        }
        let mut replace =
            |name: &str, array: ArrayRef| schema.index_of(name).map(|index| arrays[index] = array);
        let added = new_raw.iter().map(|(row, field, text)| (*row, *field, &**text));
        let mut raw: Vec<_> = raw_entries(required(&batch, fields::RAW)?)
            .chain(added)
            .map(|(row, key, text)| (row, key.into(), text))
            .collect();
        raw.sort_by_key(|(row, ..)| *row);
        replace(fields::RAW, raw_column(&raw, rows.len()))?;
        if let Some(unchanged) = batch.column_by_name(fields::UNCHANGED) {
            let patched = |(index, field): &(usize, &str)| {
                let column =
                    self.columns.iter().position(|column| column.field == *field).unwrap_or(usize::MAX);
                patches
                    .binary_search_by_key(&(column, *index), |(column, index, _)| (*column, *index))
                    .is_ok()
            };
            let left: Vec<_> = unchanged_entries(unchanged).filter(|entry| !patched(entry)).collect();
            replace(fields::UNCHANGED, unchanged_column(&left, rows.len()))?;
        }
        Ok(RecordBatch::try_new(schema, arrays)?)
    }
}

/// Copies the text of one piece's `sources` to `scratch`.
fn fetch(
    plan: &LeafPlan,
    pieces: &Pieces,
    piece: &Piece,
    sources: &[(u64, usize)],
    scratch: &Scratch,
) -> Result<Vec<((u64, usize), Extent)>> {
    let mut values = Vec::new();
    if sources.is_empty() {
        return Ok(values);
    }
    let mut chosen = BooleanBufferBuilder::new(0);
    chosen.append_n(piece.file.rows as usize, false);
    sources.iter().for_each(|(row, _)| chosen.set_bit((row - piece.rows.start) as usize, true));
    let needed: std::collections::BTreeSet<_> = sources.iter().map(|(_, column)| *column).collect();
    let columns: Vec<_> = needed.iter().map(|column| plan.columns[*column].clone()).collect();
    let fields = columns.iter().map(|column| &*column.field).chain([fields::RAW]).collect();
    let mut by_row = sources.chunk_by(|a, b| a.0 == b.0);
    for batch in
        pieces.open(piece)?.batches(Wanted { fields, rows: Some(chosen.finish()), ..Wanted::default() })?
    {
        let rows = project(&batch?, Side::New, &columns, Some(plan.leaf))?;
        let (cells, mut text, mut spans) = (rows.cells(&columns), Vec::new(), Vec::new());
        for (index, sources) in (0..rows.count).zip(&mut by_row) {
            for source in sources {
                let start = text.len();
                if rows.print(&cells, index, needed.range(..source.1).count(), &mut text) {
                    spans.push((*source, start, text.len() - start));
                }
            }
        }
        let stored = scratch.append(&text)?;
        values.extend(spans.into_iter().map(|(source, start, length)| (source, stored.part(start, length))));
    }
    Ok(values)
}
