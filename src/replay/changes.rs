//! The changes between two points, across tables and in order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::BooleanBuffer;

use super::fill::Fill;
use super::fold::{Fold, Purpose};
use super::parquet_file::{Wanted, integers};
use super::pieces::Pieces;
use super::plan::{LeafPlan, columns_by_id};
use super::{Chosen, Moment, ParquetFile, Selection};
use crate::archive::Archive;
use crate::columns::fields;
use crate::error::{Error, Result};
use crate::manifest::{DataFile, HoleKind, Leaf, Table};
use crate::model::{Column, Point, Position, Seq};

pub struct ChangeRequest {
    pub selection: Selection,
    /// None for where each table's capture began.
    pub from: Option<Point>,
    pub to: Point,
    pub allow_holes: bool,
}

/// A request, resolved. It covers the changes with `after < _seq <= through`.
pub struct Changes<'a> {
    archive: &'a Archive,
    pub from: Moment,
    pub to: Moment,
    pub after: Seq,
    pub through: Seq,
    pub tables: Vec<Chosen<'a>>,
    /// In order of their first change.
    pub files: Vec<DataFile>,
}

/// Some changes of one file, with all its columns.
pub struct ChangeBatch<'a> {
    pub chosen: Chosen<'a>,
    pub file: &'a DataFile,
    pub batch: RecordBatch,
}

impl<'a> Changes<'a> {
    pub fn plan(archive: &'a Archive, request: &ChangeRequest) -> Result<Self> {
        let end = archive.extent()?.1;
        let verified = request.selection.latest(archive)?;
        let latest = if request.allow_holes { end.position } else { verified };
        let to = Moment::resolve(archive, request.to, latest)?;
        let from = Moment::resolve_start(
            archive,
            request.from.unwrap_or(Point::Seq(Seq(0))),
            to,
            request.allow_holes,
        )?;
        let (after, through) = (from.seq(archive)?, to.seq(archive)?);
        let tables = request.selection.changes_through(archive, to.latest_possible)?;
        if !request.allow_holes {
            require_no_holes(&tables, request.from.map(|_| from.position), to.position, verified)?;
        }
        let ids: Vec<_> = tables.iter().map(|chosen| chosen.table.id).collect();
        let mut files = archive.files(&ids, from.position..=to.position)?;
        files.retain(|file| {
            file.changes.as_ref().is_some_and(|range| after < range.last_seq && range.first_seq <= through)
        });
        files.sort_by_key(first_seq);
        Ok(Changes { archive, from, to, after, through, tables, files })
    }

    /// The same range, of one of the tables.
    pub fn of_table(&self, chosen: Chosen<'a>) -> Changes<'a> {
        let files = self.files.iter().filter(|file| file.table == chosen.table.id).cloned().collect();
        Changes { tables: vec![chosen], files, ..*self }
    }

    /// Calls `prepare` once for each batch, and then `emit` with runs of its rows, in order of `_seq`.
    /// Files are opened as their turn comes, so only those that overlap are in memory together.
    pub fn merge<T>(
        &self,
        memory: usize,
        prepare: impl Fn(ChangeBatch) -> Result<T>,
        mut emit: impl FnMut(&T, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut fills = Fills { changes: self, memory, known: Vec::new() };
        let mut cursors: Vec<Option<Cursor<T>>> = self.files.iter().map(|_| None).collect();
        let mut queue: BinaryHeap<_> =
            self.files.iter().enumerate().map(|(index, file)| Reverse((first_seq(file).0, index))).collect();
        while let Some(Reverse((_, index))) = queue.pop() {
            let file = &self.files[index];
            let mut cursor = match cursors[index].take() {
                Some(cursor) => cursor,
                None => Cursor { batches: self.open(file, &mut fills)?, current: None },
            };
            let next_other = queue.peek().map_or(i64::MAX, |Reverse((seq, _))| *seq);
            if let Some((prepared, seqs, done)) = &mut cursor.current {
                let end = *done + seqs[*done..].iter().take_while(|seq| **seq < next_other).count();
                emit(prepared, std::mem::replace(done, end)..end)?;
            }
            if cursor.current.as_ref().is_none_or(|(_, seqs, done)| *done == seqs.len()) {
                let Some((batch, _)) = cursor.batches.next().transpose()? else { continue };
                let (seqs, chosen) = (integers(&batch, fields::SEQ)?.to_vec(), self.chosen(file));
                cursor.current = Some((prepare(ChangeBatch { chosen, file, batch })?, seqs, 0));
            }
            queue.extend(cursor.current.as_ref().map(|(_, seqs, done)| Reverse((seqs[*done], index))));
            cursors[index] = Some(cursor);
        }
        Ok(())
    }

    /// The table that one of the files belongs to.
    pub fn chosen(&self, file: &DataFile) -> Chosen<'a> {
        *self
            .tables
            .iter()
            .find(|chosen| chosen.table.id == file.table)
            .expect("only chosen tables' files are listed")
    }

    fn open(&self, file: &DataFile, fills: &mut Fills) -> Result<Batches> {
        let parquet = ParquetFile::new(file, self.archive.fetch(file)?)?;
        let stamps = parquet.stamps()?;
        let mut batches: Batches = Box::new(std::iter::empty());
        for (span, fill, first_row) in fills.for_file(file)? {
            let in_range = |(seq, at, _): &(Seq, Position, _)| {
                self.after < *seq && *seq <= self.through && span.0 < *at && *at <= span.1
            };
            let chosen = BooleanBuffer::from_iter(stamps.iter().map(in_range));
            batches = Box::new(batches.chain(Fill::read(
                fill,
                &parquet,
                first_row,
                chosen,
                Wanted { all: true, ..Wanted::default() },
            )?));
        }
        Ok(batches)
    }
}

type Batches = Box<dyn Iterator<Item = Result<(RecordBatch, Vec<u64>)>>>;

struct Cursor<T> {
    batches: Batches,
    /// The batch at hand, its `_seq`s, and how many of them have been emitted.
    current: Option<(T, Vec<i64>, usize)>,
}

fn first_seq(file: &DataFile) -> Seq {
    file.changes.as_ref().map_or(Seq(0), |range| range.first_seq)
}

fn require_no_holes(
    tables: &[Chosen],
    from: Option<Position>,
    to: Position,
    verified: Position,
) -> Result<()> {
    const WAY_ON: &str = "or pass --allow-holes to get what there is";
    if to > verified {
        return Err(Error::needs_person(format_args!(
            "changes after {verified} are not verified to be complete until the next `walden run`; end there, {WAY_ON}"
        )));
    }
    for chosen in tables {
        let crossed = chosen.table.holes.iter().find(|hole| {
            // Unless asked for more, a table's range is that of its capture.
            let before_capture = hole.from == Position::ORIGIN && from.is_none();
            let after_capture = hole.to.is_none() && hole.awaits_xid.is_none() && !chosen.named;
            hole.kind == HoleKind::Changes
                && !before_capture
                && !after_capture
                && hole.overlaps(from.unwrap_or(Position::ORIGIN), to)
        });
        if let Some(hole) = crossed {
            let name = &chosen.schema.name;
            return Err(Error::needs_person(format_args!(
                "changes of {name} are missing: {}; narrow the range, {WAY_ON}",
                hole.describe()
            )));
        }
    }
    Ok(())
}

/// After the first position, up to the second.
type Span = (Position, Position);

/// Values for `_unchanged`, worked out for one unbroken span of one leaf at a time.
struct Fills<'a> {
    changes: &'a Changes<'a>,
    memory: usize,
    known: Vec<Filled>,
}

struct Filled {
    files: Vec<(String, u64)>,
    span: Span,
    fill: Arc<Fill>,
}

impl Fills<'_> {
    /// The spans that cover a file, each with its values and the number that it gives the file's first row.
    fn for_file(&mut self, file: &DataFile) -> Result<Vec<(Span, Arc<Fill>, u64)>> {
        if !file.changes.as_ref().is_some_and(|range| range.unchanged) {
            return Ok(vec![((Position::ORIGIN, Position::END), Arc::default(), 0)]);
        }
        let table = self.changes.chosen(file).table;
        let leaf = table.leaf(file.leaf);
        // No value is carried across a hole, and past a snapshot none needs to be.
        let holes = table.holes.iter().filter(|hole| hole.kind == HoleKind::State && hole.concerns(leaf.id));
        let mut edges: Vec<_> = holes.flat_map(|hole| [Some(hole.from), hole.to]).flatten().collect();
        edges.extend(
            table
                .snapshots_of(leaf.id)
                .map(|snapshot| snapshot.position)
                .chain([Position::ORIGIN, Position::END]),
        );
        edges.sort_unstable();
        edges.dedup();
        self.known.retain(|filled| filled.span.1 >= file.first);
        let mut covering = Vec::new();
        for span in edges
            .windows(2)
            .map(|ends| (ends[0], ends[1]))
            .filter(|span| span.0 < file.last && file.first <= span.1)
        {
            let find = |known: &[Filled]| {
                let first_row = |filled: &Filled| {
                    filled.files.iter().find(|(path, _)| *path == file.path).map(|(_, row)| *row)
                };
                known
                    .iter()
                    .filter(|it| it.span == span)
                    .find_map(|it| Some((span, it.fill.clone(), first_row(it)?)))
            };
            if find(&self.known).is_none() && span.0 < self.changes.to.position {
                self.known.extend(self.work_out(table, leaf, span)?);
            }
            covering.push(find(&self.known).unwrap_or((span, Arc::default(), 0)));
        }
        Ok(covering)
    }

    fn work_out(&self, table: &Table, leaf: &Leaf, span: Span) -> Result<Option<Filled>> {
        let (archive, to) = (self.changes.archive, span.1.min(self.changes.to.position));
        if table.break_between(leaf.id, span.0, span.1).is_some() {
            return Ok(None);
        }
        // The newest snapshot that no hole parts from the span; failing that, the changes alone.
        let snapshot = table.snapshots_of(leaf.id).rfind(|snapshot| snapshot.position <= span.0);
        let snapshot =
            snapshot.filter(|snapshot| table.break_between(leaf.id, snapshot.position, to).is_none());
        let from = snapshot.map_or(span.0, |snapshot| snapshot.position);
        let mut plan =
            LeafPlan::new(table, leaf, snapshot, (from, to), &archive.files(&[table.id], from..=to)?);
        plan.columns = columns_of(table, &plan.files);
        if let (None, Some(last)) = (snapshot, plan.files.last()) {
            plan.key = columns_by_id(table, &table.schema(last.schema).key);
        }
        if plan.key.is_empty() {
            return Ok(None);
        }
        let pieces = Pieces::new(archive, &plan, self.memory)?;
        let first_wanted = pieces
            .all
            .iter()
            .find(|piece| piece.file.last >= self.changes.from.position)
            .map_or(0, |piece| piece.rows.start);
        let gaps = Fold::new(&plan, &pieces, Purpose::Fill, self.memory)?.gaps;
        let fill = Arc::new(Fill::new(&plan, &pieces, gaps, |row| row >= first_wanted)?);
        Ok(Some(Filled {
            files: pieces.all.into_iter().map(|piece| (piece.file.path, piece.rows.start)).collect(),
            span,
            fill,
        }))
    }
}

/// Every column that any of `files` has, in the order in which they came to be.
pub(super) fn columns_of(table: &Table, files: &[DataFile]) -> Vec<Column> {
    let versions: std::collections::BTreeSet<_> = files.iter().map(|file| file.schema).collect();
    let mut columns: Vec<_> =
        versions.into_iter().flat_map(|version| table.schema(version).columns.clone()).collect();
    columns.sort_by_key(|column| column.id);
    columns.dedup_by_key(|column| column.id);
    columns
}
