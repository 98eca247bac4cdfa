//! The agent: keeps the kernel supplied with keys, and moves sealed records to disk and to the server.

mod command;
mod containers;
pub mod doctor;
mod flushing;
mod journal;
mod keyring;
mod loss;
mod progress;
mod recorder;
mod ship;
mod snapshot;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use flushing::{FlushPolicy, Flushing};
use tracing::info;

use crate::agent::recorder::Recorder;
use crate::agent::ship::Shipper;
use crate::kernel::signal::{Stop, StopSignals};
use crate::kernel::{Probes, Selection};
use crate::proto::note::Close;
use crate::ssh::client::Client;
use crate::store::age_keys::Recipient;
use crate::store::spool::Spool;
use crate::store::state::AgentFolder;

pub struct Options {
    pub folder: PathBuf,
    pub host: String,
    /// Where the host's files are, for the names of containers.
    pub host_root: PathBuf,
    pub auditors: Vec<Recipient>,
    pub readers: Vec<Recipient>,
    pub selection: Selection,
    pub flushing: Flushing,
    /// The options as they are sealed in the log.
    pub policy: BTreeMap<String, serde_json::Value>,
    pub segment_bytes: u64,
    /// How long to wait for the server when stopping.
    pub drain_timeout: Duration,
    /// Empty unless the scope is a command.
    pub command: Vec<OsString>,
}

/// Records until the command ends or a signal arrives, and returns the status to exit with.
pub async fn run(options: Options, server: Option<Client>) -> Result<u8> {
    let mut signals = StopSignals::listen()?;
    let probes = Probes::load(&options.selection)?;
    let folder = AgentFolder::open(&options.folder)?;
    let spool =
        server.as_ref().map(|server| Spool::open(folder.path(), &server.remote.to_string())).transpose()?.map(Arc::new);
    let inheritance = keyring::check_inheritance(&folder)?;
    let shipper = match server.zip(spool.clone()) {
        Some((server, spool)) => Some(Shipper::start(server, spool, &folder, &options).await?),
        None => None,
    };

    let mut recorder = Recorder::start(probes, folder, spool, &options)?;
    inheritance.announce(recorder.opening());
    let (close, status) = if options.command.is_empty() {
        snapshot::seal(&mut recorder, !options.selection.without_argv).await?;
        info!("recording as {}, run {}", options.host, recorder.opening().run);
        (close_for(&recorder.record_until(signals.next()).await?), 0)
    } else {
        recorder.record_until(command::supervise(&options.command, &mut signals)).await?
    };
    recorder.close(close).await?;
    if let Some(shipper) = shipper {
        tokio::select! {
            () = shipper.finish(options.drain_timeout) => {}
            stop = signals.next() => info!("not waiting for the server after {}", stop.name),
        }
    }
    Ok(status)
}

fn close_for(stop: &Stop) -> Close {
    let (by_pid, by_uid) = stop.sender.unzip();
    Close { reason: format!("stopped by {}", stop.name), by_pid, by_uid }
}
