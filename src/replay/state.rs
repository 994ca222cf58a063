//! Gives the rows that a leaf had at a point, from several threads and in no order.

use arrow_buffer::BooleanBuffer;

use super::fill::Fill;
use super::fold::{Fold, Purpose};
use super::parquet_file::{Side, Wanted, project};
use super::pieces::{Piece, Pieces};
use super::plan::LeafPlan;
use crate::archive::Archive;
use crate::columns::Rows;
use crate::error::Result;
use crate::runtime::share_out;

/// Takes one thread's share of rows, in the plan's columns.
pub trait RowSink<Batch = Rows> {
    type Output: Send;
    fn write(&mut self, batch: Batch) -> Result<()>;
    fn finish(self) -> Result<Self::Output>;
}

pub fn read_state<S: RowSink>(
    archive: &Archive,
    plan: &LeafPlan,
    memory: usize,
    new_sink: impl Fn() -> S + Sync,
) -> Result<Vec<S::Output>> {
    let pieces = Pieces::new(archive, plan, memory)?;
    let mut fold = Fold::new(plan, &pieces, Purpose::State, memory)?;
    let fill = Fill::new(plan, &pieces, std::mem::take(&mut fold.gaps), Default::default(), |row| {
        fold.survives(row)
    })?;
    share_out(&pieces.all, pieces.threads, |share| {
        let mut sink = new_sink();
        for piece in share {
            read_rows(plan, &pieces, piece, &fill, |row| fold.survives(row), |rows, _| sink.write(rows))?;
        }
        sink.finish()
    })
}

/// Gives `consume` the chosen rows of a piece, whole and with their numbers. A piece with none is not read.
pub(super) fn read_rows(
    plan: &LeafPlan,
    pieces: &Pieces,
    piece: &Piece,
    fill: &Fill,
    is_chosen: impl Fn(u64) -> bool,
    mut consume: impl FnMut(Rows, &[u64]) -> Result<()>,
) -> Result<()> {
    let chosen = BooleanBuffer::collect_bool(piece.file.rows as usize, |index| {
        is_chosen(piece.rows.start + index as u64)
    });
    if chosen.count_set_bits() == 0 {
        return Ok(());
    }
    let wanted =
        Wanted { fields: plan.columns.iter().map(|column| &*column.field).collect(), ..Wanted::default() };
    for batch in Fill::read(fill, &pieces.open(piece)?, piece.rows.start, chosen, wanted)? {
        let (batch, numbers) = batch?;
        consume(project(&batch, Side::New, &plan.columns, Some(plan.leaf))?, &numbers)?;
    }
    Ok(())
}
