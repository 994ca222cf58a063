//! The archive for query engines: views over its files, and Iceberg tables.

pub mod iceberg;
pub mod views;
