//! `winseal show`.

use std::io::{self, BufWriter, ErrorKind, IsTerminal};

use anyhow::Result;
use tracing::warn;

use crate::cli::{progress, reading};
use crate::inspect::decode::{Event, EventStream};
use crate::inspect::print::{self, Printer};
use crate::inspect::{self, Request};

/// What a shell reports for a program that SIGPIPE ended. The rest of the log was not checked.
const CLOSED_PIPE: u8 = 141;

#[derive(clap::Args)]
#[command(after_help = "Records that fail to verify are left out. The exit status is that of `verify --live`.")]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Also print the agent's notes and the contexts that describe processes
    #[arg(long)]
    all: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One line an event, for people
    Text,
    /// One object a line
    Json,
}

pub fn run(args: &Args) -> Result<u8> {
    let format = match args.format {
        Format::Text => print::Format::Text,
        Format::Json => print::Format::Json,
    };
    let mut printer = Printer::new(BufWriter::with_capacity(256 << 10, io::stdout().lock()), format);
    // On a terminal, the events are progress enough.
    let progress = if io::stdout().is_terminal() { None } else { progress::bar() };
    let request = Request { progress, ..args.log.request(true)? };
    let (period, all) = (request.period, args.all);
    let is_wanted = |event: &Event| (all || !event.is_internal) && period.contains(event.time);
    let mut events =
        EventStream::new(|run: &_, event: &Event| if is_wanted(event) { printer.print(run, event) } else { Ok(()) });
    let shown = inspect::verify(&request, Some(&mut events)).and_then(|report| Ok(printer.flush().map(|()| report)?));
    drop(request);
    let report = match shown {
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {
            return Ok(CLOSED_PIPE);
        }
        report => report?,
    };
    report.findings.iter().filter(|finding| finding.acknowledged.is_none()).for_each(|finding| warn!("{finding}"));
    Ok(report.verdict.exit_code())
}
