//! `--every`: a command that keeps going, and has metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::error;
use winseal_format::text::printable;

use crate::cli::{FAILURE, units};
use crate::files::now;
use crate::kernel::signal::stop_flag;
use crate::monitor::{self, JobMetrics, Round};

const NAP: Duration = Duration::from_millis(100);
const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(id = "repeat")]
pub struct Args {
    /// Keep going until SIGTERM or SIGINT, and start a round this often
    #[arg(long, value_name = "DURATION", value_parser = interval)]
    pub every: Option<Duration>,
    /// With --every: serve /metrics, /healthz and /readyz over HTTP here, as in 127.0.0.1:9479
    #[arg(long, value_name = "ADDR", requires = "every")]
    metrics: Option<String>,
}

impl Args {
    /// Returns the status of the one round, or 0 once a signal has ended them.
    pub fn run(&self, command: &'static str, mut round: impl FnMut() -> Result<Round>) -> Result<u8> {
        let Some(interval) = self.every else { return Ok(round()?.status) };
        let (metrics, is_stopping) = (Arc::new(JobMetrics::new(command, interval, now())), stop_flag()?);
        self.metrics.iter().try_for_each(|address| monitor::serve(address, metrics.clone()))?;
        monitor::announce_readiness();
        std::thread::spawn(|| cut_short(is_stopping));
        while !is_stopping.load(Ordering::Relaxed) {
            let began = Instant::now();
            let outcome = round().inspect_err(|error| error!("{}", printable(&format!("{error:#}"))));
            metrics.record(outcome.unwrap_or(FAILURE.into()), now(), began.elapsed());
            while began.elapsed() < interval && !is_stopping.load(Ordering::Relaxed) {
                std::thread::sleep(NAP);
            }
        }
        Ok(0)
    }
}

/// A round can take an hour, and each of these commands is safe to kill.
fn cut_short(is_stopping: &AtomicBool) {
    while !is_stopping.load(Ordering::Relaxed) {
        std::thread::sleep(NAP);
    }
    std::thread::sleep(GRACE);
    std::process::exit(0);
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(units::duration(text)?).filter(|interval| *interval >= NAP).ok_or_else(|| "give at least 100ms".to_owned())
}
