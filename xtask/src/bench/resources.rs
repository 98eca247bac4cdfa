//! `cargo xtask bench resources`: what agent and server use at idle, and in a long flood of calls.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::bench::cgroup::Cgroup;
use crate::bench::{CALLS, account_for};
use crate::rig::{Rig, Service, build_release};
use crate::shell::require_root;

const IDLE_TIME: Duration = Duration::from_secs(30);
const FLOOD_TIME: Duration = Duration::from_secs(60);
const PROCESSES: usize = 2;

pub fn run() -> Result<()> {
    require_root("the benchmark")?;
    build_release()?;
    let (cgroup, rig) = (Cgroup::create()?, Rig::start()?);
    let agent = cgroup.record(&rig, &[])?;
    let services = [("agent", &agent), ("server", &rig.server)];
    std::thread::sleep(Duration::from_secs(2));
    println!("the agent's BPF maps: {:.0} MiB", map_bytes(&agent)? / f64::from(1 << 20));

    println!("idle for {IDLE_TIME:?}");
    report_use(&services, || {
        std::thread::sleep(IDLE_TIME);
        Ok(())
    })?;

    println!("the loop in {PROCESSES} processes for {FLOOD_TIME:?}");
    let (began, mut calls) = (Instant::now(), 0);
    report_use(&services, || {
        while began.elapsed() < FLOOD_TIME {
            cgroup.time_loop(PROCESSES, CALLS)?;
            calls += PROCESSES as u64 * CALLS;
        }
        Ok(())
    })?;
    agent.stop()?;
    let (records, lost) = account_for(&rig, calls)?;
    println!("  {records} records, {lost} events lost");
    Ok(())
}

fn report_use(services: &[(&str, &Service)], during: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = services.iter().map(|(_, service)| cpu_seconds(service)).collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    during()?;
    for ((name, service), before) in services.iter().zip(before) {
        let percent = 100.0 * (cpu_seconds(service)? - before) / began.elapsed().as_secs_f64();
        let status = fs::read_to_string(format!("/proc/{}/status", service.0.id()))?;
        let mebibytes =
            |name| field(&status, name).map(|kibibytes| kibibytes / 1024.0).context("no memory is reported");
        let (resident, anonymous) = (mebibytes("VmRSS:")?, mebibytes("RssAnon:")?);
        println!("  {name:<7}{percent:.2}% of a core, {resident:.0} MiB resident, {anonymous:.0} of it anonymous");
    }
    Ok(())
}

/// Of all its threads, ended ones included, in the kernel's hundredths.
fn cpu_seconds(service: &Service) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", service.0.id()))?;
    let (_, after_name) = stat.rsplit_once(") ").context("the process has no name")?;
    after_name.split(' ').skip(11).take(2).map(|ticks| Ok(ticks.parse::<f64>()? / 100.0)).sum()
}

fn map_bytes(agent: &Service) -> Result<f64> {
    let mut maps = std::collections::BTreeMap::new();
    for descriptor in fs::read_dir(format!("/proc/{}/fdinfo", agent.0.id()))? {
        // A descriptor can close while they are listed.
        let info = fs::read_to_string(descriptor?.path()).unwrap_or_default();
        maps.extend(field(&info, "map_id:").map(|id| id as u64).zip(field(&info, "memlock:")));
    }
    Ok(maps.values().sum())
}

fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
