//! `cargo xtask bench`: what recording adds to a call, and how soon the server has the record.
//!
//! Timings drift within minutes, so each round measures every recorder in turn.

pub mod fleet;
#[expect(unsafe_code, reason = "loads a two-instruction BPF program with raw syscalls")]
mod floor;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
pub use workload::workload;

use crate::rig::{Rig, Service, build_release};
use crate::shell::{CommandExt, require_root};

const ROUNDS: usize = 9;
const CALLS: u64 = 2_000_000;
const WINDOW_SAMPLES: u64 = 500;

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
    idle_window(&cgroup)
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
    let bare = time_loop(cgroup, processes)?;
    let floor = floor::attach().and_then(|_attached| time_loop(cgroup, processes))?;
    let rig = Rig::start()?;
    let agent = start_agent(&rig, cgroup)?;
    let sealed = time_loop(cgroup, processes)?;
    agent.stop()?;

    let began = Instant::now();
    let report: Value =
        serde_json::from_slice(&rig.winseal("verify server --key auditor.key --json").output()?.stdout)?;
    let elapsed = began.elapsed().as_nanos() as f64;
    let (records, lost) = (report["records"].as_u64().unwrap_or(0), report["lost"].as_u64().unwrap_or(0));
    let is_accounted = records + lost >= processes as u64 * CALLS;
    ensure!(
        is_accounted && (report["verdict"] == "intact" || report["verdict"] == "lossy"),
        "the server's log is wrong: {report}"
    );
    let bytes = rig.segments("server")?.iter().map(|path| Ok(path.metadata()?.len())).sum::<Result<u64>>()?;
    Ok(Round {
        bare,
        floor,
        sealed,
        lost,
        bytes_per_record: bytes as f64 / records as f64,
        verify_ns: elapsed / records as f64,
    })
}

/// Nanoseconds a call, averaged over the processes.
fn time_loop(cgroup: &Cgroup, processes: usize) -> Result<f64> {
    let start = || Ok(cgroup.workload()?.args(["loop", &CALLS.to_string()]).stdout(Stdio::piped()).spawn()?);
    let running = (0..processes).map(|_| start()).collect::<Result<Vec<_>>>()?;
    let times = running
        .into_iter()
        .map(|child| Ok(String::from_utf8(child.wait_with_output()?.stdout)?.trim().parse::<f64>()?));
    Ok(times.sum::<Result<f64>>()? / processes as f64)
}

fn idle_window(cgroup: &Cgroup) -> Result<()> {
    let rig = Rig::start()?;
    let agent = start_agent(&rig, cgroup)?;
    std::thread::sleep(std::time::Duration::from_millis(200));
    let segment = rig.segments("server")?.pop().context("the server holds no segment")?;
    let samples = cgroup.workload()?.args(["window", &WINDOW_SAMPLES.to_string()]).arg(segment).text()?;
    agent.stop()?;
    let mut samples = samples.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    samples.sort_by(f64::total_cmp);
    let percentile = |rank: usize| samples[samples.len() * rank / 100] / 1e6;
    println!("from a lone call to the server's file, {WINDOW_SAMPLES} samples");
    println!(
        "  median {:.2} ms, 90th percentile {:.2} ms, 99th {:.2} ms",
        percentile(50),
        percentile(90),
        percentile(99)
    );
    Ok(())
}

fn start_agent(rig: &Rig, cgroup: &Cgroup) -> Result<Service> {
    let mut agent = rig.winseal(&rig.agent_line);
    agent.arg("--cgroup").arg(&cgroup.0);
    Ok(Service::start(agent, &rig.path("agent.err"), "shipping to")?.0)
}

fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [0, values.len() / 2, values.len() - 1].map(|position| values[position]);
    let digits = if median < 20.0 { 2 } else { 0 };
    format!("{median:>6.digits$}  ({low:.digits$} to {high:.digits$})")
}

/// Holds the benchmark's own processes, which are all that gets recorded.
struct Cgroup(PathBuf);

impl Cgroup {
    fn create() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/mounts")?;
        let mount = mounts
            .lines()
            .find(|line| line.split(' ').nth(2) == Some("cgroup2"))
            .and_then(|line| line.split(' ').nth(1));
        let path = PathBuf::from(mount.context("no cgroup v2 is mounted")?)
            .join(format!("winseal-bench-{}", std::process::id()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    fn workload(&self) -> Result<Command> {
        let mut workload = Command::new(std::env::current_exe()?);
        workload.arg("bench-workload").arg(&self.0);
        Ok(workload)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}
