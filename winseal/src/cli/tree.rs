//! `winseal tree`.

use std::io::Write;

use anyhow::Result;
use tracing::warn;
use winseal_format::text::to_safe_json;

use crate::cli::events::{EXIT_HELP, ViewArgs, print_and_conclude};
use crate::cli::{filters, progress, reading};
use crate::events::index::Query;
use crate::investigate::tree::{self, CUT, Family};

#[derive(clap::Args)]
#[command(after_help = format!("With filters, it lists the processes that have such an event, and their ancestors. {EXIT_HELP}"))]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// How to print the processes
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    view: ViewArgs,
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
    let inquiry = args.log.inquiry(progress::bar())?;
    let filter = args.filters.filter(inquiry.request.period);
    let (query, mut family) = (Query::of_sessions(&filter), Family::new(filter));
    let report = args.view.read(inquiry, &query, &mut family)?;
    if family.is_cut {
        warn!("{CUT}");
    }
    let branches = family.branches();
    print_and_conclude(&report, |output| match args.format {
        Format::Text => tree::write_text(&branches, output),
        Format::Json => branches.iter().try_for_each(|branch| writeln!(output, "{}", to_safe_json(branch))),
    })
}
