//! Keeps the server's copy of the segments up to date, through any number of connections.

mod sampler;
mod session;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ring::signature::Ed25519KeyPair;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};
use winseal_format::secret::NodeSeed;
use winseal_format::text::printable;

use crate::agent::delivery::Delivery;
use crate::agent::options::Options;
use crate::agent::record::journal::Destination;
use crate::agent::ship::session::Session;
use crate::agent::state::folder::AgentFolder;
use crate::agent::state::spool::Spool;
use crate::kernel::secret::random;
use crate::ssh::Remote;
use crate::ssh::client::{self, Client};
use crate::wire::message::REMOTE_COMMAND;

const CONNECT_TIME: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

pub struct Shipper {
    remote: Remote,
    spool: Arc<Spool>,
    task: JoinHandle<()>,
}

struct Dialer {
    client: Client,
    host: String,
    node_key: Ed25519KeyPair,
    delivery: Arc<Delivery>,
}

impl Shipper {
    /// A service starts recording whatever the server says. A command is short and has a person
    /// waiting, so it connects first, and a wrong key stops it.
    pub async fn start(
        client: Client,
        destination: &Destination,
        folder: &AgentFolder,
        options: &Options,
    ) -> Result<Self> {
        let node_key = Ed25519KeyPair::from_seed_unchecked(&folder.node_key(NodeSeed(random()))?.0)
            .expect("any 32 bytes are a seed");
        let remote = client.remote.clone();
        let dialer = Dialer { client, host: options.host.clone(), node_key, delivery: destination.delivery.clone() };
        let first = match options.command.is_empty() {
            true => None,
            false => match dialer.dial().await {
                Err(error) if error.downcast_ref().is_some_and(client::Error::is_misconfiguration) => {
                    return Err(error).with_context(|| format!("cannot ship to {remote}"));
                }
                attempt => Some(attempt),
            },
        };
        Ok(Self {
            remote,
            spool: destination.spool.clone(),
            task: tokio::spawn(ship(dialer, destination.clone(), first)),
        })
    }

    /// Waits until the server durably holds everything, or the time is up.
    pub async fn finish(self, patience: Duration) {
        let all_shipped = async {
            while self.spool.backlog_bytes() > 0 {
                self.spool.shipped.notified().await;
            }
        };
        if timeout(patience, all_shipped).await.is_err() {
            warn!("{} does not hold the whole log yet; the next run in this folder will send the rest", self.remote);
        }
        self.task.abort();
    }
}

impl Dialer {
    async fn dial(&self) -> Result<Session> {
        in_time(async {
            Session::join(self.client.connect(REMOTE_COMMAND).await?, &self.host, &self.node_key, &self.delivery).await
        })
        .await
    }
}

/// Connects as far as the receiver's greeting, which leaves nothing on the server.
pub async fn greet(client: &Client) -> Result<()> {
    in_time(async { session::hello(&mut client.connect(REMOTE_COMMAND).await?).await.map(drop) }).await
}

async fn in_time<T>(connecting: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(CONNECT_TIME, connecting).await.map_err(|_| anyhow!("no answer within {CONNECT_TIME:?}"))?
}

async fn ship(dialer: Dialer, destination: Destination, mut first: Option<Result<Session>>) {
    let remote = &dialer.client.remote;
    let mut retry = FIRST_RETRY;
    let mut last_warning: Option<(String, Instant)> = None;
    loop {
        let attempt = match first.take() {
            Some(attempt) => attempt,
            None => dialer.dial().await.inspect(|_| info!("shipping to {remote}")),
        };
        let began = Instant::now();
        let Err(error) = async { attempt?.replicate(&destination).await }.await;
        destination.delivery.is_connected.store(false, SeqCst);
        destination.delivery.advanced.notify_waiters();
        if began.elapsed() > LONGEST_RETRY {
            (retry, last_warning) = (FIRST_RETRY, None);
        }

        let reason = printable(&format!("{error:#}"));
        destination.metrics.set_link_error(Some(reason.clone()));
        if last_warning.as_ref().is_none_or(|(last, at)| *last != reason || at.elapsed() > REMINDER_INTERVAL) {
            warn!("cannot ship to {remote}: {reason}. Records stay sealed on this host until it works");
            last_warning = Some((reason, Instant::now()));
        }
        // Jitter keeps a fleet from coming back all at once.
        let pause = retry.mul_f64(0.5 + fastrand::f64() / 2.0);
        debug!("trying again in {} us", pause.as_micros());
        sleep(pause).await;
        retry = (retry * 2).min(LONGEST_RETRY);
    }
}
