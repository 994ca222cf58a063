//! Finds the tables that patterns mean. Names resolve as of the point that is read.

use super::Moment;
use crate::archive::Archive;
use crate::error::{Error, Result};
use crate::manifest::{HoleKind, Table, TableId};
use crate::model::{Point, Position, Schema, TablePattern, nearest};

#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Empty for all.
    pub tables: Vec<TablePattern>,
    pub exclude: Vec<TablePattern>,
}

#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    pub table: &'a Table,
    /// As of the point; for a table that was dropped before it, its last.
    pub schema: &'a Schema,
    /// Whether a pattern without wildcards asked for it.
    pub named: bool,
}

impl Selection {
    /// The point, and the tables that exist there.
    pub fn state_at<'a>(&self, archive: &'a Archive, point: Point) -> Result<(Moment, Vec<Chosen<'a>>)> {
        let moment = Moment::resolve(archive, point, self.latest(archive)?)?;
        let exists = |chosen: &Chosen| {
            let mut leaves = chosen.table.leaves.iter();
            (chosen.named || chosen.table.id != TableId::MESSAGES)
                && leaves.any(|leaf| leaf.exists_within(moment.position, moment.latest_possible))
        };
        Ok((moment, self.choose(archive, moment.latest_possible, exists)?))
    }

    /// The tables that may have changes up to `position`, dropped ones too.
    pub fn changes_through<'a>(&self, archive: &'a Archive, position: Position) -> Result<Vec<Chosen<'a>>> {
        self.choose(archive, position, |_| true)
    }

    /// The newest position to which the chosen tables are verified.
    pub fn latest(&self, archive: &Archive) -> Result<Position> {
        let end = archive.extent()?.1;
        let leaves = self.matching(archive, end.position).flat_map(|chosen| chosen.table.live_leaves());
        Ok(leaves.filter_map(|leaf| leaf.verified).fold(end.verified, Ord::min))
    }

    fn matching<'a>(&self, archive: &'a Archive, at: Position) -> impl Iterator<Item = Chosen<'a>> {
        archive.state().tables.values().filter_map(move |table| {
            // A table is there from the check before it was first seen, and has its first name until told otherwise.
            let first =
                table.schemas.first().filter(|_| table.leaves.first().is_some_and(|leaf| leaf.since < at));
            let schema = table.schema_at(at).or(first)?;
            let mut patterns = self.tables.iter().filter(|pattern| pattern.matches(&schema.name)).peekable();
            let wanted = (self.tables.is_empty() || patterns.peek().is_some())
                && !self.exclude.iter().any(|it| it.matches(&schema.name));
            wanted.then(|| Chosen { table, schema, named: patterns.any(|pattern| !pattern.is_glob()) })
        })
    }

    fn choose<'a>(
        &self,
        archive: &'a Archive,
        at: Position,
        keep: impl Fn(&Chosen) -> bool,
    ) -> Result<Vec<Chosen<'a>>> {
        let mut chosen: Vec<_> = self.matching(archive, at).filter(keep).collect();
        chosen.sort_by_key(|chosen| &chosen.schema.name);
        let unmatched = |pattern: &&TablePattern| !chosen.iter().any(|it| pattern.matches(&it.schema.name));
        let excluded = |pattern: &&TablePattern| {
            self.exclude.contains(pattern) || (pattern.is_glob() && !self.exclude.is_empty())
        };
        match self.tables.iter().filter(unmatched).find(|pattern| !excluded(pattern)) {
            Some(pattern) => Err(no_such_table(archive, pattern, at)),
            None => Ok(chosen),
        }
    }
}

fn no_such_table(archive: &Archive, pattern: &TablePattern, at: Position) -> Error {
    let tables = || archive.state().tables.values();
    let ever_named =
        tables().filter(|table| table.schemas.iter().any(|schema| pattern.matches(&schema.name)));
    let mut holes = ever_named.flat_map(|table| &table.holes);
    if let Some(hole) = holes.find(|hole| hole.kind == HoleKind::Interval && hole.overlaps(at, at)) {
        return Error::needs_person(format_args!(
            "which table was {pattern} at {at} is unknown: {}",
            hole.describe()
        ));
    }
    let once_named = tables().find_map(|table| {
        let version = table.schemas.iter().rposition(|schema| pattern.matches(&schema.name))?;
        let renamed = table.schemas.get(version + 1).map(|next| next.since);
        let dropped = table
            .leaves
            .iter()
            .map(|leaf| leaf.until)
            .collect::<Option<Vec<_>>>()
            .and_then(|ends| ends.into_iter().max());
        let since = table.schemas.iter().find(|schema| pattern.matches(&schema.name))?.since;
        Some(match (renamed, dropped) {
            (Some(end), _) => {
                format!("a table had that name from {since} until {end}, and is now {}", table.name())
            }
            (_, Some(end)) => format!("it was captured from {since} until {end}"),
            _ => format!("it is captured from {since} on"),
        })
    });
    let partition_of = tables()
        .find(|table| table.partitioned && table.leaves.iter().any(|leaf| pattern.matches(&leaf.name)));
    let hint = once_named
        .or(partition_of
            .map(|table| format!("it is a partition of {}, which is read as a whole", table.name())))
        .or(nearest(&pattern.to_string(), tables().map(Table::name))
            .map(|name| format!("did you mean {name}?")));
    Error::settings(format_args!("the archive has no table {pattern} at {at}; {}", hint.unwrap_or_default()))
}
