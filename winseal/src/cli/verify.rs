//! `winseal verify`.

use std::io::{ErrorKind, Write};

use anyhow::Result;

use crate::cli::reading;
use crate::inspect;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 intact, 1 tampered, 2 nothing could be checked, 3 incomplete, 4 lossy.")]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// Let a recent heartbeat stand for the close of each host's newest run
    #[arg(long)]
    live: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let report = inspect::verify(&args.log.request(args.live)?, None)?;
    let text = if args.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(report.verdict.exit_code()),
    }
}
