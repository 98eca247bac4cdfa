//! `cargo xtask bench window`: how soon the server has a record, under each flush policy.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::bench::cgroup::Cgroup;
use crate::bench::workload::{now, wait_until};
use crate::bench::{CALLS, account_for, spread};
use crate::rig::{Rig, build_release};
use crate::shell::{CommandExt, command, require_root};

const POLICIES: [&str; 4] = ["self", "community", "daemon", "hybrid"];
const LONE_CALLS: u64 = 500;
const ROUNDS: usize = 5;
/// Bounds of the agent's histogram, in seconds.
const BOUNDS: [&str; 4] = ["0.001", "0.002", "0.003", "0.01"];
const KILLS: usize = 100;
const KILL_DELAY: Duration = Duration::from_millis(3);
const MARKER: &str = "/winseal-bench-marker";

pub fn run() -> Result<()> {
    require_root("the benchmark")?;
    build_release()?;
    let cgroup = Cgroup::create()?;
    println!("from a lone call to the server's file, {LONE_CALLS} samples");
    POLICIES.iter().try_for_each(|policy| at_idle(&cgroup, policy))?;
    [1, 2].iter().try_for_each(|processes| compare_under_load(&cgroup, *processes))?;

    let (mut kills, mut survivors) = (0, 0);
    while kills < KILLS {
        if let Some(has_survived) = kill_after_a_call(&cgroup)? {
            (kills, survivors) = (kills + 1, survivors + usize::from(has_survived));
        }
    }
    println!("agent killed within {KILL_DELAY:?} of a lone call: the server has it {survivors} times in {KILLS}");
    Ok(())
}

fn at_idle(cgroup: &Cgroup, policy: &str) -> Result<()> {
    let rig = Rig::start()?;
    let agent = cgroup.record(&rig, &["--flush", policy])?;
    std::thread::sleep(Duration::from_millis(200));
    let segment = rig.segments("server")?.pop().context("the server holds no segment")?;
    let samples = cgroup.workload()?.args(["window", &LONE_CALLS.to_string()]).arg(segment).text()?;
    agent.stop()?;
    let mut samples = samples.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    samples.sort_by(f64::total_cmp);
    let [median, p90, p99] = [50, 90, 99].map(|rank| samples[samples.len() * rank / 100] / 1e6);
    println!("  {policy:<10} median {median:.2} ms, 90th percentile {p90:.2} ms, 99th {p99:.2} ms");
    Ok(())
}

struct Loaded {
    nanoseconds_a_call: f64,
    /// The percentage of blocks within each of `BOUNDS`.
    within: Vec<f64>,
    lost: u64,
}

fn compare_under_load(cgroup: &Cgroup, processes: usize) -> Result<()> {
    let round = |_| POLICIES.iter().map(|policy| under_load(cgroup, policy, processes)).collect::<Result<Vec<_>>>();
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    println!("the loop in {processes} process(es), median (lowest to highest) of {ROUNDS} rounds");
    for (position, policy) in POLICIES.iter().enumerate() {
        let results = || rounds.iter().map(|round| &round[position]);
        let (time, lost) = (results().map(|result| result.nanoseconds_a_call), results().map(|result| result.lost));
        println!("  {policy:<10} ns a call {}, {} lost", spread(time.collect()), lost.sum::<u64>());
        for (which, bound) in BOUNDS.iter().enumerate() {
            let shares = spread(results().map(|result| result.within[which]).collect());
            println!("    % of blocks acknowledged within {bound:<5} s {shares}");
        }
    }
    Ok(())
}

fn under_load(cgroup: &Cgroup, policy: &str, processes: usize) -> Result<Loaded> {
    let rig = Rig::start()?;
    let agent = cgroup.record(&rig, &["--flush", policy, "--metrics", "127.0.0.1:0"])?;
    let nanoseconds_a_call = cgroup.time_loop(processes, CALLS)?;
    // The slowest blocks must be counted too.
    std::thread::sleep(Duration::from_millis(1200));
    let messages = std::fs::read_to_string(rig.path("agent.err"))?;
    let url = messages.split_whitespace().find(|word| word.ends_with("/metrics")).context("no metrics are served")?;
    let metrics = command("curl --silent --fail --noproxy *").arg(url).text()?;
    agent.stop()?;
    let count = |bound: &str| {
        let name = format!("winseal_agent_window_seconds_bucket{{le=\"{bound}\"}} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse::<f64>().ok());
        value.with_context(|| format!("the metrics lack {name}"))
    };
    let within = BOUNDS.iter().map(|bound| Ok(100.0 * count(bound)? / count("+Inf")?)).collect::<Result<_>>()?;
    Ok(Loaded { nanoseconds_a_call, within, lost: account_for(&rig, processes as u64 * CALLS)?.1 })
}

/// Whether the server has the call. `None` if the scheduler put the kill before the call, or too long after it.
fn kill_after_a_call(cgroup: &Cgroup) -> Result<Option<bool>> {
    let rig = Rig::start()?;
    let mut agent = cgroup.record(&rig, &[])?;
    let planned = now() + Duration::from_millis(100);
    let mut caller = cgroup.workload()?;
    let caller = caller.args(["open", MARKER, &planned.as_nanos().to_string()]).stdout(Stdio::piped()).spawn()?;
    wait_until(planned + KILL_DELAY.mul_f64(0.98));
    let killed = now();
    agent.0.kill()?;
    let called = Duration::from_nanos(String::from_utf8(caller.wait_with_output()?.stdout)?.trim().parse()?);
    let shown = rig.winseal("show server --key auditor.key").output()?.stdout;
    let is_fair = killed.checked_sub(called).is_some_and(|delay| delay <= KILL_DELAY);
    Ok(is_fair
        .then(|| String::from_utf8_lossy(&shown).lines().any(|line| line.contains(MARKER) && line.contains("ENOENT"))))
}
