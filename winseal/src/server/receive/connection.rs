//! Does the storing and waiting for one agent's [`Receiver`], over any stream of bytes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::signature::{ED25519, UnparsedPublicKey};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tracing::{debug, info};

use crate::files::Error;
use crate::kernel::secret::random;
use crate::server::metrics::{Presence, ServerMetrics};
use crate::server::store::node_folder::NodeFolder;
use crate::server::store::refusal::Refusal;
use crate::server::store::root::Store;
use crate::server::store::segment::Stored;
use crate::wire::message::{Inbox, SIGNER_VERSION, ToAgent, ToServer, WIRE_VERSION, join_statement};
use crate::wire::{Receiver, StoreTask, SyncTask};

pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// Between two syncs that an agent asks for. Each adds to the manifest.
const LEAST_SYNC_INTERVAL: Duration = Duration::from_millis(10);
const GOODBYE_TIME: Duration = Duration::from_secs(1);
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

type Synced = Result<Vec<SyncTask<Arc<Stored>>>, Refusal>;

/// Returns when the agent hangs up, or `dismissal` gives a reason. The agent is told of any error.
pub async fn receive(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    store: &Arc<Store>,
    metrics: &ServerMetrics,
    dismissal: impl Future<Output = anyhow::Error>,
) -> Result<()> {
    let (mut link, mut visit) = (Link { stream, inbox: Inbox::default() }, None);
    let conversation = async {
        let admission = timeout(HANDSHAKE_TIME, admit(&mut link, store, peer));
        let node = Arc::new(admission.await.map_err(|_| anyhow!("no node key was proven in time"))??);
        let (presence, receiver, syncs) = (metrics.connect(&node), Receiver::default(), JoinSet::new());
        visit.insert(Visit { node, presence, receiver, syncs }).converse(&mut link).await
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
        refuse(link.stream, reason).await;
    }
    ended
}

/// Tells the other end why the connection ends.
pub async fn refuse(stream: impl AsyncRead + AsyncWrite + Unpin, reason: &str) {
    timeout(GOODBYE_TIME, Link { stream, inbox: Inbox::default() }.say_goodbye(reason)).await.ok();
    // Written is not yet sent, and hanging up would discard it.
    tokio::time::sleep(GOODBYE_TIME / 4).await;
}

/// Agents may share an SSH key and a name, so a folder belongs to whoever holds its node key.
async fn admit(
    link: &mut Link<impl AsyncRead + AsyncWrite + Unpin>,
    store: &Arc<Store>,
    peer: Peer,
) -> Result<NodeFolder> {
    let (challenge, mut outbox) = (random(), Vec::new());
    ToAgent::Hello { version: WIRE_VERSION, challenge }.write(&mut outbox);
    link.send(&mut outbox).await?;
    while !link.inbox.has_message().context(NOT_AN_AGENT)? {
        ensure!(link.read().await?, "it left before proving its node key");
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
        ToAgent::Signer { key }.write(&mut outbox);
        link.send(&mut outbox).await?;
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
    receiver: Receiver<Arc<Stored>>,
    syncs: JoinSet<Synced>,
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
            self.receiver.acknowledge();
            self.start_sync(false);
            link.send(&mut self.receiver.outbox).await?;
            tokio::select! {
                biased;
                Some(synced) = self.syncs.join_next() => self.receiver.synced(synced??),
                _ = tick.tick() => {
                    ensure!(heard.elapsed() < IDLE_LIMIT, "it has been silent for {IDLE_LIMIT:?}");
                    self.receiver.acknowledge_all();
                    self.start_sync(true);
                    self.presence.update(&self.node);
                }
                () = tokio::time::sleep_until(may_sync_at), if self.receiver.is_sync_wanted && self.syncs.is_empty() => {
                    may_sync_at = Instant::now() + LEAST_SYNC_INTERVAL;
                    self.start_sync(true);
                }
                more = link.read() => {
                    if !more? {
                        return Ok(());
                    }
                    heard = Instant::now();
                }
            }
        }
    }

    async fn take(&mut self, message: ToServer<'_>) -> Result<()> {
        match self.receiver.take(message)? {
            Some(StoreTask::Open { stream, name }) => {
                let (node, name) = (self.node.clone(), name.to_owned());
                let (stored, held) = spawn_blocking(move || node.open(&name)).await??;
                self.receiver.opened(stream, Arc::new(stored), held);
            }
            // Here, since the way to another thread and back takes longer than a write to the page cache.
            Some(StoreTask::Append { copy, bytes }) => {
                self.node.append(&copy, bytes)?;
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

    fn start_sync(&mut self, is_due: bool) {
        if self.syncs.is_empty() {
            let (node, tasks) = (self.node.clone(), self.receiver.start_sync(is_due));
            if is_due || !tasks.is_empty() {
                self.syncs.spawn_blocking(move || {
                    node.sync(tasks.iter().map(|task| (&*task.copy, task.is_whole)))?;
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
            move || node.sync(copies.iter().map(|copy| (&**copy, false))).and_then(|()| node.disconnect(&reason));
        if let Ok(Err(error)) = spawn_blocking(record).await {
            debug!("the end of the connection is not in the manifest: {error}");
        }
    }
}

struct Link<S> {
    stream: S,
    inbox: Inbox,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    /// Returns false at the end of the stream.
    async fn read(&mut self) -> std::io::Result<bool> {
        Ok(self.stream.read_buf(self.inbox.buffer()).await? > 0)
    }

    async fn send(&mut self, outbox: &mut Vec<u8>) -> Result<()> {
        if !outbox.is_empty() {
            let sending = async { self.stream.write_all(outbox).await.and(self.stream.flush().await) };
            timeout(HANDSHAKE_TIME, sending).await.map_err(|_| anyhow!("it does not read our answers"))??;
            outbox.clear();
        }
        Ok(())
    }

    async fn say_goodbye(&mut self, reason: &str) -> std::io::Result<u64> {
        let mut refusal = Vec::new();
        ToAgent::Refused { reason }.write(&mut refusal);
        // What the agent is still sending is read meanwhile, or it could block our last words.
        let (mut incoming, mut outgoing) = tokio::io::split(&mut self.stream);
        let mut sink = tokio::io::sink();
        let last_words = async { outgoing.write_all(&refusal).await.and(outgoing.flush().await) };
        tokio::try_join!(last_words, tokio::io::copy(&mut incoming, &mut sink)).map(|((), ignored)| ignored)
    }
}
