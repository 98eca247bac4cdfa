//! `cargo xtask bench evidence`: a large export, and a search from afar.

use std::fs;
use std::process::Command;

use anyhow::{Result, bail};

use crate::bench::cgroup::Cgroup;
use crate::bench::usage::time_and_peak;
use crate::rig::Rig;
use crate::shell::{CommandExt, target_dir};

const GIGABYTES: u64 = 10;
const CALLS_A_TURN: u64 = 20_000_000;
const SIGNED: &str = "--server-key known_hosts";

pub fn run(words: &[&str]) -> Result<()> {
    let search = || Command::new(target_dir().join("release/distant")).run();
    match words {
        [] => search().and_then(|()| export(GIGABYTES)),
        ["search"] => search(),
        ["export", gigabytes] => export(gigabytes.parse()?),
        _ => bail!("give `search`, or `export` and a number of gigabytes"),
    }
}

fn export(gigabytes: u64) -> Result<()> {
    let (rig, cgroup) = (Rig::start()?, Cgroup::create()?);
    let agent = cgroup.record(&rig, &["--drain-timeout", "60s"])?;
    while rig.stored_bytes()? < gigabytes * 1_000_000_000 {
        cgroup.time_loop(1, CALLS_A_TURN)?;
    }
    agent.stop()?;
    fs::remove_dir_all(rig.path("host"))?;
    let outsider = rig.winseal("keygen --out outsider.key").text()?;
    println!("{:.1} GB of the read and write loop", rig.stored_bytes()? as f64 / 1e9);
    for (name, line) in [
        ("verify", format!("verify server --key auditor.key {SIGNED}")),
        ("export", format!("export server --key auditor.key {SIGNED} --to {outsider} --out case.wsb")),
        ("verify again", format!("verify server --key auditor.key {SIGNED}")),
        ("the recipient's verify", format!("verify case.wsb --key outsider.key {SIGNED}")),
        ("witness", format!("witness server --checkpoint seen {SIGNED}")),
    ] {
        let (seconds, peak) = time_and_peak(rig.winseal(&line))?;
        println!("  {name:<24} {seconds:.1} s, peak {peak:.0} MiB");
    }
    Ok(())
}
