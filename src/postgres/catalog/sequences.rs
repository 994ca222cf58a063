//! Sequence values, which the stream leaves out.

use tokio_postgres::types::Type;

use crate::error::Result;
use crate::manifest::Sequence;
use crate::model::TableName;
use crate::postgres::Sql;

/// The used, readable sequences that belong to one of `tables` or to no table. Reading one takes
/// a weak lock, so those that DDL holds or waits for are passed over.
pub fn sequences(sql: &Sql, tables: &[u32]) -> Result<Vec<Sequence>> {
    let query = "
        with chosen as materialized (
            select c.oid, n.nspname::text, c.relname::text, d.refobjid, d.refobjsubid::int2
            from pg_sequence s
            join pg_class c on c.oid = s.seqrelid
            join pg_namespace n on n.oid = c.relnamespace
            left join pg_depend d on d.classid = 'pg_class'::regclass and d.objid = c.oid
                 and d.refclassid = 'pg_class'::regclass and d.deptype in ('a', 'i')
            where c.relpersistence = 'p' and (d.refobjid is null or d.refobjid = any($1))
              and c.oid not in (select relation from pg_locks where locktype = 'relation'
                                and mode in ('ShareRowExclusiveLock', 'AccessExclusiveLock')))
        select *, case when has_sequence_privilege(oid, 'select, usage') then pg_sequence_last_value(oid) end from chosen";
    let mut sequences = Vec::new();
    for row in sql.rows_unless_locked(query, &[(&tables, Type::OID_ARRAY)])?.unwrap_or_default() {
        let Some(last_value) = row.try_get(5)? else { continue };
        let name = TableName::new(row.try_get::<_, &str>(1)?, row.try_get::<_, &str>(2)?);
        let owner = row.try_get::<_, Option<u32>>(3)?.zip(row.try_get(4)?);
        sequences.push(Sequence { oid: row.try_get(0)?, name, owner, last_value });
    }
    Ok(sequences)
}
