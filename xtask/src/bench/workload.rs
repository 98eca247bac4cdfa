//! The processes that the benchmark records. They print their timings in nanoseconds.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};

pub fn workload(words: &[&str]) -> Result<()> {
    let [cgroup, task @ ..] = words else { bail!("this is for `cargo xtask bench` to run") };
    std::fs::write(Path::new(cgroup).join("cgroup.procs"), "0")?;
    match task {
        ["loop", calls] => read_and_write(calls.parse()?),
        ["window", samples, segment] => time_arrivals(samples.parse()?, &File::open(segment)?),
        ["open", path, time] => open_at(path, Duration::from_nanos(time.parse()?)),
        _ => bail!("unknown workload {task:?}"),
    }
}

fn read_and_write(calls: u32) -> Result<()> {
    let (mut zero, mut null, mut byte) = (File::open("/dev/zero")?, File::create("/dev/null")?, [0]);
    let began = Instant::now();
    for _ in 0..calls / 2 {
        ensure!(zero.read(&mut byte)? == 1 && null.write(&byte)? == 1, "a call moved no byte");
    }
    println!("{}", began.elapsed().as_nanos() as f64 / f64::from(calls));
    Ok(())
}

/// Makes one call after a pause, and watches the server's file grow with calls that are not recorded.
fn time_arrivals(samples: u32, segment: &File) -> Result<()> {
    let mut null = File::create("/dev/null")?;
    let mut windows = String::new();
    for _ in 0..samples {
        std::thread::sleep(Duration::from_millis(20));
        let (len, began) = (segment.metadata()?.len(), Instant::now());
        null.write_all(b"x")?;
        while segment.metadata()?.len() == len {
            ensure!(began.elapsed() < Duration::from_secs(5), "the record never arrived");
            std::thread::yield_now();
        }
        windows += &format!("{}\n", began.elapsed().as_nanos());
    }
    print!("{windows}");
    Ok(())
}

/// Tries to open an absent file at the given time, makes no other call for a while, and says when it tried.
fn open_at(path: &str, time: Duration) -> Result<()> {
    wait_until(time);
    let called = now();
    ensure!(File::open(path).is_err(), "{path} exists");
    std::thread::sleep(Duration::from_millis(50));
    println!("{}", called.as_nanos());
    Ok(())
}

/// The time on a clock that processes share.
pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Spins at the end, because a sleep overshoots.
pub fn wait_until(time: Duration) {
    std::thread::sleep(time.saturating_sub(now() + Duration::from_micros(300)));
    while now() < time {
        std::hint::spin_loop();
    }
}
