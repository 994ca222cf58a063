//! The DDL that walden runs on the source. Each statement touches one table, and gives up rather
//! than wait for its lock.

use super::Sql;
use super::catalog::Relation;
use crate::error::Result;
use crate::model::{TableName, quote_identifier, quote_literal};

/// The comment that marks a publication as one archive's own.
pub fn mark(archive: &str) -> String {
    format!("{MARK_PREFIX}{archive}")
}

pub const MARK_PREFIX: &str = "Kept by walden for archive ";

pub fn create(sql: &Sql, name: &str, archive: &str) -> Result<()> {
    let name = quote_identifier(name);
    let options = if sql.major_version() >= 18 { "with (publish_generated_columns = stored)" } else { "" };
    sql.execute(&format!(
        "create publication {name} {options}; comment on publication {name} is {}",
        quote_literal(&mark(archive))
    ))
}

pub fn drop(sql: &Sql, name: &str) -> Result<()> {
    sql.execute(&format!("drop publication if exists {}", quote_identifier(name)))
}

/// False if the table is locked. `ONLY`, because inheritance children may have no key.
pub fn add_table(sql: &Sql, name: &str, table: &TableName, set_full_identity: bool) -> Result<bool> {
    let table = table.sql();
    let identity = if set_full_identity {
        format!("alter table only {table} replica identity full;")
    } else {
        String::new()
    };
    sql.execute_unless_locked(&format!(
        "{identity} alter publication {} add table only {table}",
        quote_identifier(name)
    ))
}

pub fn remove_table(sql: &Sql, name: &str, table: &TableName) -> Result<bool> {
    sql.execute_unless_locked(&format!(
        "alter publication {} drop table only {}",
        quote_identifier(name),
        table.sql()
    ))
}

/// Takes back a FULL identity that [`add_table`] set on a table as `before` describes it.
pub fn restore_identity(sql: &Sql, before: &Relation) -> Result<bool> {
    let identity = if before.identity == b'n' { "nothing" } else { "default" };
    sql.execute_unless_locked(&format!("alter table only {} replica identity {identity}", before.name.sql()))
}

pub fn may_create(sql: &Sql) -> Result<bool> {
    Ok(sql.row("select has_database_privilege(current_database(), 'create')", &[])?.try_get(0)?)
}

pub fn names(sql: &Sql) -> Result<Vec<String>> {
    sql.rows("select pubname::text from pg_publication", &[])?.iter().map(|row| Ok(row.try_get(0)?)).collect()
}
