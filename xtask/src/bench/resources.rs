//! `cargo xtask bench resources`: what agent and server use at idle, and in a long flood of calls.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::cgroup::Cgroup;
use crate::bench::usage::{cpu_seconds, map_bytes, mebibytes};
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
        let (resident, anonymous) = (mebibytes(service, "VmRSS:")?, mebibytes(service, "RssAnon:")?);
        println!("  {name:<7}{percent:.2}% of a core, {resident:.0} MiB resident, {anonymous:.0} of it anonymous");
    }
    Ok(())
}
