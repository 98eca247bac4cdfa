//! The processes that the benchmark records. They print their timings in nanoseconds.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};

const NOBODY: u32 = 65534;
/// That user never logs in, so a rule for it catches only the benchmark. One with no name would
/// make auditd search the user database for each record.
pub const LOGIN_UID: u32 = NOBODY;
const FLOODING_THREADS: usize = 4;
const SPINNING_THREADS: usize = 28;

pub fn workload(words: &[&str]) -> Result<()> {
    let [cgroup, task @ ..] = words else { bail!("this is for `cargo xtask bench` to run") };
    std::fs::write(Path::new(cgroup).join("cgroup.procs"), "0")?;
    // A kernel without the audit system has no login uid, and needs none.
    std::fs::write("/proc/self/loginuid", LOGIN_UID.to_string()).ok();
    match task {
        ["loop", calls] => read_and_write(calls.parse()?),
        ["lone", calls, pause] => write_after_pauses(calls.parse()?, Duration::from_millis(pause.parse()?)),
        ["flood", seconds] => flood(Duration::from_secs(seconds.parse()?)),
        ["exec", program, arguments @ ..] => {
            Err(Command::new(program).args(arguments).exec()).context(program.to_string())
        }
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

fn write_after_pauses(calls: u32, pause: Duration) -> Result<()> {
    let mut null = File::create("/dev/null")?;
    for _ in 0..calls {
        std::thread::sleep(pause);
        null.write_all(b"x")?;
    }
    Ok(())
}

/// What an unprivileged user can do to hold the agent up: calls of both priorities, and busy threads.
fn flood(time: Duration) -> Result<()> {
    let (null, scratch, end) = (File::create("/dev/null")?, tempfile::tempfile()?, Instant::now() + time);
    let work = |thread: usize| {
        rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(NOBODY))?;
        while Instant::now() < end {
            match thread {
                0 => drop(scratch.set_permissions(Permissions::from_mode(0o600))),
                1..FLOODING_THREADS => (&null).write_all(b"x")?,
                _ => std::hint::spin_loop(),
            }
        }
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..FLOODING_THREADS + SPINNING_THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })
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
