//! `cargo xtask bench`: what recording adds to a call.
//!
//! Timings drift within minutes, so each round measures every recorder in turn.

mod cgroup;
pub mod fleet;
#[expect(unsafe_code, reason = "loads a two-instruction BPF program with raw syscalls")]
mod floor;
pub mod resources;
mod usage;
pub mod window;
mod workload;

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;
pub use workload::workload;

use crate::bench::cgroup::Cgroup;
use crate::rig::{Rig, build_release};
use crate::shell::require_root;

const ROUNDS: usize = 9;
const CALLS: u64 = 2_000_000;

pub fn run() -> Result<()> {
    require_root("the benchmark")?;
    build_release()?;
    let cgroup = Cgroup::create()?;
    println!("median (lowest to highest) of {ROUNDS} rounds of {CALLS} one-byte reads and writes a process");
    for processes in [1, 2] {
        let rounds = (0..ROUNDS).map(|_| round(&cgroup, processes)).collect::<Result<Vec<_>>>()?;
        let row = |name: &str, value: fn(&Round) -> f64| {
            println!("  {name:<44}{}", spread(rounds.iter().map(value).collect()))
        };
        println!("{processes} process(es), {} events lost", rounds.iter().map(|round| round.lost).sum::<u64>());
        row("unrecorded, ns a call", |round| round.bare);
        row("added by an empty sys_exit program, ns", |round| round.floor - round.bare);
        row("added by winseal, sealing and shipping, ns", |round| round.sealed - round.bare);
        row("ratio of the two", |round| (round.sealed - round.bare) / (round.floor - round.bare));
        row("stored bytes a record", |round| round.bytes_per_record);
        row("verify, ns a record", |round| round.verify_ns);
    }
    Ok(())
}

struct Round {
    bare: f64,
    floor: f64,
    sealed: f64,
    lost: u64,
    bytes_per_record: f64,
    verify_ns: f64,
}

fn round(cgroup: &Cgroup, processes: usize) -> Result<Round> {
    let bare = cgroup.time_loop(processes, CALLS)?;
    let floor = floor::attach().and_then(|_attached| cgroup.time_loop(processes, CALLS))?;
    let rig = Rig::start()?;
    let agent = cgroup.record(&rig, &[])?;
    let sealed = cgroup.time_loop(processes, CALLS)?;
    agent.stop()?;

    let began = Instant::now();
    let (records, lost) = account_for(&rig, processes as u64 * CALLS)?;
    let elapsed = began.elapsed().as_nanos() as f64;
    Ok(Round {
        bare,
        floor,
        sealed,
        lost,
        bytes_per_record: rig.stored_bytes()? as f64 / records as f64,
        verify_ns: elapsed / records as f64,
    })
}

/// Verifies the server's log, which must account for all the calls. Returns how many are recorded, and how many lost.
fn account_for(rig: &Rig, calls: u64) -> Result<(u64, u64)> {
    let report: Value =
        serde_json::from_slice(&rig.winseal("verify server --key auditor.key --json").output()?.stdout)?;
    let (records, lost) = (report["records"].as_u64().unwrap_or(0), report["lost"].as_u64().unwrap_or(0));
    ensure!(
        records + lost >= calls && (report["verdict"] == "intact" || report["verdict"] == "lossy"),
        "the server's log is wrong: {report}"
    );
    Ok((records, lost))
}

fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [0, values.len() / 2, values.len() - 1].map(|position| values[position]);
    let digits = if median < 20.0 { 2 } else { 0 };
    format!("{median:>6.digits$}  ({low:.digits$} to {high:.digits$})")
}
