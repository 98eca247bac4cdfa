//! The server's end of a channel to an agent. It goes on reading while its answers wait.
//!
//! SSH sends no answer while it renews its keys, and the agent's reply to that comes after all that is on its way.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use crate::wire::message::{Inbox, ToAgent};

/// With more than this waiting, nothing more is read.
const MAX_WAITING_BYTES: usize = 64 << 10;
const GOODBYE_TIME: Duration = Duration::from_secs(1);

pub struct Link<S> {
    stream: S,
    pub inbox: Inbox,
    /// Only ever add to it: a write that waits has already taken its start.
    pub outbox: Vec<u8>,
    needs_flush: bool,
    /// Since when answers have waited.
    pub blocked_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Read,
    /// The answers that had to wait have gone.
    Unblocked,
    Ended,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, inbox: Inbox::default(), outbox: Vec::new(), needs_flush: false, blocked_since: None }
    }

    /// Sends and reads. It can be cancelled.
    pub async fn exchange(&mut self) -> io::Result<Progress> {
        std::future::poll_fn(|context| {
            match self.poll_send(context)? {
                Poll::Ready(()) if self.blocked_since.take().is_some() => return Poll::Ready(Ok(Progress::Unblocked)),
                Poll::Ready(()) => {}
                Poll::Pending => _ = self.blocked_since.get_or_insert_with(Instant::now),
            }
            if self.outbox.len() > MAX_WAITING_BYTES {
                return Poll::Pending;
            }
            let len = ready!(std::pin::pin!(self.stream.read_buf(self.inbox.buffer())).poll(context))?;
            Poll::Ready(Ok(if len > 0 { Progress::Read } else { Progress::Ended }))
        })
        .await
    }

    /// Tells the other end why the connection ends.
    pub async fn refuse(mut self, reason: &str) {
        ToAgent::Refused { reason }.write(&mut self.outbox);
        // What the agent is still sending is read meanwhile, or it could block our last words.
        let ((mut incoming, mut outgoing), mut sink) = (tokio::io::split(&mut self.stream), tokio::io::sink());
        let last_words = async { outgoing.write_all(&self.outbox).await.and(outgoing.flush().await) };
        timeout(GOODBYE_TIME, async { tokio::try_join!(last_words, tokio::io::copy(&mut incoming, &mut sink)) })
            .await
            .ok();
        // Written is not yet sent, and hanging up would discard it.
        tokio::time::sleep(GOODBYE_TIME / 4).await;
    }

    fn poll_send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.outbox.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.outbox))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => drop(self.outbox.drain(..len)),
            }
            self.needs_flush = true;
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}
