//! The front behind OpenSSH: one connection, on stdin and stdout.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;

use crate::files::text_file;
use crate::server::metrics::ServerMetrics;
use crate::server::receive::connection::{Peer, receive};
use crate::server::receive::link::Link;
use crate::server::send::{Watches, send};
use crate::server::store::refusal::Refusal;
use crate::server::store::root::Store;
use crate::ssh::manifest_key::login_in;
use crate::wire::message::MAX_OPEN_STREAMS;
use tokio::sync::Semaphore;

const REVOCATION_CHECK: Duration = Duration::from_secs(2);

pub async fn receive_on_stdio(store: Arc<Store>, authorized_keys: Option<&Path>, most_for_a_key: u32) -> Result<()> {
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let auth_info = std::env::var_os("SSH_USER_AUTH").and_then(|path| std::fs::read_to_string(path).ok());
    let peer = Peer {
        address: connection.split(' ').take(2).collect::<Vec<_>>().join(" port "),
        login: auth_info.as_deref().and_then(login_in).unwrap_or_default(),
    };
    let (input, output) = stdio();
    let stream = tokio::io::join(input, output);
    match store.take_place(&peer.login, most_for_a_key) {
        Err(refusal @ Refusal::TooManyConnections(_)) => {
            Link::new(stream).refuse(&refusal.to_string()).await;
            Err(refusal.into())
        }
        // If the place cannot be recorded, as on a full disk, the agent is told what ails the store.
        _place => {
            let (metrics, descriptors) = (ServerMetrics::new(&store.path), Semaphore::new(MAX_OPEN_STREAMS).into());
            receive(stream, peer, &store, &metrics, descriptors, dismissal(authorized_keys)).await
        }
    }
}

pub async fn send_on_stdio(store: PathBuf, authorized_keys: Option<&Path>) -> Result<()> {
    // Rust's own stdout would look for the ends of lines.
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    tokio::select! {
        sent = tokio::task::spawn_blocking(move || send(&store, &Watches::default(), io::stdin(), output)) => sent?,
        reason = dismissal(authorized_keys) => Err(reason),
    }
}

async fn dismissal(authorized_keys: Option<&Path>) -> anyhow::Error {
    match authorized_keys.and_then(|path| Some((path, lines_of(path)?))) {
        Some((path, lines)) => watch_for_removal(path, lines).await,
        None => std::future::pending().await,
    }
    anyhow!("a key was removed from authorized_keys, so every agent must log in again")
}

/// sshd gives pipes, which need no thread in between.
fn stdio() -> (Box<dyn AsyncRead + Unpin>, Box<dyn AsyncWrite + Unpin>) {
    let own = |fd: BorrowedFd| fd.try_clone_to_owned();
    let input = own(io::stdin().as_fd()).and_then(pipe::Receiver::from_owned_fd);
    let output = own(io::stdout().as_fd()).and_then(pipe::Sender::from_owned_fd);
    (
        input.map_or_else(|_| Box::new(tokio::io::stdin()) as _, |pipe| Box::new(pipe) as _),
        output.map_or_else(|_| Box::new(tokio::io::stdout()) as _, |pipe| Box::new(pipe) as _),
    )
}

/// sshd looks at a key only when it logs in, and does not say which one did.
async fn watch_for_removal(path: &Path, lines: HashSet<String>) {
    let version = || path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok();
    let mut checked = None;
    loop {
        tokio::time::sleep(REVOCATION_CHECK).await;
        let present = Some(version());
        if std::mem::replace(&mut checked, present) != present
            && !lines_of(path).is_some_and(|now| now.is_superset(&lines))
        {
            return;
        }
    }
}

fn lines_of(path: &Path) -> Option<HashSet<String>> {
    Some(text_file::entries(&text_file::read(path).ok()?).map(|(_, line)| line.to_owned()).collect())
}
