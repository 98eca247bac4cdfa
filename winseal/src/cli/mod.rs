//! The command line. Results go to stdout, diagnostics to stderr.

mod config;
mod diagnostics;
mod doctor;
mod keygen;
mod reading;
mod run;
mod selection;
mod serve;
mod show;
mod units;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

/// Nothing could be done or checked. clap uses the same status for bad usage.
const FAILURE: u8 = 2;

/// A tamper-evident audit logger: syscalls sealed in the kernel, streamed over SSH.
#[derive(Parser)]
#[command(name = "winseal", version, max_term_width = 110)]
enum Command {
    /// Make an auditor's or reader's key, or an SSH key
    Keygen(keygen::Args),
    /// Record a command, cgroups or the whole host
    Run(Box<run::Args>),
    /// Check whether `run` would work here with the same options, and say how to mend what would not
    Doctor(Box<run::Args>),
    /// Take agents' logs over SSH and store them, append-only
    Serve(serve::Args),
    /// Say whether a log is whole, and where it is not
    Verify(verify::Args),
    /// Print the verified events of a log
    Show(show::Args),
}

pub fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        diagnostics::report_failure(&error);
        FAILURE
    }))
}

fn dispatch() -> Result<u8> {
    let matches = config::with_defaults(Command::command(), &["run", "doctor", "serve"])?.get_matches();
    let command = Command::from_arg_matches(&matches)?;
    diagnostics::start(match &command {
        Command::Run(args) => args.is_service(),
        other => matches!(other, Command::Serve(_)),
    });
    match command {
        Command::Keygen(args) => keygen::run(&args),
        Command::Run(args) => run::run(*args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Show(args) => show::run(&args),
    }
}

/// A choice as it is written on the command line.
fn name_of(choice: &impl clap::ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
