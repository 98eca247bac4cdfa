//! `cargo xtask bench volume`: how much each preset stores.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::account_for;
use crate::bench::jobs::{Job, Workshop};
use crate::rig::Rig;
use crate::shell::CommandExt;

const PRESETS: [&str; 3] = ["full", "provenance", "security"];
const TIME: Duration = Duration::from_secs(3);

pub fn run() -> Result<()> {
    let workshop = Workshop::set_up()?;
    println!("for {PRESETS:?}: MB a day if it went on like this, and in brackets bytes a record");
    let row = |name: &str, work: &dyn Fn() -> Result<()>| {
        let cells = PRESETS.iter().map(|preset| measure(&workshop, preset, work)).collect::<Result<String>>()?;
        println!("  {name:<24}{cells}");
        anyhow::Ok(())
    };
    row("nothing", &|| {
        std::thread::sleep(4 * TIME);
        Ok(())
    })?;
    row("100 lone writes a second", &|| workshop.cgroup.workload()?.args(["lone", "300", "10"]).run())?;
    Job::ALL[2..].iter().try_for_each(|job| row(job.name(), &|| workshop.time(*job, job.usual_count()).map(drop)))
}

fn measure(workshop: &Workshop, preset: &str, work: &dyn Fn() -> Result<()>) -> Result<String> {
    let rig = Rig::start()?;
    let agent = workshop.cgroup.record(&rig, &["--preset", preset])?;
    // The run's opening is no part of the rate.
    std::thread::sleep(Duration::from_millis(300));
    let (began, before) = (Instant::now(), rig.stored_bytes()?);
    while began.elapsed() < TIME {
        work()?;
    }
    let (bytes, seconds) = ((rig.stored_bytes()? - before) as f64, began.elapsed().as_secs_f64());
    agent.stop()?;
    let (records, lost) = account_for(&rig, 0)?;
    Ok(format!("{:>10.0} ({:>5.1}, {lost} lost)", bytes / seconds * 86_400.0 / 1e6, bytes / records as f64))
}
