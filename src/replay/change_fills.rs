//! Finds values for `_unchanged` in a range of changes, for one unbroken span of one leaf at a time.

use std::collections::HashMap;
use std::sync::Arc;

use super::Changes;
use super::changes::columns_of;
use super::fill::Fill;
use super::fold::{Fold, Purpose};
use super::pieces::Pieces;
use super::plan::{LeafPlan, columns_by_id};
use crate::error::Result;
use crate::manifest::{DataFile, Leaf, LeafId, Table, TableId};
use crate::model::Position;
use crate::scratch::Scratch;

/// After the first position, up to the second.
type Span = (Position, Position);

pub(super) struct Fills<'a> {
    changes: &'a Changes<'a>,
    memory: usize,
    known: HashMap<(TableId, LeafId), Vec<(Span, Filled)>>,
    /// One for all, since each is an open file.
    scratch: Arc<Scratch>,
}

#[derive(Default)]
struct Filled {
    /// The number that `fill` gives the first row of each file.
    first_rows: HashMap<String, u64>,
    fill: Arc<Fill>,
}

impl<'a> Fills<'a> {
    pub fn new(changes: &'a Changes<'a>, memory: usize) -> Self {
        Fills { changes, memory, known: HashMap::new(), scratch: Arc::default() }
    }

    /// The spans that cover a file, each with its values and the number that it gives the file's first row.
    pub fn for_file(&mut self, file: &DataFile) -> Result<Vec<(Span, Arc<Fill>, u64)>> {
        if !file.changes.as_ref().is_some_and(|range| range.unchanged) {
            return Ok(vec![((Position::ORIGIN, Position::END), Arc::default(), 0)]);
        }
        let table = self.changes.chosen(file).table;
        let leaf = table.leaf(file.leaf);
        // No value is carried across a hole, and past a snapshot none needs to be.
        let mut edges: Vec<_> =
            table.breaks(leaf.id).flat_map(|hole| [Some(hole.from), hole.to]).flatten().collect();
        edges.extend(
            table
                .snapshots_of(leaf.id)
                .map(|snapshot| snapshot.position)
                .chain([Position::ORIGIN, Position::END]),
        );
        edges.sort_unstable();
        edges.dedup();
        let mut earlier = self.known.remove(&(table.id, leaf.id)).unwrap_or_default();
        let (mut known, mut covering) = (Vec::new(), Vec::new());
        for span in edges
            .windows(2)
            .map(|ends| (ends[0], ends[1]))
            .filter(|span| span.0 < file.last && file.first <= span.1)
        {
            let filled = match earlier.pop_if(|(last, _)| *last == span) {
                Some((_, filled)) => filled,
                None => self.work_out(table, leaf, span)?,
            };
            covering.push(
                filled
                    .first_rows
                    .get(&file.path)
                    .map_or((span, Arc::default(), 0), |row| (span, filled.fill.clone(), *row)),
            );
            known.push((span, filled));
        }
        self.known.insert((table.id, leaf.id), known);
        Ok(covering)
    }

    fn work_out(&self, table: &Table, leaf: &Leaf, span: Span) -> Result<Filled> {
        let (archive, to) = (self.changes.archive, span.1.min(self.changes.to.position));
        if to <= span.0 || table.break_between(leaf.id, span.0, span.1).is_some() {
            return Ok(Filled::default());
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
            return Ok(Filled::default());
        }
        let pieces = Pieces::new(archive, &plan, self.memory)?;
        let first_wanted = pieces
            .all
            .iter()
            .find(|piece| piece.file.last >= self.changes.from.position)
            .map_or(0, |piece| piece.rows.start);
        let gaps = Fold::new(&plan, &pieces, Purpose::Fill, self.memory)?.gaps;
        let fill =
            Arc::new(Fill::new(&plan, &pieces, gaps, self.scratch.clone(), |row| row >= first_wanted)?);
        Ok(Filled {
            first_rows: pieces.all.into_iter().map(|piece| (piece.file.path, piece.rows.start)).collect(),
            fill,
        })
    }
}
