//! `winseal trace`.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result};
use tracing::warn;

use crate::cli::events::{EXIT_HELP, conclude, read};
use crate::cli::{progress, reading};
use crate::inspect::Request;
use crate::inspect::filter::PathPattern;
use crate::inspect::trace::{self, Direction, Flows, Limits, Target};

#[derive(clap::Args)]
#[command(after_help = EXIT_HELP)]
pub struct Args {
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    log: reading::Args,
    /// How to print the graph
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Go no more than this many steps from the start
    #[arg(long, value_name = "STEPS", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Show these files and programs, but do not go on through them. Repeat for several
    #[arg(long, value_name = "GLOB")]
    stop_at: Vec<PathPattern>,
    /// Also show libraries, system files and devices that nothing in the log changed
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Start {
    /// What led to this file or process, or to what was sent to this address
    #[arg(long, value_name = "PATH|PID|ADDRESS")]
    back: Option<Target>,
    /// What came of this file or process, or of what came from this address
    #[arg(long, value_name = "PATH|PID|ADDRESS")]
    forward: Option<Target>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// As a tree, for people
    Text,
    /// One object, with nodes and edges
    Json,
    /// For Graphviz
    Dot,
}

pub fn run(args: &Args) -> Result<u8> {
    let (target, direction) = match (&args.start.back, &args.start.forward) {
        (Some(target), _) => (target, Direction::Back),
        (_, target) => (target.as_ref().expect("clap requires one"), Direction::Forward),
    };
    let request = Request { progress: progress::bar(), ..args.log.request(true)? };
    let mut flows = Flows::new(target.clone(), direction, request.period);
    let report = read(request, &mut flows)?;
    if flows.is_coarse {
        warn!("the `security` preset recorded no reads and writes, so opening stands for them and pipes are missing");
    }
    let limits = Limits { depth: args.depth, stops: args.stop_at.clone(), with_background: args.all };
    let trace = flows.trace(&limits).with_context(|| {
        conclude(&report);
        "that is in no event of this log and period; look for it with `winseal show` and --path, --pid or --remote"
    })?;
    let mut output = BufWriter::new(std::io::stdout().lock());
    match args.format {
        Format::Text => trace::text(&trace, &mut output),
        Format::Json => trace::json(&trace, report.verdict, &mut output),
        Format::Dot => trace::dot(&trace, &mut output),
    }?;
    output.flush()?;
    Ok(conclude(&report))
}
