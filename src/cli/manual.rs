//! `walden completions` and `walden man`

use std::path::PathBuf;

use clap::{Args, CommandFactory};

use super::Cli;
use crate::error::{Error, Result};
use crate::replay::output::write_all;

#[derive(Args)]
pub(super) struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn execute(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "walden", &mut script);
        write_all(&mut std::io::stdout(), &script)
    }
}

#[derive(Args)]
pub(super) struct Man {
    /// The folder that gets a page for walden, and one for each command
    folder: PathBuf,
}

impl Man {
    pub fn execute(self) -> Result<()> {
        let written = std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.folder));
        written.map_err(|error| {
            Error::from(error).during(format_args!("cannot write into {}", self.folder.display()))
        })
    }
}
