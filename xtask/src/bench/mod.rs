//! `cargo xtask bench`. Timings drift within seconds, so each round measures its rivals in turn.

mod auditd;
mod bpftrace;
mod cgroup;
mod cost;
mod evidence;
mod feed;
mod fleet;
#[expect(unsafe_code, reason = "loads a two-instruction BPF program with raw syscalls")]
mod floor;
mod jobs;
mod options;
mod plot;
mod reading;
mod recorders;
mod resources;
mod rules;
mod sigma;
mod sizing;
mod usage;
mod volume;
mod window;
mod workload;

use anyhow::{Result, ensure};
use serde_json::Value;
use winseal_common::calls::CALLS;
use winseal_common::plan::traits::{FAILURES_ONLY, IF_EXECUTABLE, ON_REQUEST};

use crate::rig::{Rig, build_release};
use crate::shell::require_root;

pub use workload::workload;

pub fn run(words: &[&str]) -> Result<()> {
    if words.first() != Some(&"fleet") {
        require_root("the benchmark")?;
    }
    build_release()?;
    match words {
        ["evidence", words @ ..] => evidence::run(words),
        ["fleet"] => fleet::run(),
        ["fleet", "quiet"] => fleet::quiet(),
        ["options"] => options::run(),
        ["feed"] => feed::run(),
        ["reading", words @ ..] => reading::run(words),
        ["resources"] => resources::run(),
        ["sizing"] => sizing::run(),
        ["volume"] => volume::run(),
        ["window", policies @ ..] => window::run(policies),
        words => cost::run(words),
    }
}

/// Verifies the server's log, which must account for all the calls. Returns how many are recorded, and how many lost.
fn account_for(rig: &Rig, calls: u64) -> Result<(u64, u64)> {
    read_verdict(&rig.winseal(VERIFY).output()?.stdout, calls)
}

const VERIFY: &str = "verify server --key auditor.key --json";

fn read_verdict(json: &[u8], calls: u64) -> Result<(u64, u64)> {
    let report: Value = serde_json::from_slice(json)?;
    let (records, lost) = (report["records"].as_u64().unwrap_or(0), report["lost"].as_u64().unwrap_or(0));
    ensure!(
        records + lost >= calls && (report["verdict"] == "intact" || report["verdict"] == "lossy"),
        "the server's log is wrong: {report}"
    );
    Ok((records, lost))
}

/// The calls that the `full` preset records, for the other recorders. They are spared those that
/// winseal takes only on a condition, such as mappings.
fn recorded_calls() -> Vec<i32> {
    let always = CALLS
        .iter()
        .filter(|call| call.traits & (FAILURES_ONLY | IF_EXECUTABLE | ON_REQUEST) == 0)
        .map(|call| call.name);
    let names = always.chain(["execve", "execveat", "clone", "clone3", "fork", "vfork", "exit_group"]);
    names.filter_map(|name| Some(name.parse::<syscalls::Sysno>().ok()?.id())).collect()
}

/// Measurements of one thing, in several rounds.
#[derive(Clone, Copy)]
struct Spread {
    low: f64,
    median: f64,
    high: f64,
}

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let [low, median, high] = [0, values.len() / 2, values.len() - 1].map(|position| values[position]);
        Self { low, median, high }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { low, median, high } = self;
        let digits = [2.0, 20.0].into_iter().filter(|bound| median.abs() < *bound).count();
        output.pad(&format!("{median:.digits$} ({low:.digits$} to {high:.digits$})"))
    }
}
