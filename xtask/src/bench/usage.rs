//! What a process uses, as /proc reports it.

use std::fs;

use anyhow::{Context, Result};

use crate::rig::Service;

/// `name` starts a line of the process's status, as in `VmRSS:`.
pub fn mebibytes(service: &Service, name: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", service.0.id()))?;
    Ok(field(&status, name).with_context(|| format!("the kernel reports no {name}"))? / 1024.0)
}

/// Of all its threads, ended ones included, in the kernel's hundredths.
pub fn cpu_seconds(service: &Service) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", service.0.id()))?;
    let (_, after_name) = stat.rsplit_once(") ").context("the process has no name")?;
    after_name.split(' ').skip(11).take(2).map(|ticks| Ok(ticks.parse::<f64>()? / 100.0)).sum()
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
