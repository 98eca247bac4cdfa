//! Tells others how a process is doing: Prometheus and health checks over HTTP, `winseal status`
//! over a local socket. Each has a thread of its own, so that no client can delay a record.

mod http;
mod job;
mod metrics;
pub mod socket;

pub use http::serve;
pub use job::{JobMetrics, Round};
pub use metrics::{Monitored, encode};

/// Tells systemd, if it started this process, that the start has succeeded.
pub fn announce_readiness() {
    if let Err(cause) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that this service is ready: {cause}");
    }
}
