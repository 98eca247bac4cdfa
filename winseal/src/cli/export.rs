//! `winseal export`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use tracing::warn;
use winseal_format::text::{counted, human_size, rfc3339};

use crate::cli::events::conclude;
use crate::cli::output::{print, print_json, table};
use crate::cli::places::Folders;
use crate::cli::{progress, reading};
use crate::export::bundle::{Exported, export};
use crate::files::age_keys::parse_recipient;
use crate::files::now;

/// Within this time, a running agent has sealed a heartbeat and the server has signed for it.
const SIGNING_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(after_help = "Segments go whole, so the bundle can hold more than the period. It prints how much.\n\
    The exit status is that of `verify --live`. A bundle is written unless that is 2.")]
pub struct Args {
    /// The recipient's public key, which `winseal keygen` printed for them
    // It is parsed later, since clap would repeat a private key in an error.
    #[arg(long, value_name = "PUBLIC_KEY")]
    to: String,
    /// The bundle to write
    #[arg(long, short, value_name = "FILE.wsb")]
    out: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    log: reading::Args,
}

pub fn run(args: &Args) -> Result<u8> {
    let recipient = parse_recipient(&args.to).map_err(|_| {
        anyhow!("--to is not an age public key; give the age1... that `winseal keygen` printed for the recipient")
    })?;
    let (mut inquiry, timestamps) = args.log.open(true, Folders::AsListed)?;
    let request = &mut inquiry.request;
    ensure!(request.disclosure.is_none(), "a bundle cannot be exported again; give the server's store");
    // A bundle must reach the end of the period that it states.
    request.period.until.take_if(|until| *until > now());
    if let Some(until) = request.period.until {
        std::thread::sleep(SIGNING_TIME.saturating_sub(Duration::from_nanos(now().saturating_sub(until) as u64)));
        request.max_heartbeat_age = None;
    }
    request.progress = progress::bar();
    let exported = export(&inquiry, &timestamps, &recipient, &args.out)?;
    drop(inquiry);

    let status = conclude(&exported.report);
    if !exported.has_store {
        warn!(
            "the bundle lacks the store's own manifest, so it can never be intact; export from a server's whole folder"
        );
    }
    if let count @ 1.. = exported.hosts.values().filter(|host| host.may_grow).count() {
        warn!(
            "the last segment of {} is unfinished, and its key also opens what is added to it, for whoever gets the \
             store; to rule that out, give --until, and export once the segment is whole, which takes up to an hour",
            counted(count as u64, "host")
        );
    }
    if let Some(first) = exported.unreadable.first() {
        let count = counted(exported.unreadable.len() as u64, "file");
        warn!(
            "the recipient gets no key for {count} of the period, from {first} on, and will not find the bundle intact; \
             if a host had another name or auditor, add that with --host or --key"
        );
    }
    if args.json {
        print_json(&as_json(&exported, args, timestamps.len()))
    } else {
        print(&as_text(&exported, args, timestamps.len()))
    }?;
    Ok(status)
}

fn as_text(exported: &Exported, args: &Args, timestamps: usize) -> String {
    let rows = exported.hosts.iter().map(|(host, disclosed)| {
        let (from, to) = disclosed.span.map(|(from, to)| (rfc3339(from), rfc3339(to))).unwrap_or_default();
        let to = if disclosed.may_grow { to + " and on" } else { to };
        [host.clone(), from, to, disclosed.segments.to_string(), disclosed.records.to_string()]
    });
    format!(
        "wrote {}: {}, {}, for {}\nthe log is {} for that period\n\nit discloses every record of these times:\n{}",
        args.out.display(),
        human_size(exported.bytes),
        counted(timestamps as u64, "timestamp"),
        args.to.trim(),
        exported.report.verdict.name(),
        table(["HOST", "FROM", "TO", "SEGMENTS", "RECORDS"], rows)
    )
}

fn as_json(exported: &Exported, args: &Args, timestamps: usize) -> serde_json::Value {
    let hosts = exported.hosts.iter().map(|(host, disclosed)| {
        let (from, to) = disclosed.span.map(|(from, to)| (rfc3339(from), rfc3339(to))).unzip();
        json!({"host": host, "from": from, "to": to, "segments": disclosed.segments, "records": disclosed.records, "may_grow": disclosed.may_grow})
    });
    json!({
        "verdict": exported.report.verdict,
        "findings": exported.report.findings,
        "recipient": args.to.trim(),
        "bytes": exported.bytes,
        "timestamps": timestamps,
        "hosts": hosts.collect::<Vec<_>>(),
    })
}
