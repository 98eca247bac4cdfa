//! `cargo xtask bench reading`: how fast a log is searched, exported and traced, and in how much memory.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::bench::jobs::{Job, Workshop};
use crate::bench::usage::mebibytes;
use crate::bench::{Spread, account_for};
use crate::rig::{Rig, Service};

const RECORDS: u64 = 50_000_000;
/// Of all the jobs but the loop, which make about 600,000 records in a turn.
const TURNS: u64 = 8;
const ROUNDS: usize = 3;
const COMMANDS: [&str; 9] = [
    "verify",
    "show --format json",
    "show --path */tree/7/*",
    "show --exe sqlite3 --failed",
    "show --remote 192.0.2.0/24",
    "tree",
    "trace --back TAR",
    "trace --forward /usr/bin/dash",
    "report --out report.html",
];

pub fn run() -> Result<()> {
    let (workshop, rig) = (Workshop::set_up()?, Rig::start()?);
    let agent = workshop.cgroup.record(&rig, &[])?;
    for _ in 0..TURNS {
        Job::ALL[2..].iter().try_for_each(|job| workshop.time(*job, job.usual_count()).map(drop))?;
    }
    agent.stop()?;
    let records = report(
        &workshop,
        &rig,
        "the applications",
        &["show", "show --format ecs", "show --format csv", "show --format parquet --out lake"],
    )?;

    let agent = workshop.cgroup.record(&rig, &[])?;
    workshop.cgroup.time_loop(2, (RECORDS - records) / 2)?;
    agent.stop()?;
    report(&workshop, &rig, "the same, and the loop in two processes", &[]).map(drop)
}

fn report(workshop: &Workshop, rig: &Rig, name: &str, more: &[&str]) -> Result<u64> {
    let (records, lost) = account_for(rig, 0)?;
    println!("{name}: {records} records, {lost} lost; median (lowest to highest) of {ROUNDS} rounds");
    let lines: Vec<String> = COMMANDS
        .iter()
        .chain(more)
        .map(|line| line.replace("TAR", &workshop.path("tree.tar").to_string_lossy()))
        .collect();
    let round = |_| lines.iter().map(|line| measure(rig, line)).collect::<Result<Vec<_>>>();
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    for (position, line) in COMMANDS.iter().chain(more).enumerate() {
        let seconds = Spread::of(rounds.iter().map(|round| round[position].0));
        let ratio = Spread::of(rounds.iter().map(|round| round[position].0 / round[0].0));
        let peak = Spread::of(rounds.iter().map(|round| round[position].1)).high;
        let rate = records as f64 / seconds.median / 1e6;
        println!(
            "  {line:<34} s {seconds:<22} {rate:>5.2} million a second, times verify {ratio:<20} peak MiB {peak:.0}"
        );
    }
    Ok(records)
}

/// Seconds, and the peak of its memory.
fn measure(rig: &Rig, line: &str) -> Result<(f64, f64)> {
    let (began, mut peak) = (Instant::now(), 0.0);
    let mut reader = rig.winseal(&format!("{line} server --key auditor.key"));
    let mut reader = Service(reader.env("WINSEAL_LOG", "warn").stdout(Stdio::null()).spawn()?);
    while reader.0.try_wait()?.is_none() {
        peak = mebibytes(&reader, "VmHWM:").unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(5));
    }
    ensure!(reader.0.wait()?.success(), "`winseal {line}` failed");
    Ok((began.elapsed().as_secs_f64(), peak))
}
