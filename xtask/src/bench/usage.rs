//! What a process uses.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::rig::Service;

/// `name` starts a line of the process's status, as in `VmRSS:`.
pub fn mebibytes(service: &Service, name: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", service.0.id()))?;
    Ok(field(&status, name).with_context(|| format!("the kernel reports no {name}"))? / 1024.0)
}

/// Seconds, and the peak of its memory.
pub fn time_and_peak(mut command: Command) -> Result<(f64, f64)> {
    let (began, mut peak) = (Instant::now(), 0.0);
    let mut reader = Service(command.stdout(Stdio::null()).spawn()?);
    while reader.0.try_wait()?.is_none() {
        peak = mebibytes(&reader, "VmHWM:").unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(5));
    }
    ensure!(reader.0.wait()?.success(), "{command:?} failed");
    Ok((began.elapsed().as_secs_f64(), peak))
}

/// What a recorder stored and lost.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub records: u64,
    pub lost: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        (self.records, self.lost) = (self.records + more.records, self.lost + more.lost);
    }
}

/// Measures how much CPU some processes take.
pub struct Meter {
    /// Each one's pid, and its CPU time at the start.
    processes: Vec<(u32, Duration)>,
    began: Instant,
}

impl Meter {
    pub fn start(services: &[&Service]) -> Result<Self> {
        let processes = services.iter().map(|service| Ok((service.0.id(), cpu_time(service.0.id())?)));
        Ok(Self { processes: processes.collect::<Result<_>>()?, began: Instant::now() })
    }

    pub fn total(&self) -> Result<Duration> {
        self.processes.iter().map(|(pid, before)| Ok(cpu_time(*pid)? - *before)).sum()
    }

    /// Of a core, since the start.
    pub fn percents(&self) -> Result<Vec<f64>> {
        let elapsed = self.began.elapsed();
        let percent =
            |(pid, before): &(u32, Duration)| Ok(100.0 * (cpu_time(*pid)? - *before).div_duration_f64(elapsed));
        self.processes.iter().map(percent).collect()
    }
}

/// Of all its threads, ended ones included.
#[expect(unsafe_code, reason = "/proc has only hundredths of a second")]
fn cpu_time(pid: u32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: each call writes only to the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &raw mut clock) == 0 && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(is_read, "process {pid} is gone");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Of those that have ended, with their own children.
#[expect(unsafe_code, reason = "as above")]
pub fn cpu_time_of_children() -> Duration {
    let mut usage = libc::rusage::default();
    // SAFETY: it writes only to the variable that it is given.
    unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage) };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|time| Duration::new(time.tv_sec as u64, 1000 * time.tv_usec as u32))
        .sum()
}

pub fn map_bytes(agent: &Service) -> Result<f64> {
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
