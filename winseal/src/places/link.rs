//! Carries a reader's questions to a server. After a break, it connects again and repeats those that are open.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tracing::warn;
use winseal_format::text::printable;

use crate::ssh::client::{self, Client};
use crate::wire::message::{Inbox, ToAgent};
use crate::wire::reading::{Answer, Question, READING_COMMAND};

const CONNECT_TIME: Duration = Duration::from_secs(20);
/// The first look at a large store takes the server a while.
const ANSWER_TIME: Duration = Duration::from_secs(300);
const TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const NOT_A_SERVER: &str = "the other end is not `winseal serve` or `winseal send`";

pub struct Link {
    questions: mpsc::UnboundedSender<Asked>,
    /// Once it is set, an outage is waited out until the flag is.
    pub stop_flag: Arc<std::sync::OnceLock<&'static AtomicBool>>,
}

struct Asked {
    question: Vec<u8>,
    most: usize,
    answer: oneshot::Sender<io::Result<Vec<u8>>>,
}

struct Caller {
    client: Client,
    questions: mpsc::UnboundedReceiver<Asked>,
    stop_flag: Arc<std::sync::OnceLock<&'static AtomicBool>>,
    open: VecDeque<Asked>,
    failures: u32,
    has_connected: bool,
}

impl Link {
    /// It connects when the first question comes.
    pub fn start(client: Client) -> io::Result<Self> {
        let (asking, questions) = mpsc::unbounded_channel();
        let link = Self { questions: asking, stop_flag: Arc::default() };
        let (stop_flag, open) = (link.stop_flag.clone(), VecDeque::new());
        let caller = Caller { client, questions, stop_flag, open, failures: 0, has_connected: false };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("ssh".into()).spawn(move || runtime.block_on(caller.run()))?;
        Ok(link)
    }

    /// Returns what waits for the answer, which may have `most` bytes.
    pub fn ask(&self, question: Question, most: usize) -> impl FnOnce() -> io::Result<Vec<u8>> + use<> {
        let ((answer, answered), mut bytes) = (oneshot::channel(), Vec::new());
        question.write(&mut bytes);
        self.questions.send(Asked { question: bytes, most, answer }).ok();
        || answered.blocking_recv().map_err(io::Error::other)?
    }
}

impl Caller {
    async fn run(mut self) {
        while let Some(asked) = self.questions.recv().await {
            self.open.push_back(asked);
            while !self.open.is_empty() {
                let Err(error) = self.converse().await;
                self.recover(&error).await;
            }
        }
    }

    /// Pauses before the next try, or fails the open questions.
    async fn recover(&mut self, error: &anyhow::Error) {
        let reason = printable(&format!("cannot read from {}: {error:#}", self.client.remote));
        let is_stopping = self.stop_flag.get().map(|flag| flag.load(Ordering::Relaxed));
        let is_hopeless = error.downcast_ref().is_some_and(client::Error::is_misconfiguration) || !self.has_connected;
        self.failures += 1;
        if is_hopeless || is_stopping.unwrap_or(self.failures > TRIES) {
            let kind = if is_stopping == Some(true) { ErrorKind::Interrupted } else { ErrorKind::Other };
            let waiting = std::iter::from_fn(|| self.questions.try_recv().ok());
            let all = self.open.drain(..).chain(waiting);
            all.for_each(|asked| drop(asked.answer.send(Err(io::Error::new(kind, reason.clone())))));
        } else if !self.open.is_empty() {
            if self.failures == 1 {
                warn!("{reason}; connecting again");
            }
            sleep(LONGEST_PAUSE.min(FIRST_PAUSE * self.failures.min(10).pow(2))).await;
        }
    }

    async fn converse(&mut self) -> Result<Infallible> {
        let connection = timeout(CONNECT_TIME, self.client.connect(READING_COMMAND)).await;
        let mut connection = connection.map_err(|_| anyhow!("no answer within {CONNECT_TIME:?}"))??;
        let (mut inbox, mut answer) = (Inbox::default(), Vec::new());
        inbox.buffer().append(&mut connection.first_bytes);
        let mut outbox: VecDeque<u8> = self.open.iter().flat_map(|asked| &asked.question).copied().collect();
        let (mut incoming, mut outgoing) = tokio::io::split(&mut connection.stream);
        loop {
            while let Some(message) = inbox.next_message().context(NOT_A_SERVER)? {
                self.take(message, &mut answer)?;
            }
            tokio::select! {
                asked = self.questions.recv() => {
                    let asked = asked.context("the reader has ended").inspect_err(|_| self.open.clear())?;
                    outbox.extend(&asked.question);
                    self.open.push_back(asked);
                }
                () = sleep(ANSWER_TIME), if !self.open.is_empty() => bail!("no answer within {ANSWER_TIME:?}"),
                written = outgoing.write(outbox.as_slices().0), if !outbox.is_empty() => drop(outbox.drain(..written?)),
                read = incoming.read_buf(inbox.buffer()) => ensure!(read? > 0, "the server hung up"),
            }
        }
    }

    fn take(&mut self, message: &[u8], answer: &mut Vec<u8>) -> Result<()> {
        let outcome = match (Answer::parse(message), ToAgent::parse(message), self.open.front()) {
            (Ok(Answer::Hello { .. }), ..) => {
                self.has_connected = true;
                return Ok(());
            }
            (Ok(Answer::Data(bytes)), _, Some(asked)) if answer.len() + bytes.len() <= asked.most => {
                answer.extend_from_slice(bytes);
                return Ok(());
            }
            (Ok(Answer::Done), ..) => Ok(std::mem::take(answer)),
            (Ok(Answer::Failed { is_absent, reason }), ..) => {
                answer.clear();
                Err(io::Error::new(if is_absent { ErrorKind::NotFound } else { ErrorKind::Other }, printable(reason)))
            }
            (_, Ok(ToAgent::Refused { reason }), _) => bail!("the server refused: {reason}"),
            (_, Ok(ToAgent::Hello { .. }), _) => bail!("it takes this key for an agent's, which cannot read"),
            _ => bail!(NOT_A_SERVER),
        };
        self.open.pop_front().context(NOT_A_SERVER)?.answer.send(outcome).ok();
        self.failures = 0;
        Ok(())
    }
}
