//! SQL that finds the TOASTed values that updates did not resend.

use super::sources::{Identity, Reading, Sources, names, same};
use super::{list, union};
use crate::error::Result;
use crate::model::{Column, Kind};
use crate::replay::plan::LeafPlan;

/// The columns whose values can be large.
pub(super) fn toastable(columns: &[Column]) -> Vec<usize> {
    let varies =
        |kind| matches!(kind, Kind::Text | Kind::Binary | Kind::Decimal { .. } | Kind::NumericAsFloat64);
    (0..columns.len())
        .filter(|at| columns[*at].storage.array_delimiter.is_some() || varies(columns[*at].storage.kind))
        .collect()
}

/// A query with a row for each change that lacks a value which one of `plans` has: the change's
/// `_seq` as `origin`, the Parquet names of those values as `filled`, and the values.
pub(super) fn query(sources: &Sources, plans: &[&LeafPlan], columns: &[Column]) -> Result<String> {
    let engine = sources.engine;
    let found =
        plans.iter().map(|plan| Ok(format!("SELECT * FROM ({})", donations(sources, plan, columns)?)));
    let value = |at: usize| {
        let field = engine.string(&columns[at].field);
        names(columns, [at], "c")
            .into_iter()
            .map(move |name| format!(", max(CASE WHEN field = {field} THEN {name} END) AS {name}"))
    };
    let values: String = toastable(columns).into_iter().flat_map(value).collect();
    let found = union(found.collect::<Result<Vec<_>>>()?);
    Ok(format!("SELECT origin, {}(field) AS filled{values} FROM ({found}) GROUP BY origin", engine.collect()))
}

/// For each change `origin` and `field` that it lacks, the row that last had that value.
///
/// Going back along its key, a change comes to a *stop*: a row that has the value, or one that got
/// the key from another, which lacks it too and so has a stop of its own. No stop means the snapshot.
fn donations(sources: &Sources, plan: &LeafPlan, columns: &[Column]) -> Result<String> {
    let (engine, identity) = (sources.engine, Identity::of(sources.engine, plan, columns));
    let reading = Reading { table: plan.table, columns, old: &identity.columns, leaf: Some(plan.leaf) };
    let ([snapshot, changes], keys) = (sources.of_plan(plan, &reading, None)?, list(identity.keys("")));
    let key_changes =
        plan.files.iter().flat_map(|file| &file.changes).any(|range| range.key_changes && range.unchanged);
    let moved = format!("has_old AND NOT ({})", same(identity.on("o"), identity.on("c")));
    let hops = format!(
        "gaps AS (SELECT _seq, {explode}(_unchanged) AS field, {before} FROM c),
marks AS (SELECT field, {keys}, 2 * _seq AS turn, _seq AS asker, CAST(NULL AS BIGINT) AS stop FROM gaps
  UNION ALL SELECT field, {after}, 2 * _seq + 1, NULL, _seq FROM c CROSS JOIN (SELECT DISTINCT field FROM gaps) fields
  WHERE _op <> 'delete' AND (NOT array_contains(_unchanged, field) OR {moved})),
hops AS (SELECT * FROM (SELECT asker, field, {keys}, max(stop) OVER (PARTITION BY field, {keys} ORDER BY turn) AS stop FROM marks)
  WHERE asker IS NOT NULL)",
        explode = engine.explode(),
        before = identity.named(identity.before()),
        after = list(identity.on("c")),
    );
    let donors = match key_changes {
        false => "donors AS (SELECT asker AS origin, * FROM hops)".into(),
        true => format!(
            "chain (origin, field, asker, stop) {} (
  SELECT a.asker, a.field, h.asker, h.stop FROM hops a JOIN hops h ON h.asker = a.stop AND h.field = a.field
  UNION ALL SELECT a.origin, a.field, h.asker, h.stop FROM chain a JOIN hops h ON h.asker = a.stop AND h.field = a.field),
donors AS (SELECT e.origin, h.* FROM (
  SELECT origin, field, min(asker) AS asker FROM (SELECT origin, field, asker FROM chain UNION ALL SELECT asker, field, asker FROM hops)
  GROUP BY origin, field) e JOIN hops h ON h.asker = e.asker AND h.field = e.field)",
            engine.unlimited()
        ),
    };
    let values: String =
        names(columns, toastable(columns), "c").iter().map(|name| format!(", {name}")).collect();
    Ok(format!(
        "WITH {}s AS {snapshot},\nc AS {changes},\n{hops},\n{donors}
SELECT origin, field{values} FROM donors JOIN c ON c._seq = stop
UNION ALL SELECT origin, field{values} FROM donors JOIN s ON {} WHERE stop IS NULL",
        if key_changes { "RECURSIVE " } else { "" },
        same(identity.keys(""), identity.on("c")),
    ))
}

/// The expression for the column `name` of the changes `c`, beside their fills `f` if `has_fills`.
pub(super) fn filled(columns: &[Column], has_fills: bool) -> impl Fn(&str) -> String {
    let fillable = if has_fills { names(columns, toastable(columns), "c") } else { Vec::new() };
    move |name| {
        if fillable.iter().any(|it| it == name) {
            format!("coalesce(c.{name}, f.{name})")
        } else {
            format!("c.{name}")
        }
    }
}
