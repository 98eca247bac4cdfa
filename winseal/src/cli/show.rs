//! `winseal show`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::ColorChoice;

use crate::cli::events::{EXIT_HELP, ViewArgs, conclude};
use crate::cli::output::has_colour;
use crate::cli::{filters, progress, reading};
use crate::events::filter::Filter;
use crate::events::index::Query;
use crate::events::read::Inquiry;
use crate::export::output::{Output, Search};
use crate::export::printer::{self, Printer};

#[derive(clap::Args)]
#[command(after_help = EXIT_HELP)]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// How to print the events
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The folder for --format parquet
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Whether to colour the text format. NO_COLOR turns `auto` off
    #[arg(long, value_name = "WHEN", default_value = "auto", alias = "colour")]
    color: ColorChoice,
    /// Go on printing events, and findings, as they arrive
    #[arg(long, short, conflicts_with_all = ["until", "unverified"])]
    follow: bool,
    /// Keep in this file what --follow has printed, and go on from there
    #[arg(long, value_name = "FILE", requires = "follow")]
    cursor_file: Option<PathBuf>,
    /// Also print the agent's notes and the contexts that describe processes
    #[arg(long)]
    all: bool,
    /// Also print records that fail to verify, marked as such
    #[arg(long)]
    unverified: bool,
    #[command(flatten)]
    view: ViewArgs,
    #[command(flatten)]
    filters: filters::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One line an event, for people
    Text,
    /// One object a line
    Json,
    /// One object a line, in the Elastic Common Schema
    Ecs,
    /// With a header, and safe for a spreadsheet
    Csv,
    /// Files below --out, by host and day
    Parquet,
}

pub fn run(args: &Args) -> Result<u8> {
    let is_terminal = io::stdout().is_terminal();
    // On a terminal, the events are progress enough.
    let inquiry = args.log.inquiry(progress::bar().filter(|_| !args.follow && (!is_terminal || args.out.is_some())))?;
    let filter = Filter { with_internal: args.all, ..args.filters.filter(inquiry.request.period) };
    let format = match (args.format, &args.out) {
        (Format::Parquet, Some(folder)) => return export(args, inquiry, filter, folder),
        (Format::Parquet, None) => bail!("--format parquet writes many files; give their folder with --out"),
        (_, Some(_)) => bail!("--out is for --format parquet; redirect the other formats with > FILE"),
        (Format::Text, _) => printer::Format::Text { has_colour: has_colour(args.color, is_terminal) },
        (Format::Json, _) => printer::Format::Json,
        (Format::Ecs, _) => printer::Format::Ecs,
        (Format::Csv, _) => printer::Format::Csv,
    };
    let mut output = Printer::new(io::stdout(), format);
    output.is_prompt = is_terminal;
    let mut search = Search { filter, with_rejected: args.unverified, output };
    if args.follow {
        return Ok(args.view.follow(inquiry, args.cursor_file.as_deref(), search)?.0.exit_code());
    }
    let report = args.view.read(inquiry, &query_of(&search), &mut search)?;
    search.output.flush()?;
    Ok(conclude(&report))
}

#[cfg(not(feature = "parquet"))]
fn export(_: &Args, _: Inquiry, _: Filter, _: &Path) -> Result<u8> {
    bail!("this winseal was built without Parquet; build it with the `parquet` feature, or use --format csv")
}

#[cfg(feature = "parquet")]
fn export(args: &Args, inquiry: Inquiry, filter: Filter, folder: &Path) -> Result<u8> {
    use anyhow::{Context, ensure};
    use tracing::info;
    use winseal_format::text::counted;

    use crate::export::parquet::Dataset;

    ensure!(!args.follow, "a Parquet file cannot grow; export each finished day with --since and --until");
    let output = Dataset::create(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut search = Search { filter, with_rejected: args.unverified, output };
    let report = args.view.read(inquiry, &query_of(&search), &mut search)?;
    search.output.flush().with_context(|| format!("cannot write to {}", folder.display()))?;
    info!(
        "wrote {} in {} below {}",
        counted(search.output.rows, "event"),
        counted(search.output.files, "file"),
        folder.display()
    );
    Ok(conclude(&report))
}

/// The index has nothing of the records that fail to verify.
fn query_of<O>(search: &Search<O>) -> Query {
    if search.with_rejected { Query::default() } else { Query::of(&search.filter) }
}
