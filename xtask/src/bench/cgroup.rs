//! The cgroup of the benchmark's own processes, which are all that gets recorded.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::rig::{Rig, Service};

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/mounts")?;
        let mount = mounts
            .lines()
            .find(|line| line.split(' ').nth(2) == Some("cgroup2"))
            .and_then(|line| line.split(' ').nth(1));
        let path = PathBuf::from(mount.context("no cgroup v2 is mounted")?)
            .join(format!("winseal-bench-{}", std::process::id()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub fn id(&self) -> Result<u64> {
        Ok(self.0.metadata()?.ino())
    }

    pub fn workload(&self) -> Result<Command> {
        let mut workload = Command::new(std::env::current_exe()?);
        workload.arg("bench-workload").arg(&self.0);
        Ok(workload)
    }

    /// Starts an agent that records this cgroup and ships to the rig's server.
    pub fn record(&self, rig: &Rig, options: &[&str]) -> Result<Service> {
        let mut agent = rig.winseal(&rig.agent_line);
        agent.arg("--cgroup").arg(&self.0).args(options);
        let mut agent = Service::start(agent, &rig.path("agent.err"), "shipping to")?.0;
        agent.wait_for(&rig.path("agent.err"), "recording as")?;
        Ok(agent)
    }

    /// Runs the read and write loop. Returns nanoseconds a call, averaged over the processes.
    pub fn time_loop(&self, processes: usize, calls: u64) -> Result<f64> {
        let start = || Ok(self.workload()?.args(["loop", &calls.to_string()]).stdout(Stdio::piped()).spawn()?);
        let running = (0..processes).map(|_| start()).collect::<Result<Vec<_>>>()?;
        let times = running
            .into_iter()
            .map(|child| Ok(String::from_utf8(child.wait_with_output()?.stdout)?.trim().parse::<f64>()?));
        Ok(times.sum::<Result<f64>>()? / processes as f64)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}
