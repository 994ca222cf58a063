//! The flags that several commands share, and how their values are read.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;

use super::terminal;
use crate::archive::{Archive, Store};
use crate::capture::{Choices, Settings, WindowLimits};
use crate::error::{Error, Result};
use crate::model::{Point, TablePattern};
use crate::postgres::Source;
use crate::replay::{ChangeRequest, Changes, Selection};

#[derive(Args)]
pub(super) struct Common {
    /// The archive: s3://bucket/prefix, gs://bucket/prefix or a folder
    #[arg(long, value_name = "URL")]
    archive: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// Log more
    #[arg(long, short)]
    verbose: bool,
    /// The settings file [default: walden.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Common {
    /// Also starts the log.
    pub fn store(&self) -> Result<Store> {
        terminal::start_logging(self.verbose);
        let missing = || {
            Error::settings(
                "no archive is set; pass --archive with s3://bucket/prefix, gs://bucket/prefix or a folder",
            )
        };
        Store::open(
            self.archive.as_deref().filter(|location| !location.trim().is_empty()).ok_or_else(missing)?,
        )
    }

    pub fn open(&self) -> Result<Archive> {
        Archive::open(self.store()?)
    }

    /// Prints `json` if that was asked for, and else `text`.
    pub fn report(&self, json: &impl serde::Serialize, text: impl FnOnce() -> String) -> Result<()> {
        terminal::print(&if self.json {
            serde_json::to_string(json).map_err(Error::transient)?
        } else {
            text()
        })
    }
}

#[derive(Args)]
pub(super) struct Tables {
    /// Only these tables: schema.table or a glob; repeats
    #[arg(long, value_name = "TABLE")]
    table: Vec<List<TablePattern>>,
    /// Not these tables; repeats
    #[arg(long, value_name = "TABLE")]
    exclude: Vec<List<TablePattern>>,
}

impl Tables {
    pub fn selection(&self) -> Selection {
        Selection { tables: List::flatten(&self.table), exclude: List::flatten(&self.exclude) }
    }
}

#[derive(Args)]
pub(super) struct Range {
    /// Start after this point [default: where capture began]
    #[arg(long, value_name = "POINT")]
    pub from: Option<Point>,
    /// End at this point: latest, a position, an LSN, seq:N or a time
    #[arg(long, value_name = "POINT", default_value = "latest")]
    pub to: Point,
    /// Give what there is of a range that crosses a hole
    #[arg(long)]
    pub allow_holes: bool,
}

impl Range {
    /// Says what the points resolved to.
    pub fn changes<'a>(&self, archive: &'a Archive, tables: &Tables) -> Result<Changes<'a>> {
        let request = ChangeRequest {
            selection: tables.selection(),
            from: self.from,
            to: self.to,
            allow_holes: self.allow_holes,
        };
        let changes = Changes::plan(archive, &request)?;
        terminal::say(format_args!(
            "after {} (seq:{}) up to {} (seq:{})",
            changes.from, changes.after, changes.to, changes.through
        ));
        changes
            .cut_short()
            .for_each(|hole| terminal::say(format_args!("changes are missing {}", hole.describe())));
        Ok(changes)
    }
}

#[derive(Args)]
pub(super) struct Memory {
    /// How much memory rows may take
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size_at_least::<{ 16 << 20 }>)]
    pub memory: usize,
}

/// The source, and how it is read.
#[derive(Args)]
pub(super) struct Reading {
    /// The database: postgres://user@host/database or a keyword string [default: the PG* variables]
    #[arg(long, value_name = "URL", display_order = 0)]
    source: Option<String>,
    #[command(flatten)]
    pub memory: Memory,
    /// Connections that decode a backlog at once; 0 for the stream alone
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(..=16))]
    catch_up_workers: u8,
    /// The most WAL that one of them decodes at a time
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size_at_least::<{ 64 << 10 }>)]
    catch_up_window: usize,
    /// Connections that copy tables at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=64))]
    snapshot_workers: u8,
}

impl Reading {
    pub fn settings(&self, store: Store) -> Result<Settings> {
        Ok(Settings {
            source: Source::new(self.source.as_deref())?,
            store,
            choices: Choices::default(),
            once: true,
            flush_interval: Duration::from_secs(60),
            memory: self.memory.memory,
            catch_up_workers: self.catch_up_workers.into(),
            windows: WindowLimits::new(self.catch_up_window as u64),
            snapshot_workers: self.snapshot_workers.into(),
            trial: false,
        })
    }
}

/// Values with commas between them, as a variable has to give them. Commas within quotes or
/// parentheses are part of a value.
#[derive(Clone)]
pub(super) struct List<T>(Vec<T>);

impl<T: Clone> List<T> {
    pub fn flatten(lists: &[List<T>]) -> Vec<T> {
        lists.iter().flat_map(|list| list.0.clone()).collect()
    }
}

impl<T: FromStr<Err = String>> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut quoted, mut enclosed) = (false, false);
        let separates = |character| {
            quoted ^= character == '"';
            enclosed = !quoted && (character == '(' || (enclosed && character != ')'));
            character == ',' && !quoted && !enclosed
        };
        text.trim().trim_end_matches(',').split(separates).map(str::parse).collect::<Result<_, _>>().map(List)
    }
}

fn size_at_least<const LEAST: u64>(text: &str) -> Result<usize, String> {
    const MOST: ByteSize = ByteSize::tib(1);
    match text.trim().parse::<ByteSize>() {
        Ok(size) if size.0 >= LEAST && size <= MOST => Ok(size.0 as usize),
        _ => {
            Err(format!("expected a size with its unit, such as 256MiB, from {} to {MOST}", ByteSize(LEAST)))
        }
    }
}

pub(super) fn interval(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let friendly = || text.trim().to_lowercase().parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    let allowed = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    seconds
        .or_else(friendly)
        .filter(|it| allowed.contains(it))
        .ok_or_else(|| "expected a time such as 500ms, 60s or 5m, from 10ms to 24h".into())
}
