//! The command line. Each command has a file, which parses, calls and prints.

mod changes;
mod detach;
mod export;
mod files;
mod history;
mod iceberg;
mod load;
mod log;
mod options;
mod recover;
mod run;
pub mod settings;
mod snapshot;
mod sql;
mod terminal;
mod verify;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::error::{Error, Failure, Result};

/// Archives a PostgreSQL database's committed changes as Parquet, and replays them.
#[derive(Parser)]
#[command(name = "walden", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "Every flag is also a WALDEN_* variable and a key in walden.toml, in that precedence.\n\
    Exit codes: 0 done; 1 failed, a retry may help; 2 wrong usage or settings; 3 needs a person.";

#[derive(Subcommand)]
enum Command {
    /// Set up what is missing, take snapshots, and archive the stream
    Run(run::Run),
    /// Take new snapshots from the source, beside a running walden or without one
    Snapshot(snapshot::Snapshot),
    /// Print the changes between two points, in order
    Changes(changes::Changes),
    /// List the files that hold the changes between two points
    Files(files::Files),
    /// Write tables as they were at a point
    Export(export::Export),
    /// Write each version of each row of a table
    History(history::History),
    /// Bring a database, a DuckDB file or a folder of batches up to date, exactly once
    Load(load::Load),
    /// Print SQL that defines each table's state and changes as views
    Sql(sql::Sql),
    /// Bring the Iceberg tables in the archive up to date
    Iceberg(iceberg::Iceberg),
    /// List the manifests
    Log(log::Log),
    /// Check the log and every file, and with --source every row
    Verify(verify::Verify),
    /// Record a hole, such as a lost slot, and go on in the same archive
    Recover(recover::Recover),
    /// Remove from the source what walden made there
    Detach(detach::Detach),
}

pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if error.failure != Failure::OutputClosed {
                terminal::say(format_args!("error: {error}"));
            }
            ExitCode::from(error.exit_code())
        }
    }
}

fn run() -> Result<()> {
    let matches = settings::apply(Cli::command())?.try_get_matches().map_err(usage)?;
    let source_flag = matches.subcommand_matches("verify").and_then(|verify| verify.value_source("source"));
    match Cli::from_arg_matches(&matches).map_err(usage)?.command {
        Command::Run(command) => command.execute(),
        Command::Snapshot(command) => command.execute(),
        Command::Changes(command) => command.execute(),
        Command::Files(command) => command.execute(),
        Command::Export(command) => command.execute(),
        Command::History(command) => command.execute(),
        Command::Load(command) => command.execute(),
        Command::Sql(command) => command.execute(),
        Command::Iceberg(command) => command.execute(),
        Command::Log(command) => command.execute(),
        Command::Recover(command) => command.execute(),
        Command::Detach(command) => command.execute(),
        Command::Verify(command) => command.execute(source_flag == Some(ValueSource::CommandLine)),
    }
}

/// clap repeats an argument that it does not expect, and that may be a URL with its password.
fn usage(error: clap::Error) -> Error {
    if !error.use_stderr() || error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    {
        error.exit();
    }
    let secret = |argument: &String| {
        (argument.contains("://") && argument.contains('@')) || argument.contains("password")
    };
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    // It shows `--flag=value` in two parts.
    let arguments = arguments.map(|argument| {
        argument
            .split_once('=')
            .filter(|_| argument.starts_with('-'))
            .map_or(&*argument, |(_, value)| value)
            .to_string()
    });
    let message =
        arguments.filter(secret).fold(error.to_string(), |message, argument| message.replace(&argument, "…"));
    Error::settings(message.trim_start_matches("error: ").trim_end())
}
