//! `walden iceberg`

use clap::Args;

use super::load::require_none_waiting;
use super::options::{Common, Memory, Tables};
use super::terminal::counted;
use crate::error::Result;
use crate::lake::iceberg::Lake;

#[derive(Args)]
pub(super) struct Iceberg {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    tables: Tables,
    /// Go on as the archive grows
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    memory: Memory,
}

impl Iceberg {
    pub fn execute(self) -> Result<()> {
        let (mut archive, mut lake) =
            (self.common.open()?, Lake::new(self.tables.selection(), self.memory.memory));
        if self.follow {
            return lake.follow(&mut archive);
        }
        let report = lake.update(&mut archive)?;
        self.common.report(&report, || {
            let tables = report
                .tables
                .iter()
                .map(|table| format!("{}: {}", table.location, counted(table.rows, "row")));
            let end = format!(
                "{} up to {}",
                if report.tables.is_empty() { "nothing new" } else { "updated" },
                report.position
            );
            Vec::from_iter(tables.chain([end])).join("\n")
        })?;
        require_none_waiting(&report.waiting)
    }
}
