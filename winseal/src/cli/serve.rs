//! `winseal serve`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::store::QuotaArgs;
use crate::files::Readers;
use crate::server::receive;
use crate::server::store::group::open_to_group;
use crate::server::store::root::node_folders;
use crate::ssh::server::{KeyFiles, Server};

#[derive(clap::Args)]
pub struct Args {
    /// Where to store the logs, in a folder for each agent
    #[arg(long)]
    dir: PathBuf,
    /// The address and port to listen on, such as 0.0.0.0:2222
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// The server's OpenSSH private key. It also signs the manifests
    #[arg(long, value_name = "FILE")]
    host_key: PathBuf,
    /// The agents' public keys, as in OpenSSH. Changes take effect within seconds
    #[arg(long, value_name = "FILE")]
    authorized_keys: PathBuf,
    /// The public keys that may read the store over ssh://, and not write. In the same form
    #[arg(long, value_name = "FILE")]
    reading_keys: Option<PathBuf>,
    /// An OpenSSH certificate for --host-key
    #[arg(long, value_name = "FILE")]
    host_cert: Option<PathBuf>,
    #[command(flatten)]
    quotas: QuotaArgs,
    /// Serve /metrics, /healthz and /readyz over HTTP here, as in 127.0.0.1:9478
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

pub fn run(args: &Args) -> Result<u8> {
    let ssh = Server::new(&KeyFiles {
        host_key: &args.host_key,
        host_certificate: args.host_cert.as_deref(),
        agents: &args.authorized_keys,
        readers: args.reading_keys.as_deref(),
    })?;
    let store = args.quotas.open(&args.dir, &args.host_key, Readers::Owner)?;
    if store.readers == Readers::Group {
        // It may have run without the option in between.
        open_to_group(&store.path, &node_folders(&store.path)?)?;
    }
    super::block_on(receive::serve(
        store,
        &args.listen,
        ssh,
        args.metrics.as_deref(),
        args.quotas.max_connections_per_key as usize,
    ))?;
    Ok(0)
}
