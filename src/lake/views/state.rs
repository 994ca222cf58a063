//! The query for a table's state: the cheapest that the manifests show to be exact.

use super::sources::{Identity, Reading, Sources, can_have_raw, names, same};
use super::{fills, list, union};
use crate::error::{Error, Result};
use crate::model::named_as_now;
use crate::replay::Chosen;
use crate::replay::plan::LeafPlan;

pub(super) fn query(sources: &Sources, chosen: &Chosen, plans: &[LeafPlan]) -> Result<String> {
    let columns = &chosen.schema.columns;
    let mut leaves = plans
        .iter()
        .map(|plan| Ok(format!("SELECT * FROM ({})", leaf(sources, plan)?)))
        .collect::<Result<Vec<_>>>()?;
    if leaves.is_empty() {
        leaves.push(sources.select(
            &Reading { table: chosen.table, columns, old: &[], leaf: None },
            &[],
            None,
        )?);
    }
    let shown = named_as_now(columns);
    let values = shown
        .iter()
        .enumerate()
        .map(|(at, column)| format!("c{at} AS {}", sources.engine.identifier(&column.field)));
    let raw = shown
        .iter()
        .enumerate()
        .filter(|(_, column)| can_have_raw(column))
        .map(|(at, column)| (column.field.clone(), format!("cx{at}")));
    Ok(format!("SELECT {} FROM (\n{})", list(values.chain([sources.raw(raw.collect())])), union(leaves)))
}

/// It repeats subqueries, since in a view DuckDB reads every column of a common table expression.
fn leaf(sources: &Sources, plan: &LeafPlan) -> Result<String> {
    let (columns, ranges) = (&plan.columns, || plan.files.iter().flat_map(|file| &file.changes));
    let identity = Identity::of(sources.engine, plan, columns);
    let ends_rows = ranges().any(|range| range.updates + range.deletes > 0);
    let (key_changes, unchanged) =
        (ranges().any(|range| range.key_changes), ranges().any(|range| range.unchanged));
    let old = if key_changes || plan.key.is_empty() { &identity.columns[..] } else { &[] };
    let reading = Reading { table: plan.table, columns, old, leaf: Some(plan.leaf) };
    let [snapshot, changes] =
        sources.of_plan(plan, &reading, plan.last_truncate(sources.archive)?.map(|seq| seq.0))?;
    let names = [names(columns, 0..columns.len(), "c"), vec!["has_old".into()]].concat();
    let all = names.join(", ");
    if !ends_rows {
        return Ok(format!("SELECT {all} FROM {snapshot}\nUNION ALL SELECT {all} FROM {changes}"));
    }
    let (own, keys) = (|| identity.on("c"), list(identity.keys("")));
    if plan.key.is_empty() {
        if unchanged {
            return Err(Error::needs_person(format_args!(
                "{} has no key to find its unchanged values by",
                plan.leaf.name
            )));
        }
        // Only rows with a removed twin are sorted, to leave out as many of them as were removed.
        let (twins, before) = (same(own(), identity.keys("")), identity.named(identity.before()));
        let added = format!(
            "(SELECT {all} FROM {snapshot}\nUNION ALL SELECT {all} FROM {changes} WHERE _op <> 'delete') added"
        );
        let removed = format!(
            "(SELECT {keys}, count(*) AS copies FROM (SELECT {before} FROM {changes} WHERE _op <> 'insert') GROUP BY {keys}) removed"
        );
        return Ok(format!(
            "SELECT {all} FROM {added}\nANTI JOIN {removed} ON {twins}
UNION ALL SELECT {all} FROM (SELECT *, row_number() OVER (PARTITION BY {keys} ORDER BY copies) AS nth FROM {added}\nJOIN {removed} ON {twins})
WHERE nth > copies"
        ));
    }
    // A change takes its old key at an even turn, and puts its new one at the odd turn after.
    let puts = format!(
        "SELECT {}, 2 * _seq + CASE WHEN _op = 'delete' THEN 0 ELSE 1 END AS turn FROM {changes}",
        identity.named(own())
    );
    let takes = key_changes
        .then(|| format!("SELECT {}, 2 * _seq FROM {changes} WHERE has_old", list(identity.on("o"))));
    let turns = union([puts].into_iter().chain(takes));
    let fills = match unchanged {
        true => format!(" LEFT JOIN ({}) f ON f.origin = c._seq", fills::query(sources, &[plan], columns)?),
        false => String::new(),
    };
    let filled = fills::filled(columns, unchanged);
    Ok(format!(
        "SELECT {all} FROM {snapshot} s\nANTI JOIN ({turns}) turns ON {}
UNION ALL SELECT {} FROM {changes} c\nJOIN (SELECT max(turn) AS turn FROM ({turns}) GROUP BY {keys}) last ON last.turn = 2 * c._seq + 1{fills}",
        same(own(), identity.keys("")),
        list(names.iter().map(|name| filled(name))),
    ))
}
