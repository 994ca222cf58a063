//! Looking after an archive: proving that it is whole, and that it agrees with the source.

mod against_source;
mod integrity;

pub use against_source::{Difference, SourceReport, TableVerdict, compare_with_source};
pub use integrity::{Integrity, check_integrity};
