//! `winseal serve`.

use std::path::PathBuf;

use anyhow::Result;

use crate::server;
use crate::ssh::server::Server;
use crate::store::vault::Vault;

#[derive(clap::Args)]
pub struct Args {
    /// Where to store the logs, in a folder for each agent
    #[arg(long)]
    dir: PathBuf,
    /// The address and port to listen on, such as 0.0.0.0:2222
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// The server's OpenSSH private key
    #[arg(long, value_name = "FILE")]
    host_key: PathBuf,
    /// The agents' public keys, as in OpenSSH. Changes take effect within seconds
    #[arg(long, value_name = "FILE")]
    authorized_keys: PathBuf,
}

pub fn run(args: &Args) -> Result<u8> {
    let ssh = Server::new(&args.host_key, &args.authorized_keys)?;
    let vault = Vault::open(&args.dir)?;
    tokio::runtime::Runtime::new()?.block_on(server::serve(vault, &args.listen, ssh))?;
    Ok(0)
}
