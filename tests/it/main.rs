//! walden against real PostgreSQL, MinIO and DuckDB. Run these with `scripts/test`, which puts
//! those on PATH.

mod harness;

mod catch_up;
mod crashes;
mod exclusions;
mod format;
mod model;
mod points;
mod readers;
mod refusals;
mod replay;
mod schema_changes;
mod settings;
mod snapshots;
mod stream;
mod structure;
mod values;
mod verify;
