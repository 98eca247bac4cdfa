//! Does the reading, writing and waiting for one connection's [`Sender`].

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ring::signature::{Ed25519KeyPair, KeyPair};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use crate::agent::vitals::Vitals;
use crate::proto::ship::{SendTask, Sender};
use crate::proto::wire::{Inbox, MAX_DATA_BYTES, ToAgent, ToServer, WIRE_VERSION, join_statement};
use crate::ssh::client::Connection;
use crate::store::segment_file::{digest_of, hash_start};
use crate::store::spool::{Change, Spool};

const NOT_A_RECEIVER: &str = "the other end is not a winseal receiver";
const CLOSED: &str = "the server closed the connection";
/// How often to look for silence when nothing else happens.
const SILENCE_CHECK: Duration = Duration::from_secs(3);
/// On a link that cannot keep up, the window is sampled from no more blocks than this.
const MAX_TIMED_BLOCKS: usize = 4096;

pub struct Session {
    connection: Connection,
    inbox: Inbox,
}

struct Replication<'a> {
    sender: Sender,
    spool: &'a Spool,
    vitals: &'a Vitals,
    began: Instant,
    files: HashMap<String, Arc<File>>,
    comparisons: JoinSet<std::io::Result<(u32, bool)>>,
    /// Blocks that the server has yet to receive.
    timed: VecDeque<Change>,
    chunk: Vec<u8>,
}

impl Session {
    pub async fn join(mut connection: Connection, host: &str, node_key: &Ed25519KeyPair) -> Result<Self> {
        let (mut inbox, version, challenge) = hello(&mut connection).await?;
        let mut outbox = Vec::new();
        ToServer::Join {
            version: version.min(WIRE_VERSION),
            host,
            node_key: node_key.public_key().as_ref().try_into()?,
            signature: node_key.sign(&join_statement(&challenge, host)).as_ref().try_into()?,
        }
        .write(&mut outbox);
        connection.stream.write_all(&outbox).await?;
        ensure!(wait_for_message(&mut connection.stream, &mut inbox).await? == ToAgent::Welcome, NOT_A_RECEIVER);
        Ok(Self { connection, inbox })
    }

    /// Sends and listens at once: acknowledgements that nobody reads would stall the connection.
    pub async fn replicate(mut self, spool: &Spool, vitals: &Vitals) -> Result<Infallible> {
        vitals.set_link_error(None);
        let (mut incoming, mut outgoing) = tokio::io::split(&mut self.connection.stream);
        let (files, comparisons, timed) = Default::default();
        let (sender, chunk) = (Sender::new(spool.start_shipping()), vec![0; MAX_DATA_BYTES]);
        let mut work = Replication { sender, spool, vitals, began: Instant::now(), files, comparisons, timed, chunk };
        let mut tick = interval(SILENCE_CHECK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A write that was interrupted must be offered the same bytes again.
        let (mut writing, mut written) = (Vec::new(), 0);
        loop {
            while let Some(message) = next_message(&mut self.inbox)? {
                work.sender.hear(message, work.began.elapsed())?;
            }
            work.do_tasks(written == writing.len())?;
            if written == writing.len() {
                writing.clear();
                written = 0;
                std::mem::swap(&mut writing, &mut work.sender.outbox);
            }
            tokio::select! {
                biased;
                read = incoming.read_buf(self.inbox.buffer()) => {
                    ensure!(read? > 0, CLOSED);
                    vitals.acknowledged();
                }
                () = spool.changed.notified() => work.take_changes(),
                Some(compared) = work.comparisons.join_next() => {
                    let (stream, is_start) = compared?.context("cannot read a segment")?;
                    work.sender.compared(stream, is_start)?;
                }
                wrote = outgoing.write(&writing[written..]), if !writing.is_empty() => written += wrote?,
                _ = tick.tick() => {}
            }
        }
    }
}

impl Replication<'_> {
    fn take_changes(&mut self) {
        for change in self.spool.take_changes() {
            self.sender.update(change.segment.clone());
            if change.sealed_at.is_some() && self.timed.len() < MAX_TIMED_BLOCKS {
                self.timed.push_back(change);
            }
        }
    }

    fn do_tasks(&mut self, may_send: bool) -> Result<()> {
        let now = self.began.elapsed();
        while let Some(task) = self.sender.next_task(now, may_send && self.sender.outbox.len() < MAX_DATA_BYTES)? {
            match task {
                SendTask::Read { stream, name, offset, len } => {
                    if let Some(file) = self.file(stream, &name)? {
                        let bytes = &mut self.chunk[..len];
                        file.read_exact_at(bytes, offset).with_context(|| format!("cannot read {name}"))?;
                        ToServer::Append { stream, offset, bytes }.write(&mut self.sender.outbox);
                    }
                }
                SendTask::Compare { stream, name, len, digest } => {
                    if let Some(file) = self.file(stream, &name)? {
                        self.comparisons
                            .spawn_blocking(move || Ok((stream, digest_of(hash_start(&file, len)?) == digest)));
                    }
                }
                SendTask::Received { name, len } => self.timed.retain(|block| {
                    let has_arrived = block.segment.name == name && block.segment.len <= len;
                    block
                        .sealed_at
                        .filter(|_| has_arrived)
                        .into_iter()
                        .for_each(|time| self.vitals.observe_window(time));
                    !has_arrived
                }),
                SendTask::Shipped(name) => {
                    self.files.remove(&name);
                    self.timed.retain(|block| block.segment.name != name);
                    self.spool.mark_shipped(&name);
                }
                SendTask::Diverged(name) => {
                    warn!("the server's {name} is not the start of this host's copy; both will be kept")
                }
                SendTask::Rotate => self.spool.request_rotation(),
            }
        }
        Ok(())
    }

    /// `None`, and the sender forgets it, if somebody has removed the segment.
    fn file(&mut self, stream: u32, name: &str) -> Result<Option<Arc<File>>> {
        if !self.files.contains_key(name) {
            match self.spool.open_segment(name) {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) && self.spool.forget(name) => {
                    warn!("{name} was removed before it was shipped");
                    self.sender.forget(stream);
                }
                file => drop(self.files.insert(name.to_owned(), Arc::new(file?))),
            }
        }
        Ok(self.files.get(name).cloned())
    }
}

/// Returns the server's version and challenge.
pub async fn hello(connection: &mut Connection) -> Result<(Inbox, u16, [u8; 32])> {
    let mut inbox = Inbox::default();
    inbox.buffer().append(&mut connection.first_bytes);
    match wait_for_message(&mut connection.stream, &mut inbox).await? {
        ToAgent::Hello { version, challenge } => Ok((inbox, version, challenge)),
        _ => bail!(NOT_A_RECEIVER),
    }
}

async fn wait_for_message<'a>(incoming: &mut (impl AsyncRead + Unpin), inbox: &'a mut Inbox) -> Result<ToAgent<'a>> {
    while !inbox.has_message().context(NOT_A_RECEIVER)? {
        ensure!(incoming.read_buf(inbox.buffer()).await? > 0, CLOSED);
    }
    next_message(inbox)?.context(NOT_A_RECEIVER)
}

fn next_message(inbox: &mut Inbox) -> Result<Option<ToAgent<'_>>> {
    match inbox.next_message().and_then(|message| message.map(ToAgent::parse).transpose()).context(NOT_A_RECEIVER)? {
        Some(ToAgent::Refused { reason }) => bail!("the server refused: {reason}"),
        message => Ok(message),
    }
}
