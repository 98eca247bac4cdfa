//! `winseal trace`.

use anyhow::{Result, ensure};
use tracing::warn;
use winseal_verify::finding::Verdict;

use crate::cli::events::{EXIT_HELP, ViewArgs, conclude, print_and_conclude};
use crate::cli::{progress, reading};
use crate::events::EventStream;
use crate::events::filter::PathPattern;
use crate::investigate::trace::{self, Direction, Flows, Limits, Target};

const NOT_FOUND: &str =
    "that is in no event of this log and period; look for it with `winseal show` and --path, --pid or --remote";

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
    #[command(flatten)]
    view: ViewArgs,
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
    let inquiry = args.log.inquiry(progress::bar())?;
    let limits = Limits { depth: args.depth, stops: args.stop_at.clone(), with_background: args.all };
    let (view, period) = (args.view.view()?, inquiry.request.period);
    let ((trace, is_coarse), report) = match args.view.open_index(inquiry, true)? {
        Ok(mut index) => (trace::with_index(&mut index, &view, (target, direction, period), &limits)?, index.finish()),
        Err(inquiry) => {
            let mut flows = Flows::new(target.clone(), direction, period);
            let report = inquiry.verify(Some(&mut EventStream::new(&mut flows, &view)))?;
            let is_coarse = flows.is_coarse;
            ((flows.trace(&limits), is_coarse), report)
        }
    };
    if is_coarse {
        warn!("the preset recorded no reads and writes, so opening stands for them and pipes are missing");
    }
    let Some(trace) = trace else {
        let status = conclude(&report);
        // It may be in what was tampered with.
        ensure!(report.verdict == Verdict::Tampered, NOT_FOUND);
        warn!("{NOT_FOUND}");
        return Ok(status);
    };
    print_and_conclude(&report, |output| match args.format {
        Format::Text => trace::text(&trace, output),
        Format::Json => trace::json(&trace, &report, output),
        Format::Dot => trace::dot(&trace, output),
    })
}
