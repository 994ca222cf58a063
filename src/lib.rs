//! walden archives a PostgreSQL database's committed changes as Parquet, and replays them.
//!
//! The modules are layers, listed here from the top; each imports only from those below it.

#![forbid(unsafe_code)]

pub mod cli;

pub mod capture;
pub mod health;
pub mod lake;
pub mod load;
pub mod maintain;

pub mod replay;
pub mod snapshot;

pub mod encode;

pub mod postgres;

pub mod archive;

pub mod manifest;

pub mod columns;
pub mod pgoutput;

pub mod model;

pub mod error;
pub mod runtime;
pub mod scratch;
