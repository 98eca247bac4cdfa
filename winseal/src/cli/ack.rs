//! `winseal ack`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use winseal_format::acknowledgement::Acknowledgement;
use winseal_format::text::{printable, short_time, to_safe_json};
use winseal_verify::finding::Verdict;
use winseal_verify::report::FindingReport;

use crate::cli::output::print;
use crate::cli::verify::CheckArgs;
use crate::files::{Doing, now, replace_file, text_file};

#[derive(clap::Args)]
#[group(id = "ack")]
#[command(
    after_help = "It verifies the log first, so give it the options of `verify`. `verify --acks FILE` then lists the \
    finding without counting it. Keep the file where no recorded host can write."
)]
pub struct Args {
    #[command(flatten)]
    check: CheckArgs,
    /// A finding's id, as `verify` prints it. Repeat for several
    #[arg(long, value_name = "ID", required_unless_present = "all", value_delimiter = ',')]
    id: Vec<String>,
    /// Every finding there is, as of one --host
    #[arg(long, conflicts_with = "id")]
    all: bool,
    /// What you found out
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// Who looked into it
    #[arg(long, value_name = "NAME", env = "USER", hide_env_values = true, default_value = "unknown")]
    by: String,
}

pub fn run(args: &Args) -> Result<u8> {
    let path = args.check.log.acks.as_ref().context("give --acks FILE, the file to record it in")?;
    ensure!(!args.reason.trim().is_empty(), "--reason is empty; say what you found out");
    let lock = File::options().create(true).append(true).open(path).doing("open", path)?;
    lock.lock().doing("lock", path)?;
    let report = args.check.inquiry()?.verify(None)?;

    if let Some(id) = args.id.iter().find(|id| report.findings.iter().all(|finding| finding.id != id.trim())) {
        bail!("no finding has the id {}; give the folders and options with which `verify` reported it", printable(id));
    }
    let chosen = report.findings.iter().filter(|finding| args.all || args.id.iter().any(|id| id.trim() == finding.id));
    let new: Vec<&FindingReport> = chosen.filter(|finding| finding.acknowledged.is_none()).collect();
    if let Some(tampering) = new.iter().find(|finding| finding.verdict == Verdict::Tampered) {
        bail!("tampering cannot be acknowledged, so nothing was: {tampering}");
    }
    let lines = new.iter().map(|finding| {
        let (id, reason, by) = (finding.id.clone(), args.reason.trim().to_owned(), args.by.clone());
        let time = short_time(now());
        to_safe_json(&Acknowledgement {
            id,
            last_seq: finding.last_seq,
            reason,
            by,
            time,
            finding: finding.to_string(),
        }) + "\n"
    });
    append(path, &lock, &lines.collect::<String>())?;
    let said: String = new.iter().map(|finding| format!("acknowledged {finding}\n")).collect();
    print(if new.is_empty() { "there was nothing left to acknowledge\n" } else { &said }).map(|()| 0)
}

/// An editor may have left the last line open, or saved the file in another encoding.
fn append(path: &Path, mut file: &File, lines: &str) -> Result<()> {
    let (text, bytes) = (text_file::read(path)?, std::fs::read(path).doing("read", path)?);
    let lines = format!("{}{lines}", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" });
    if bytes.contains(&0) {
        return Ok(replace_file(path, (text.to_string() + &lines).as_bytes())?);
    }
    Ok(file.write_all(lines.as_bytes()).and_then(|()| file.sync_all()).doing("write", path)?)
}
