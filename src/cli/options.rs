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
use crate::manifest::Keyless;
use crate::model::{ColumnPattern, ColumnType, Point, TablePattern};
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
    /// The form of the log on stderr
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: terminal::LogFormat,
    /// The settings file [default: walden.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Common {
    /// Also starts the log.
    pub fn store(&self) -> Result<Store> {
        terminal::start_logging(self.verbose, self.log_format);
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

#[derive(Args)]
pub(super) struct SourceUrl {
    /// The database: postgres://user@host/database or a keyword string [default: the PG* variables]
    #[arg(long, value_name = "URL", display_order = 0)]
    source: Option<String>,
}

impl SourceUrl {
    pub fn parse(&self) -> Result<Source> {
        Source::new(self.source.as_deref())
    }
}

/// What to capture.
#[derive(Args)]
pub(super) struct Capturing {
    /// The replication slot, and the name of walden's own publication [default: walden]
    #[arg(long, value_name = "NAME")]
    slot: Option<String>,
    /// Use this publication, and never alter it
    #[arg(long, value_name = "NAME")]
    publication: Option<String>,
    #[command(flatten)]
    tables: Tables,
    /// Keep these columns out of the archive: schema.table.column; repeats
    #[arg(long, value_name = "COLUMN")]
    exclude_column: Vec<List<ColumnPattern>>,
    /// Store columns as text, double or decimal(P,S): schema.table.column=TYPE; repeats
    #[arg(long, value_name = "COLUMN=TYPE")]
    column_type: Vec<List<ColumnType>>,
    /// What to do with a table that has no key
    #[arg(long, ignore_case = true)]
    keyless: Option<Keyless>,
    /// Archive changes only, and take no snapshot unless asked
    #[arg(long)]
    no_snapshot: bool,
}

impl Capturing {
    pub fn choices(&self) -> Choices {
        let selection = self.tables.selection();
        Choices {
            slot: self.slot.clone(),
            publication: self.publication.clone(),
            tables: selection.tables,
            exclude: selection.exclude,
            exclude_columns: List::flatten(&self.exclude_column),
            column_types: List::flatten(&self.column_type),
            keyless: self.keyless,
            snapshots: self.no_snapshot.then_some(false),
        }
    }
}

/// The source, and how it is read.
#[derive(Args)]
pub(super) struct Reading {
    #[command(flatten)]
    source: SourceUrl,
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
            source: self.source.parse()?,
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

/// A bare number could be seconds or days, and the wrong guess would delete history.
pub(super) fn period(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.trim_start_matches(|c: char| !c.is_alphabetic()) == "M" {
        return Err("M could be minutes or months; write min or mo".into());
    }
    let span =
        if text == "0" { Some(jiff::Span::new()) } else { text.to_lowercase().parse::<jiff::Span>().ok() };
    let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let length = span
        .and_then(|span| now.checked_sub(span).ok())
        .and_then(|then| now.timestamp().duration_since(then.timestamp()).try_into().ok());
    length.ok_or_else(|| "expected a time with its unit, such as 90s, 12h, 30d or 1y".into())
}
