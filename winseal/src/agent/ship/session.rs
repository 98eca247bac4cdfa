//! Replicates the spool over one connection, byte for byte and oldest first.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ring::signature::{Ed25519KeyPair, KeyPair};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tracing::warn;

use crate::proto::Digest;
use crate::proto::segment::EXTENSION;
use crate::proto::wire::{Inbox, MAX_DATA_BYTES, MAX_OPEN_STREAMS, ToAgent, ToServer, WIRE_VERSION, join_statement};
use crate::ssh::client::Connection;
use crate::store::spool::{Spool, Spooled};
use crate::store::vault::digest_of_start;

/// A server that owes an answer and says nothing for this long is taken for gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// How many differing copies of one segment a server may come to hold.
const MAX_COPIES: u32 = 16;
const NOT_A_RECEIVER: &str = "the other end is not a winseal receiver";

pub struct Session {
    connection: Connection,
    inbox: Inbox,
}

/// What the sending half waits to hear from the listening half.
#[derive(Default)]
struct Expected {
    /// Since when an answer has been owed with nothing heard.
    silent_since: Option<Instant>,
    /// How many `Append`s have no `Received` yet.
    receipts: u64,
    /// The stream whose `Have` the sender is waiting for.
    have: Option<u32>,
    /// By stream, the name and final length of the segments that were closed.
    durable: HashMap<u32, (String, u64)>,
}

impl Session {
    pub async fn join(mut connection: Connection, host: &str, node_key: &Ed25519KeyPair) -> Result<Self> {
        let mut inbox = Inbox::default();
        let (version, challenge) = hello(&mut connection, &mut inbox).await?;
        let mut outbox = Vec::new();
        ToServer::Join {
            version: version.min(WIRE_VERSION),
            host,
            node_key: node_key.public_key().as_ref().try_into()?,
            signature: node_key.sign(&join_statement(&challenge, host)).as_ref().try_into()?,
        }
        .write(&mut outbox);
        connection.stream.write_all(&outbox).await?;
        ensure!(next_message(&mut connection.stream, &mut inbox).await? == ToAgent::Welcome, NOT_A_RECEIVER);
        Ok(Self { connection, inbox })
    }

    /// Sends and listens at once: acknowledgements that nobody reads would stall the connection.
    pub async fn replicate(mut self, spool: &Spool) -> Result<Infallible> {
        let (incoming, outgoing) = tokio::io::split(&mut self.connection.stream);
        let (expected, (answer, answers)) = (Mutex::default(), mpsc::unbounded_channel());
        let mut sender = Sender {
            outgoing,
            spool,
            expected: &expected,
            answers,
            outbox: Vec::new(),
            streams: HashMap::new(),
            last_stream: 0,
        };
        tokio::select! {
            biased;
            failed = listen(incoming, &mut self.inbox, spool, &expected, answer) => failed,
            failed = sender.run() => failed,
            failed = watch_silence(&expected) => failed,
        }
    }
}

/// Returns the server's version and challenge.
pub async fn hello(connection: &mut Connection, inbox: &mut Inbox) -> Result<(u16, [u8; 32])> {
    match next_message(&mut connection.stream, inbox).await? {
        ToAgent::Hello { version, challenge } => Ok((version, challenge)),
        _ => bail!(NOT_A_RECEIVER),
    }
}

async fn next_message<'a>(incoming: &mut (impl AsyncRead + Unpin), inbox: &'a mut Inbox) -> Result<ToAgent<'a>> {
    while !inbox.has_message().context(NOT_A_RECEIVER)? {
        ensure!(incoming.read_buf(inbox.buffer()).await? > 0, "the server closed the connection");
    }
    match ToAgent::parse(inbox.next_message()?.unwrap_or_default()).context(NOT_A_RECEIVER)? {
        ToAgent::Refused { reason } => bail!("the server refused: {reason}"),
        message => Ok(message),
    }
}

async fn listen(
    mut incoming: impl AsyncRead + Unpin,
    inbox: &mut Inbox,
    spool: &Spool,
    expected: &Mutex<Expected>,
    answer: mpsc::UnboundedSender<(u64, Digest)>,
) -> Result<Infallible> {
    loop {
        let message = next_message(&mut incoming, inbox).await?;
        let mut expected = lock(expected);
        match message {
            ToAgent::Have { stream, len, digest } if expected.have == Some(stream) => {
                expected.have = None;
                answer.send((len, digest))?;
            }
            ToAgent::Received { .. } => expected.receipts = expected.receipts.saturating_sub(1),
            ToAgent::Durable { stream, len }
                if expected.durable.get(&stream).is_some_and(|(_, whole)| len >= *whole) =>
            {
                expected.durable.remove(&stream).iter().for_each(|(name, _)| spool.mark_shipped(name));
            }
            _ => {}
        }
        let owes_more = expected.receipts > 0 || expected.have.is_some() || !expected.durable.is_empty();
        expected.silent_since = owes_more.then(Instant::now);
    }
}

/// Heartbeats make the sender write each second, so this notices a dead link even on an idle host.
async fn watch_silence(expected: &Mutex<Expected>) -> Result<Infallible> {
    loop {
        tokio::time::sleep(SILENCE_LIMIT / 5).await;
        let silent_since = lock(expected).silent_since;
        ensure!(
            silent_since.is_none_or(|since| since.elapsed() < SILENCE_LIMIT),
            "the server has been silent for {SILENCE_LIMIT:?}"
        );
    }
}

fn lock(expected: &Mutex<Expected>) -> MutexGuard<'_, Expected> {
    expected.lock().expect("no holder panics")
}

struct Sender<'a, W> {
    outgoing: W,
    spool: &'a Spool,
    expected: &'a Mutex<Expected>,
    answers: mpsc::UnboundedReceiver<(u64, Digest)>,
    outbox: Vec<u8>,
    /// By local name. `None` once the segment is closed.
    streams: HashMap<String, Option<Stream>>,
    last_stream: u32,
}

struct Stream {
    id: u32,
    file: Arc<File>,
    sent: u64,
}

impl<W: AsyncWrite + Unpin> Sender<'_, W> {
    async fn run(&mut self) -> Result<Infallible> {
        let mut waiting = self.spool.watch();
        // The server cannot have seen a segment that is younger than this connection.
        let older: Vec<String> = waiting.borrow().iter().map(|segment| segment.name.clone()).collect();
        let mut chunk = vec![0; MAX_DATA_BYTES];
        loop {
            let next = self.pick(&waiting.borrow_and_update());
            match next {
                None => {
                    self.send().await?;
                    waiting.changed().await?;
                }
                Some(segment) if !self.streams.contains_key(&segment.name) => {
                    self.open(&segment, older.contains(&segment.name)).await?
                }
                Some(segment) => self.advance(&segment, &mut chunk).await?,
            }
        }
    }

    /// The oldest segment for which there is something to do.
    fn pick(&mut self, waiting: &[Spooled]) -> Option<Spooled> {
        self.streams.retain(|name, stream| stream.is_some() || waiting.iter().any(|segment| segment.name == *name));
        let may_open = self.streams.values().flatten().count() < MAX_OPEN_STREAMS;
        let has_work = |segment: &&Spooled| match self.streams.get(&segment.name) {
            None => may_open,
            Some(stream) => stream.as_ref().is_some_and(|stream| stream.sent < segment.len || segment.is_final),
        };
        waiting.iter().find(has_work).cloned()
    }

    /// Finds where to resume. If the server's copy differs, both are kept: ours goes under a new name.
    async fn open(&mut self, segment: &Spooled, server_may_have_it: bool) -> Result<()> {
        let file = match self.spool.open_segment(&segment.name) {
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) && segment.is_final => {
                warn!("{} was removed before it was shipped", segment.name);
                self.spool.forget(&segment.name);
                return Ok(());
            }
            file => Arc::new(file?),
        };
        for copy in 0..MAX_COPIES {
            let name = match copy {
                0 => segment.name.clone(),
                _ => format!("{}{copy}.{EXTENSION}", segment.name.trim_end_matches(EXTENSION)),
            };
            self.last_stream += 1;
            let id = self.last_stream;
            ToServer::Open { stream: id, name: &name }.write(&mut self.outbox);
            let held = if server_may_have_it { self.common_start(id, &file, segment.len).await? } else { Some(0) };
            if let Some(sent) = held {
                self.streams.insert(segment.name.clone(), Some(Stream { id, file, sent }));
                return Ok(());
            }
            warn!("the server's {name} is not the start of this host's copy; both will be kept");
            ToServer::Close { stream: id }.write(&mut self.outbox);
        }
        bail!("the server holds {MAX_COPIES} other copies of {}", segment.name)
    }

    /// The length of the server's copy, if it is the start of ours.
    async fn common_start(&mut self, stream: u32, file: &Arc<File>, our_len: u64) -> Result<Option<u64>> {
        lock(self.expected).have = Some(stream);
        self.send().await?;
        let (len, digest) = self.answers.recv().await.context("the connection ended")?;
        let file = file.clone();
        let is_start = len <= our_len && spawn_blocking(move || digest_of_start(&file, len)).await?? == digest;
        Ok(is_start.then_some(len))
    }

    async fn advance(&mut self, segment: &Spooled, chunk: &mut [u8]) -> Result<()> {
        let entry = self.streams.get_mut(&segment.name).expect("it is open");
        let stream = entry.as_mut().expect("it is not closed");
        if stream.sent < segment.len {
            let bytes = &mut chunk[..(segment.len - stream.sent).min(MAX_DATA_BYTES as u64) as usize];
            stream.file.read_exact_at(bytes, stream.sent).with_context(|| format!("cannot read {}", segment.name))?;
            ToServer::Append { stream: stream.id, offset: stream.sent, bytes }.write(&mut self.outbox);
            stream.sent += bytes.len() as u64;
            lock(self.expected).receipts += 1;
        } else {
            ToServer::Close { stream: stream.id }.write(&mut self.outbox);
            lock(self.expected).durable.insert(stream.id, (segment.name.clone(), segment.len));
            *entry = None;
        }
        self.send().await
    }

    async fn send(&mut self) -> Result<()> {
        if !self.outbox.is_empty() {
            lock(self.expected).silent_since.get_or_insert_with(Instant::now);
            self.outgoing.write_all(&self.outbox).await?;
            self.outbox.clear();
        }
        Ok(())
    }
}
