//! Carries the bytes between a reader's channel and the thread that answers it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::io::SyncIoBridge;

use crate::server::send::{Watches, send};

/// Questions are read while an answer goes out, since SSH sends nothing while it cannot deliver them.
const WAITING_QUESTION_BYTES: usize = 2 << 20;
const WAITING_ANSWER_BYTES: usize = 256 << 10;
const STALL_LIMIT: Duration = Duration::from_secs(120);

/// The thread keeps a slow disk and a slow reader from holding up an agent. It ends when this does.
pub async fn serve_reader(stream: impl AsyncRead + AsyncWrite, store: PathBuf, watches: Arc<Watches>) -> Result<()> {
    let ((mut incoming, mut outgoing), (ended, end)) = (tokio::io::split(stream), oneshot::channel());
    let ((mut questions, input), (output, mut answers)) =
        (duplex(WAITING_QUESTION_BYTES), duplex(WAITING_ANSWER_BYTES));
    let (input, output) = (SyncIoBridge::new(input), SyncIoBridge::new(output));
    std::thread::Builder::new()
        .name("reader".into())
        .spawn(move || ended.send(send(&store, &watches, input, output)))?;
    let answering = async {
        let mut bytes = Vec::with_capacity(WAITING_ANSWER_BYTES);
        while answers.read_buf(&mut bytes).await? > 0 {
            timeout(STALL_LIMIT, outgoing.write_all(&bytes))
                .await
                .map_err(|_| anyhow!("it does not read our answers"))??;
            bytes.clear();
        }
        end.await?
    };
    tokio::select! {
        biased;
        answered = answering => answered,
        asked = tokio::io::copy(&mut incoming, &mut questions) => Ok(asked.map(drop)?),
    }
}
