//! The archive for query engines: views over its files, and Iceberg tables.

pub mod iceberg;
pub mod views;

/// Follows a table's name in that of its changes.
const CHANGES_SUFFIX: &str = "__changes";
