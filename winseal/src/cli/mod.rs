//! The command line. Results go to stdout, diagnostics to stderr.

mod ack;
#[cfg(feature = "s3")]
mod archive;
mod bucket;
mod completions;
mod config;
mod detect;
mod diagnostics;
mod doctor;
mod events;
mod export;
mod filters;
mod hold;
mod keygen;
mod log;
mod ls;
mod manual;
mod names;
mod output;
mod places;
mod progress;
mod prune;
mod reading;
mod receive;
mod recording_filter;
mod repeat;
mod report;
mod route;
mod rules;
mod run;
mod selection;
mod send;
mod serve;
mod sessions;
mod show;
mod stats;
mod status;
mod store;
mod trace;
mod tree;
mod units;
mod unpin;
mod verify;
mod witness;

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
    /// Say what `run --audit-rules` would make of each of auditd's rules
    Rules(rules::Args),
    /// Close what an agent with --pin left in the kernel, and remove it. It takes the options of `run`
    Unpin(Box<run::Args>),
    /// Say how the agent or the server of a folder is doing
    Status(status::Args),
    /// Have an agent seal the JSON lines of standard input as application records
    Log(log::Args),
    /// Take agents' logs over SSH and store them, append-only
    Serve(serve::Args),
    /// Do the same for one agent on stdin and stdout, as a forced command of OpenSSH
    Receive(receive::Args),
    /// Let one reader read a store on stdin and stdout, as a forced command of OpenSSH
    Send(send::Args),
    /// List hosts, time spans and sizes, with no key
    Ls(ls::Args),
    /// Remove a server's oldest segments, by age or size
    Prune(prune::Args),
    /// Place, release or list legal holds, which keep `prune` away
    Hold(hold::Args),
    /// Copy a server's closed segments and manifests to S3-compatible storage, or back
    #[cfg(feature = "s3")]
    Archive(archive::Args),
    /// Say whether a log is whole, and where it is not
    Verify(verify::Args),
    /// Check with no secret that a store only grows, and have that timestamped
    Witness(Box<witness::Args>),
    /// Write a period of some hosts into one file that an outsider can read and check
    Export(Box<export::Args>),
    /// Record that an incomplete or lossy finding was looked into
    Ack(ack::Args),
    /// Search, export or follow the verified events of a log
    Show(Box<show::Args>),
    /// Match Sigma rules against the verified events of a log
    Detect(Box<detect::Args>),
    /// Count events by any of their fields
    Stats(Box<stats::Args>),
    /// List who logged in, from where, and whether they became root
    Sessions(Box<sessions::Args>),
    /// Print who ran what
    Tree(Box<tree::Args>),
    /// Follow what led to a file, process or connection, or what came of it
    Trace(trace::Args),
    /// Write one HTML page with the verdict, a timeline, the processes and the connections
    Report(Box<report::Args>),
    /// Print a script that completes winseal's commands in a shell
    Completions(completions::Args),
    /// Write the man pages
    Manual(manual::Args),
}

pub fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        diagnostics::report_failure(&error);
        FAILURE
    }))
}

fn dispatch() -> Result<u8> {
    crate::kernel::use_built_in_name_services();
    let command = Command::from_arg_matches(&program()?.get_matches())?;
    diagnostics::start(match &command {
        Command::Run(args) => args.is_service(),
        Command::Verify(args) => args.repeat.every.is_some(),
        Command::Witness(args) => args.repeat.every.is_some(),
        Command::Prune(args) => args.repeat.every.is_some(),
        #[cfg(feature = "s3")]
        Command::Archive(args) => args.repeat.every.is_some(),
        other => matches!(other, Command::Serve(_)),
    });
    match command {
        Command::Keygen(args) => keygen::run(&args),
        Command::Run(args) => run::run(*args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Rules(args) => rules::run(&args),
        Command::Unpin(args) => unpin::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Log(args) => log::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Receive(args) => receive::run(&args),
        Command::Ls(args) => ls::run(&args),
        Command::Prune(args) => prune::run(&args),
        Command::Hold(args) => hold::run(&args),
        #[cfg(feature = "s3")]
        Command::Archive(args) => archive::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Witness(args) => witness::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Send(args) => send::run(&args),
        Command::Ack(args) => ack::run(&args),
        Command::Show(args) => events::quiet_on_closed_pipe(show::run(&args)),
        Command::Detect(args) => events::quiet_on_closed_pipe(detect::run(&args)),
        Command::Stats(args) => events::quiet_on_closed_pipe(stats::run(&args)),
        Command::Sessions(args) => events::quiet_on_closed_pipe(sessions::run(&args)),
        Command::Tree(args) => events::quiet_on_closed_pipe(tree::run(&args)),
        Command::Trace(args) => events::quiet_on_closed_pipe(trace::run(&args)),
        Command::Report(args) => report::run(&args),
        Command::Completions(args) => completions::run(&args, program()?),
        Command::Manual(args) => manual::run(&args, program()?),
    }
}

fn program() -> Result<clap::Command> {
    let in_any_case = |option: clap::Arg| {
        let takes_values = option.get_action().takes_values();
        option.ignore_case(takes_values)
    };
    let program = Command::command().mut_subcommands(|command| command.mut_args(in_any_case));
    config::with_defaults(program, &["run", "doctor", "unpin", "serve", "receive"])
}

/// Runs a future on this thread. A name look-up that hangs does not keep the process from exiting.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// A choice as it is written on the command line.
fn name_of(choice: &impl clap::ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_may_be_written_in_any_case() {
        for line in ["winseal show log --key k --format JSON --class Network", "winseal run --preset Security"] {
            let matches = program().unwrap().try_get_matches_from(line.split(' ')).unwrap();
            assert!(Command::from_arg_matches(&matches).is_ok(), "{line}");
        }
    }
}
