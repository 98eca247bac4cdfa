//! `winseal report`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tracing::info;

use crate::cli::events::{EXIT_HELP, ViewArgs, conclude};
use crate::cli::{detect, filters, progress, reading};
use crate::events::Secrets;
use crate::events::index::Query;
use crate::files::{self, read_start};
use crate::investigate::report::Page;

#[derive(clap::Args)]
#[command(after_help = format!("Filters narrow only the process tree. {EXIT_HELP}"))]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// The page to write. It holds commands and their arguments
    #[arg(long, short, value_name = "FILE.html")]
    out: PathBuf,
    #[command(flatten)]
    view: ViewArgs,
    /// Show command lines as they were recorded. Without it, --mask is the default
    #[arg(long, conflicts_with = "mask")]
    no_mask: bool,
    /// Sigma rules to match, as for `detect`. Without it, the built-in ones
    #[arg(long, value_name = "FILE|DIR")]
    rules: Vec<PathBuf>,
    #[command(flatten)]
    filters: filters::Args,
}

pub fn run(args: &Args) -> Result<u8> {
    let shown = args.out.display();
    let start = read_start(&args.out, 15).unwrap_or_default();
    let is_replaceable = start.is_empty() || start.eq_ignore_ascii_case(b"<!doctype html>");
    ensure!(
        is_replaceable && !args.out.is_dir(),
        "{shown} is not an HTML page, and would be overwritten; choose another path"
    );
    ensure!(std::path::absolute(&args.out)?.with_file_name("").is_dir(), "the folder of {shown} does not exist");

    let inquiry = args.log.inquiry(progress::bar())?;
    let mut page = Page::new(args.filters.filter(inquiry.request.period), detect::detector(&args.rules)?);
    let secrets = if args.no_mask { Secrets::Shown } else { Secrets::Masked };
    let mut view = args.view.clone();
    view.mask = !args.no_mask;
    let report = view.read(inquiry, &Query::default(), &mut page)?;
    files::write_private(&args.out, page.render(&report, secrets, files::now()).as_bytes())?;
    info!("wrote {shown}; the verdict is {}", report.verdict.name());
    Ok(conclude(&report))
}
