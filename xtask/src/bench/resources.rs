//! `cargo xtask bench resources`: what agent, server and verifier use, at idle and in a long flood of calls.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::cgroup::Cgroup;
use crate::bench::usage::{Meter, map_bytes, mebibytes};
use crate::bench::{Spread, VERIFY, read_verdict};
use crate::rig::{Rig, Service};

const IDLE_TIME: Duration = Duration::from_secs(30);
const FLOOD_TIME: Duration = Duration::from_secs(60);
const PROCESSES: usize = 2;
const CALLS_A_TURN: u64 = 1_000_000;
const SMALL_LOG: u64 = 10_000_000;
const VERIFY_ROUNDS: usize = 5;

pub fn run() -> Result<()> {
    let (cgroup, rig) = (Cgroup::create()?, Rig::start()?);
    let agent = cgroup.record(&rig, &[])?;
    std::thread::sleep(Duration::from_secs(2));
    println!("the agent's BPF maps: {:.0} MiB", map_bytes(&agent)? / f64::from(1 << 20));

    println!("idle for {IDLE_TIME:?}");
    report_use([&agent, &rig.server], || {
        std::thread::sleep(IDLE_TIME);
        Ok(())
    })?;

    let (began, mut calls) = (Instant::now(), 0);
    report_use([&agent, &rig.server], || {
        while began.elapsed() < FLOOD_TIME || calls < 10 * SMALL_LOG {
            cgroup.time_loop(PROCESSES, CALLS_A_TURN)?;
            calls += PROCESSES as u64 * CALLS_A_TURN;
        }
        println!("the loop in {PROCESSES} processes for {:.0?}", began.elapsed());
        Ok(())
    })?;
    agent.stop()?;
    report_verify(&cgroup, &rig, calls)?;

    let rig = Rig::start()?;
    let agent = cgroup.record(&rig, &[])?;
    cgroup.time_loop(PROCESSES, SMALL_LOG / PROCESSES as u64)?;
    agent.stop()?;
    report_verify(&cgroup, &rig, SMALL_LOG)
}

fn report_use(services: [&Service; 2], during: impl FnOnce() -> Result<()>) -> Result<()> {
    let meter = Meter::start(&services)?;
    during()?;
    for ((name, service), percent) in ["agent", "server"].into_iter().zip(services).zip(meter.percents()?) {
        let (resident, anonymous) = (mebibytes(service, "VmRSS:")?, mebibytes(service, "RssAnon:")?);
        println!("  {name:<7}{percent:.2}% of a core, {resident:.0} MiB resident, {anonymous:.0} of it anonymous");
    }
    Ok(())
}

fn report_verify(cgroup: &Cgroup, rig: &Rig, calls: u64) -> Result<()> {
    let (mut rounds, mut counts) = (Vec::new(), (0, 0));
    for _ in 0..VERIFY_ROUNDS {
        let call = cgroup.time_loop(1, CALLS_A_TURN)?;
        let (began, mut peak) = (Instant::now(), 0.0);
        let mut verify = Service(rig.winseal(VERIFY).stdout(Stdio::piped()).spawn()?);
        while verify.0.try_wait()?.is_none() {
            peak = mebibytes(&verify, "VmHWM:").unwrap_or(peak);
            std::thread::sleep(Duration::from_millis(5));
        }
        let elapsed = began.elapsed().as_nanos() as f64;
        counts =
            read_verdict(std::io::read_to_string(verify.0.stdout.take().expect("it is piped"))?.as_bytes(), calls)?;
        let nanoseconds = elapsed / counts.0 as f64;
        rounds.push([nanoseconds, nanoseconds / call.midpoint(cgroup.time_loop(1, CALLS_A_TURN)?), peak]);
    }
    let [time, share, peak] = [0, 1, 2].map(|column| Spread::of(rounds.iter().map(|round| round[column])));
    println!("verify of {} records, {} events lost", counts.0, counts.1);
    println!("  ns a record {time}, as a share of an unrecorded call {share}, peak MiB {peak}");
    Ok(())
}
