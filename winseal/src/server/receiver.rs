//! One agent's conversation with the server, over any stream of bytes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::signature::{ED25519, UnparsedPublicKey};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::info;

use crate::kernel::secret::random;
use crate::proto::wire::{Inbox, MAX_OPEN_STREAMS, ToAgent, ToServer, WIRE_VERSION, join_statement};
use crate::server::HANDSHAKE_TIME;
use crate::store;
use crate::store::vault::{NodeFolder, Refusal, Stored, Vault};

const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const GOODBYE_TIME: Duration = Duration::from_secs(1);
const NOT_AN_AGENT: &str = "that is not a message of the winseal protocol";

/// Returns when the agent hangs up. After an error, the agent is told the reason.
pub async fn receive(stream: impl AsyncRead + AsyncWrite + Unpin, vault: &Vault) -> Result<()> {
    let mut link = Link { stream, inbox: Inbox::default(), outbox: Vec::new() };
    let ended = converse(&mut link, vault).await;
    if let Err(error) = &ended {
        ToAgent::Refused { reason: &reason_for_agent(error) }.write(&mut link.outbox);
        timeout(GOODBYE_TIME, link.say_goodbye()).await.ok();
        // Written is not yet sent, and hanging up would discard it.
        tokio::time::sleep(GOODBYE_TIME / 4).await;
    }
    ended
}

async fn converse(link: &mut Link<impl AsyncRead + AsyncWrite + Unpin>, vault: &Vault) -> Result<()> {
    let folder =
        timeout(HANDSHAKE_TIME, admit(link, vault)).await.map_err(|_| anyhow!("no node key was proven in time"))??;
    let mut receiver = Receiver { folder, streams: HashMap::new(), syncs: JoinSet::new() };
    let mut tick = interval(SYNC_INTERVAL);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        while let Some(message) = link.inbox.next_message().context(NOT_AN_AGENT)? {
            receiver.take(ToServer::parse(message).context(NOT_AN_AGENT)?, &mut link.outbox).await?;
        }
        link.send().await?;
        tokio::select! {
            more = link.read() => if !more? {
                return Ok(());
            },
            _ = tick.tick() => receiver.sync_changed(),
            Some(synced) = receiver.syncs.join_next() => synced??.write(&mut link.outbox),
        }
    }
}

/// Agents may share an SSH key and a name, so a folder belongs to whoever holds its node key.
async fn admit(link: &mut Link<impl AsyncRead + AsyncWrite + Unpin>, vault: &Vault) -> Result<NodeFolder> {
    let challenge = random();
    ToAgent::Hello { version: WIRE_VERSION, challenge }.write(&mut link.outbox);
    link.send().await?;
    while !link.inbox.has_message().context(NOT_AN_AGENT)? {
        ensure!(link.read().await?, "it left before proving its node key");
    }
    let message = link.inbox.next_message()?.unwrap_or_default();
    let Ok(ToServer::Join { version, host, node_key, signature }) = ToServer::parse(message) else {
        bail!(NOT_AN_AGENT);
    };
    ensure!(
        version == WIRE_VERSION,
        "this server speaks version {WIRE_VERSION} of the protocol, not {version}; upgrade it"
    );
    let proof = UnparsedPublicKey::new(&ED25519, &node_key).verify(&join_statement(&challenge, host), &signature);
    ensure!(proof.is_ok(), "the proof of the node key is wrong");

    let (vault, name) = (vault.clone(), host.to_owned());
    let folder = spawn_blocking(move || vault.node(&name, &node_key)).await??;
    info!("receiving from {host}");
    ToAgent::Welcome.write(&mut link.outbox);
    Ok(folder)
}

/// The server's paths are none of an agent's business.
fn reason_for_agent(error: &anyhow::Error) -> String {
    let store_error = match error.downcast_ref() {
        Some(Refusal::Store(error)) => Some(error),
        _ => error.downcast_ref::<store::Error>(),
    };
    match store_error {
        Some(error) if error.is_disk_full() => "the server's disk is full".to_owned(),
        Some(_) => "the server cannot write to its store; see its log".to_owned(),
        None => error.to_string(),
    }
}

struct Link<S> {
    stream: S,
    inbox: Inbox,
    outbox: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    /// Returns false at the end of the stream.
    async fn read(&mut self) -> std::io::Result<bool> {
        Ok(self.stream.read_buf(self.inbox.buffer()).await? > 0)
    }

    async fn send(&mut self) -> std::io::Result<()> {
        if !self.outbox.is_empty() {
            self.stream.write_all(&self.outbox).await?;
            self.stream.flush().await?;
            self.outbox.clear();
        }
        Ok(())
    }

    async fn say_goodbye(&mut self) -> std::io::Result<u64> {
        // What the agent is still sending is read meanwhile, or it could block our last words.
        let (mut incoming, mut outgoing) = tokio::io::split(&mut self.stream);
        let mut sink = tokio::io::sink();
        let last_words = async { outgoing.write_all(&self.outbox).await.and(outgoing.flush().await) };
        tokio::try_join!(last_words, tokio::io::copy(&mut incoming, &mut sink)).map(|((), ignored)| ignored)
    }
}

struct Receiver {
    folder: NodeFolder,
    streams: HashMap<u32, Stream>,
    syncs: JoinSet<Result<ToAgent<'static>, store::Error>>,
}

struct Stream {
    stored: Arc<Stored>,
    has_changed: bool,
}

impl Receiver {
    async fn take(&mut self, message: ToServer<'_>, outbox: &mut Vec<u8>) -> Result<()> {
        match message {
            ToServer::Join { .. } => bail!("an agent joins once"),
            ToServer::Open { stream, name } => {
                ensure!(
                    self.streams.len() < MAX_OPEN_STREAMS,
                    "at most {MAX_OPEN_STREAMS} segments can be open at once"
                );
                ensure!(!self.streams.contains_key(&stream), "stream {stream} is open already");
                let stored = Arc::new(self.folder.segment(name)?);
                self.streams.insert(stream, Stream { stored: stored.clone(), has_changed: false });
                let (len, digest) = spawn_blocking(move || stored.fingerprint()).await??;
                ToAgent::Have { stream, len, digest }.write(outbox);
            }
            ToServer::Append { stream, offset, bytes } => {
                let open = self.streams.get_mut(&stream).with_context(|| format!("stream {stream} is not open"))?;
                open.stored.append(offset, bytes)?;
                open.has_changed = true;
                ToAgent::Received { stream, len: offset + bytes.len() as u64 }.write(outbox);
            }
            ToServer::Close { stream } => {
                let closed = self.streams.remove(&stream).with_context(|| format!("stream {stream} is not open"))?;
                if self.syncs.len() >= MAX_OPEN_STREAMS
                    && let Some(synced) = self.syncs.join_next().await
                {
                    synced??.write(outbox);
                }
                start_sync(&mut self.syncs, stream, closed.stored);
            }
        }
        Ok(())
    }

    fn sync_changed(&mut self) {
        if !self.syncs.is_empty() {
            return;
        }
        for (stream, open) in &mut self.streams {
            if std::mem::take(&mut open.has_changed) {
                start_sync(&mut self.syncs, *stream, open.stored.clone());
            }
        }
    }
}

fn start_sync(syncs: &mut JoinSet<Result<ToAgent<'static>, store::Error>>, stream: u32, stored: Arc<Stored>) {
    syncs.spawn_blocking(move || Ok(ToAgent::Durable { stream, len: stored.sync()? }));
}
