//! `winseal verify`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use tracing::warn;
use winseal_format::checkpoint::Checkpoint;
use winseal_format::text::printable;
use winseal_verify::finding::{Kind, Verdict};
use winseal_verify::period::Period;
use winseal_verify::report::Report;

use crate::cli::output::{print, print_json};
use crate::cli::places::Folders;
use crate::cli::{progress, reading, repeat, units};
use crate::events::read::Inquiry;
use crate::files::{replace_file, text_file};
use crate::monitor::Round;

#[derive(clap::Args)]
#[group(id = "verify")]
#[command(after_help = "Exit status: 0 intact, 1 tampered, 2 nothing could be checked, 3 incomplete, 4 lossy.")]
pub struct Args {
    #[command(flatten)]
    check: CheckArgs,
    /// Write where the server's manifests end, to keep elsewhere and give to --checkpoint next time
    #[arg(long, value_name = "FILE", requires = "server_key")]
    save_checkpoint: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub repeat: repeat::Args,
}

/// The options that decide what the findings are.
#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    pub log: reading::Args,
    /// Let a recent heartbeat stand for the close of each host's newest run
    #[arg(long)]
    live: bool,
    /// Report a longer time between two runs, or with --live or --until after the last one
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    max_gap: Option<Duration>,
    /// Report any of these hosts that has no records: names with commas, or a file of them
    #[arg(long, value_name = "NAMES|FILE")]
    expect_hosts: Vec<String>,
}

impl CheckArgs {
    pub fn inquiry(&self) -> Result<Inquiry> {
        let lists = self.expect_hosts.iter().map(|hosts| reading::read_hosts(hosts)).collect::<Result<Vec<_>>>()?;
        let (mut inquiry, _) = self.log.open(self.live, Folders::AsTheyChange)?;
        let request = &mut inquiry.request;
        (request.max_gap, request.progress) = (self.max_gap, progress::bar());
        request.expected_hosts = lists.into_iter().flatten().collect();
        Ok(inquiry)
    }
}

pub fn run(args: &Args) -> Result<u8> {
    // A mistake in the options ends it at once. After that, each round reads their files anew.
    let mut first = Some(args.check.inquiry()?);
    args.repeat.run("verify", || round(args, first.take().map_or_else(|| args.check.inquiry(), Ok)?))
}

fn round(args: &Args, inquiry: Inquiry) -> Result<Round> {
    if let Some(path) = args.save_checkpoint.as_ref().filter(|path| path.metadata().is_ok_and(|file| file.len() > 0)) {
        let is_checkpoint = Checkpoint::parse(text_file::entries(&text_file::read(path)?)).is_ok();
        ensure!(is_checkpoint, "{} is not a checkpoint, and would be overwritten; choose another path", path.display());
    }
    let (report, request) = (inquiry.verify(None)?, &inquiry.request);
    let is_everything = request.hosts.is_empty() && request.period == Period::default();
    let is_stale = |id: &&String| is_everything && report.findings.iter().all(|finding| finding.id != **id);
    let stale: Vec<String> = request.acknowledgements.iter().map(|known| &known.id).filter(is_stale).cloned().collect();
    drop(inquiry);
    if !stale.is_empty() {
        let ids = printable(&stale.join(", "));
        warn!(
            "no finding has the acknowledged id {ids} any more; remove its line, or a log that is cut back to that state will pass"
        );
    }
    if args.json { print_json(&report) } else { print(&report.to_string()) }?;
    args.save_checkpoint.iter().try_for_each(|path| save_checkpoint(path, &report))?;
    let mut hosts = BTreeMap::<&String, Verdict>::new();
    for host in &report.hosts {
        hosts.entry(&host.host).and_modify(|worst| *worst = host.verdict.max(*worst)).or_insert(host.verdict);
    }
    let hosts = hosts.into_iter().map(|(host, verdict)| (host.clone(), verdict.exit_code())).collect();
    let findings = Some(report.findings.iter().filter(|finding| finding.acknowledged.is_none()).count());
    Ok(Round { findings, hosts, ..report.verdict.exit_code().into() })
}

/// A checkpoint of a store that was interfered with would make the interference the new truth.
fn save_checkpoint(path: &Path, report: &Report) -> Result<()> {
    let is_about_a_manifest = |kind| matches!(kind, Kind::BadManifest | Kind::RolledBack);
    let has_doubts = report.findings.iter().any(|finding| is_about_a_manifest(finding.kind));
    if report.verdict == Verdict::Tampered || has_doubts || report.checkpoint.0.is_empty() {
        warn!("no checkpoint was saved, since the store is not as the server signed it");
        return Ok(());
    }
    Ok(replace_file(path, report.checkpoint.to_string().as_bytes())?)
}
