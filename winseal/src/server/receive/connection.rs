//! Does the storing and waiting for one agent's [`Receiver`], over any stream of bytes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::signature::{ED25519, UnparsedPublicKey};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tracing::{debug, info};

use crate::files::Error;
use crate::kernel::secret::random;
use crate::server::metrics::{Presence, ServerMetrics};
use crate::server::receive::link::{Link, Progress};
use crate::server::store::node_folder::NodeFolder;
use crate::server::store::refusal::Refusal;
use crate::server::store::root::Store;
use crate::server::store::segment::Stored;
use crate::wire::message::{SIGNER_VERSION, ToAgent, ToServer, WIRE_VERSION, join_statement};
use crate::wire::{Receiver, StoreTask, SyncTask};

pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// Between two syncs that an agent asks for. Each adds to the manifest.
const LEAST_SYNC_INTERVAL: Duration = Duration::from_millis(10);
/// The segment that grows, and one of a backlog. Further ones need descriptors that all connections share.
const OWN_STREAMS: usize = 2;
/// An agent sends a heartbeat each second, but may be stopped for a while.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const NOT_AN_AGENT: &str = "that is not a message of the winseal protocol";

/// Who is at the other end, as far as SSH knows.
#[derive(Clone)]
pub struct Peer {
    pub address: String,
    /// The fingerprint of its key.
    pub login: String,
}

/// A segment, and the right to its descriptor.
struct OpenCopy {
    stored: Stored,
    _permit: OwnedSemaphorePermit,
}

type Synced = Result<Vec<SyncTask<Arc<OpenCopy>>>, Refusal>;

/// Returns when the agent hangs up, or `dismissal` gives a reason. The agent is told of any error.
pub async fn receive(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    store: &Arc<Store>,
    metrics: &ServerMetrics,
    spare_descriptors: Arc<Semaphore>,
    dismissal: impl Future<Output = anyhow::Error>,
) -> Result<()> {
    let (mut link, mut visit) = (Link::new(stream), None);
    let conversation = async {
        let admission = timeout(HANDSHAKE_TIME, admit(&mut link, store, peer));
        let node = Arc::new(admission.await.map_err(|_| anyhow!("no node key was proven in time"))??);
        let (presence, receiver, syncs) = (metrics.connect(&node), Receiver::default(), JoinSet::new());
        let descriptors = [Semaphore::new(OWN_STREAMS).into(), spare_descriptors];
        visit.insert(Visit { node, presence, receiver, syncs, descriptors }).converse(&mut link).await
    };
    let ended = tokio::select! {
        ended = conversation => ended,
        reason = dismissal => Err(reason),
    };
    let reason = ended.as_ref().err().map(reason_for_agent);
    if let Some(visit) = visit {
        visit.end(reason.as_deref().unwrap_or("the agent hung up")).await;
    }
    if let Some(reason) = &reason {
        metrics.refusals.inc();
        link.refuse(reason).await;
    }
    ended
}

/// Agents may share an SSH key and a name, so a folder belongs to whoever holds its node key.
async fn admit(
    link: &mut Link<impl AsyncRead + AsyncWrite + Unpin>,
    store: &Arc<Store>,
    peer: Peer,
) -> Result<NodeFolder> {
    let challenge = random();
    ToAgent::Hello { version: WIRE_VERSION, challenge }.write(&mut link.outbox);
    while !link.inbox.has_message().context(NOT_AN_AGENT)? {
        ensure!(link.exchange().await? != Progress::Ended, "it left before proving its node key");
    }
    let message = link.inbox.next_message()?.unwrap_or_default();
    let Ok(ToServer::Join { version, host, node_key, signature }) = ToServer::parse(message) else {
        bail!(NOT_AN_AGENT);
    };
    ensure!(
        (1..=WIRE_VERSION).contains(&version),
        "this server speaks version {WIRE_VERSION} of the protocol, not {version}; upgrade it"
    );
    let proof = UnparsedPublicKey::new(&ED25519, &node_key).verify(&join_statement(&challenge, host), &signature);
    ensure!(proof.is_ok(), "the proof of the node key is wrong");

    let (key, store, name) = (store.signing_key(), store.clone(), host.to_owned());
    let node =
        spawn_blocking(move || NodeFolder::connect(store, &name, &node_key, &peer.login, &peer.address)).await??;
    info!("receiving from {host}");
    if version >= SIGNER_VERSION {
        ToAgent::Signer { key }.write(&mut link.outbox);
    }
    Ok(node)
}

/// The server's paths are none of an agent's business.
fn reason_for_agent(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(Refusal::Store(Error::Io { action, cause, .. })) => format!("the server cannot {action} a file: {cause}"),
        Some(Refusal::Store(_)) => "the server cannot write to its store".to_owned(),
        _ => error.to_string(),
    }
}

struct Visit<'a> {
    node: Arc<NodeFolder>,
    presence: Presence<'a>,
    receiver: Receiver<Arc<OpenCopy>>,
    syncs: JoinSet<Synced>,
    /// Its own, and those that all share.
    descriptors: [Arc<Semaphore>; 2],
}

impl Visit<'_> {
    async fn converse(&mut self, link: &mut Link<impl AsyncRead + AsyncWrite + Unpin>) -> Result<()> {
        ToAgent::Welcome.write(&mut self.receiver.outbox);
        let mut tick = interval_at(Instant::now() + SYNC_INTERVAL, SYNC_INTERVAL);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut heard, mut may_sync_at) = (Instant::now(), Instant::now());
        loop {
            while let Some(message) = link.inbox.next_message().context(NOT_AN_AGENT)? {
                self.take(ToServer::parse(message).context(NOT_AN_AGENT)?).await?;
            }
            // One receipt will cover all that comes meanwhile.
            if link.blocked_since.is_none() {
                self.receiver.acknowledge();
            }
            self.start_sync(false);
            link.outbox.append(&mut self.receiver.outbox);
            tokio::select! {
                biased;
                Some(synced) = self.syncs.join_next() => self.receiver.synced(synced??),
                _ = tick.tick() => {
                    ensure!(heard.elapsed() < IDLE_LIMIT, "it has been silent for {IDLE_LIMIT:?}");
                    ensure!(link.blocked_since.is_none_or(|since| since.elapsed() < HANDSHAKE_TIME), "it does not read our answers");
                    self.receiver.acknowledge_all();
                    self.start_sync(true);
                    self.presence.update(&self.node);
                }
                () = tokio::time::sleep_until(may_sync_at), if self.receiver.is_sync_wanted && self.syncs.is_empty() => {
                    may_sync_at = Instant::now() + LEAST_SYNC_INTERVAL;
                    self.start_sync(true);
                }
                progress = link.exchange() => match progress? {
                    Progress::Read => heard = Instant::now(),
                    Progress::Unblocked => {}
                    Progress::Ended => return Ok(()),
                },
            }
        }
    }

    async fn take(&mut self, message: ToServer<'_>) -> Result<()> {
        match self.receiver.take(message)? {
            Some(StoreTask::Open { stream, name }) => {
                let (node, name, _permit) = (self.node.clone(), name.to_owned(), self.claim_descriptor().await?);
                let (stored, held) = spawn_blocking(move || node.open(&name)).await??;
                self.receiver.opened(stream, Arc::new(OpenCopy { stored, _permit }), held);
            }
            // Here, since the way to another thread and back takes longer than a write to the page cache.
            Some(StoreTask::Append { copy, bytes }) => {
                self.node.append(&copy.stored, bytes)?;
                self.presence.received(bytes.len());
            }
            Some(StoreTask::NoteBacklog(segments)) => {
                let (node, segments) =
                    (self.node.clone(), segments.into_iter().map(|(name, len)| (name.to_owned(), len)));
                let segments: Vec<_> = segments.collect();
                spawn_blocking(move || node.note_backlog(&segments)).await??;
            }
            None => {}
        }
        Ok(())
    }

    /// When there is none, it waits for its own closed segments to give theirs back.
    async fn claim_descriptor(&mut self) -> Result<OwnedSemaphorePermit> {
        loop {
            if let Some(permit) = self.descriptors.iter().find_map(|pool| pool.clone().try_acquire_owned().ok()) {
                return Ok(permit);
            }
            self.start_sync(false);
            self.receiver.synced(self.syncs.join_next().await.ok_or(Refusal::NoDescriptors)???);
        }
    }

    fn start_sync(&mut self, is_due: bool) {
        if self.syncs.is_empty() {
            let (node, tasks) = (self.node.clone(), self.receiver.start_sync(is_due));
            if is_due || !tasks.is_empty() {
                self.syncs.spawn_blocking(move || {
                    node.sync(tasks.iter().map(|task| (&task.copy.stored, task.is_whole)))?;
                    node.check_current().map(|()| tasks)
                });
            }
        }
    }

    /// The last bytes before a host falls silent matter most, so they too get their time.
    async fn end(mut self, reason: &str) {
        while self.syncs.join_next().await.is_some() {}
        self.presence.update(&self.node);
        let (node, copies, reason) = (self.node, self.receiver.into_copies(), reason.to_owned());
        let record =
            move || node.sync(copies.iter().map(|copy| (&copy.stored, false))).and_then(|()| node.disconnect(&reason));
        if let Ok(Err(error)) = spawn_blocking(record).await {
            debug!("the end of the connection is not in the manifest: {error}");
        }
    }
}
