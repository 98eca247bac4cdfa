//! How a command that repeats itself is doing.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::monitor::metrics::Monitored;

pub struct JobMetrics {
    command: &'static str,
    interval: Duration,
    started: i64,
    last: Mutex<Last>,
}

/// How a round ended.
#[derive(Default)]
pub struct Round {
    pub status: u8,
    pub findings: Option<usize>,
    /// By host, the exit status that its verdict stands for.
    pub hosts: Vec<(String, u8)>,
    /// The time that the newest timestamp gives.
    pub stamped: Option<i64>,
}

#[derive(Default)]
struct Last {
    /// With when it ended, and how long it took.
    round: Option<(Round, i64, Duration)>,
    success: Option<i64>,
    stamped: Option<i64>,
}

impl From<u8> for Round {
    fn from(status: u8) -> Self {
        Self { status, ..Self::default() }
    }
}

impl JobMetrics {
    pub fn new(command: &'static str, interval: Duration, now: i64) -> Self {
        Self { command, interval, started: now, last: Mutex::default() }
    }

    pub fn record(&self, round: Round, ended: i64, took: Duration) {
        let mut last = self.last();
        last.success = (round.status == 0).then_some(ended).or(last.success);
        last.stamped = round.stamped.or(last.stamped);
        last.round = Some((round, ended, took));
    }

    fn last(&self) -> MutexGuard<'_, Last> {
        self.last.lock().expect("no holder panics")
    }
}

impl Monitored for JobMetrics {
    fn metrics(&self, registry: &mut Registry) {
        let (last, registry) = (self.last(), registry.sub_registry_with_prefix("job"));
        let registry = registry.sub_registry_with_label(("command".into(), self.command.into()));
        let (round, seconds) = (last.round.as_ref(), |time: i64| time as f64 / 1e9);
        let values = [
            ("interval_seconds", "The time between two rounds", Some(self.interval.as_secs_f64())),
            ("start_timestamp_seconds", "When the process started", Some(seconds(self.started))),
            ("exit_status", "The exit status that the last round stands for", round.map(|it| f64::from(it.0.status))),
            (
                "findings",
                "The findings of the last round",
                round.and_then(|it| it.0.findings).map(|count| count as f64),
            ),
            ("duration_seconds", "How long the last round took", round.map(|it| it.2.as_secs_f64())),
            ("last_round_timestamp_seconds", "When the last round ended", round.map(|it| seconds(it.1))),
            ("last_success_timestamp_seconds", "When a round last ended with status 0", last.success.map(seconds)),
            ("last_stamp_timestamp_seconds", "The time of the newest timestamp", last.stamped.map(seconds)),
        ];
        for (name, help, value) in values {
            if let Some(value) = value {
                registry.register(name, help, ConstGauge::new(value));
            }
        }
        let hosts = Family::<_, Gauge<f64, AtomicU64>>::default();
        for (host, status) in round.iter().flat_map(|it| &it.0.hosts) {
            hosts.get_or_create(&[("host", host.clone())]).set(f64::from(*status));
        }
        registry.register("host_status", "The exit status that a host's verdict stands for", hosts);
    }

    /// A restart would mend nothing that a round finds.
    fn ailment(&self) -> Option<String> {
        None
    }

    fn unreadiness(&self) -> Option<String> {
        None
    }
}
