//! `winseal tree`.

use std::io::{BufWriter, Write};

use anyhow::Result;
use tracing::warn;

use crate::cli::events::{EXIT_HELP, conclude, read};
use crate::cli::{filters, progress, reading};
use crate::inspect::Request;
use crate::inspect::family::{self, Family, MAX_PROCESSES};
use crate::inspect::print::to_safe_json;

#[derive(clap::Args)]
#[command(after_help = format!("With filters, it lists the processes that have such an event, and their ancestors. {EXIT_HELP}"))]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// How to print the processes
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    filters: filters::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// As a tree, for people
    Text,
    /// One object a line, parents first
    Json,
}

pub fn run(args: &Args) -> Result<u8> {
    let request = Request { progress: progress::bar(), ..args.log.request(true)? };
    let mut family = Family::new(args.filters.filter(request.period));
    let report = read(request, &mut family)?;
    let (branches, mut output) = (family.branches(), BufWriter::new(std::io::stdout().lock()));
    match args.format {
        Format::Text => family::write_text(&branches, &mut output)?,
        Format::Json => branches.iter().try_for_each(|branch| writeln!(output, "{}", to_safe_json(branch)))?,
    }
    output.flush()?;
    if family.is_cut {
        warn!(
            "only the first {MAX_PROCESSES} processes were looked at; read a part of the log, with --host or --since"
        );
    }
    Ok(conclude(&report))
}
