//! `cargo xtask bench fleet`: one server and many senders, which share the machine.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::bench::Spread;
use crate::bench::usage::{Meter, mebibytes};
use crate::rig::Rig;
use crate::shell::{CommandExt, target_dir};

const SENDERS: u32 = 500;
const SECONDS: u32 = 15;
const QUIET_SENDERS: u32 = 5000;
const QUIET_SECONDS: u32 = 60;
const ROUNDS: usize = 3;
const DISK_TEST_BYTES: usize = 2 << 30;

pub fn run() -> Result<()> {
    let rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    println!("{SENDERS} senders, median (lowest to highest) of {ROUNDS} rounds");
    for (row, (name, _)) in rounds[0].iter().enumerate() {
        println!("  {name:<52}{}", Spread::of(rounds.iter().map(|round| round[row].1)));
    }
    Ok(())
}

/// Many senders, each with a heartbeat's worth a second.
pub fn quiet() -> Result<()> {
    let rig = Rig::start()?;
    let meter = Meter::start(&[&rig.server])?;
    let measured = send(&rig, [QUIET_SENDERS, QUIET_SECONDS, 0])?;
    println!("{QUIET_SENDERS} quiet senders, for {} s once all had joined", 2 * QUIET_SECONDS);
    println!("  the server's peak memory: {:.0} MiB", mebibytes(&rig.server, "VmHWM:")?);
    println!("  its CPU, with the joining: {:.0}% of a core", meter.percents()?[0]);
    println!("  all joined within {} s", measured["joining"]);
    println!("  a round trip's median and 99th percentile, ms: {}", measured["quiet"]);
    Ok(())
}

fn send(rig: &Rig, numbers: [u32; 3]) -> Result<Value> {
    let mut senders = Command::new(target_dir().join("release/fleet"));
    senders.arg(&rig.port).args(numbers.map(|number| number.to_string())).current_dir(rig.path("."));
    Ok(serde_json::from_str(&senders.text()?)?)
}

fn round() -> Result<Vec<(&'static str, f64)>> {
    let rig = Rig::start()?;
    let disk = disk_speed(&rig)?;
    let measured = send(&rig, [SENDERS, 5, SECONDS])?;
    let number =
        |pointer: &str| measured.pointer(pointer).and_then(Value::as_f64).context("the senders left something out");

    ensure!(rig.stored_bytes()? as f64 >= number("/bytes")?, "the server holds less than it acknowledged");
    Ok(vec![
        ("taken and made durable, MB/s", number("/bytes")? / number("/seconds")? / 1e6),
        ("the disk alone, one file and one fsync, MB/s", disk),
        ("the server's peak memory, MiB", mebibytes(&rig.server, "VmHWM:")?),
        ("the slowest sender's share of the fastest's", number("/share/0")? / number("/share/1")?),
        ("round trip among idle senders, median, ms", number("/quiet/0")?),
        ("  with two stalled senders", number("/with_stalled/0")?),
        ("round trip among idle senders, 99th percentile, ms", number("/quiet/1")?),
        ("  with two stalled senders", number("/with_stalled/1")?),
    ])
}

fn disk_speed(rig: &Rig) -> Result<f64> {
    let (mut file, chunk, began) = (File::create(rig.path("disk"))?, vec![1; 1 << 20], Instant::now());
    (0..DISK_TEST_BYTES / chunk.len()).try_for_each(|_| file.write_all(&chunk))?;
    file.sync_all()?;
    let speed = DISK_TEST_BYTES as f64 / began.elapsed().as_secs_f64() / 1e6;
    fs::remove_file(rig.path("disk"))?;
    Ok(speed)
}
