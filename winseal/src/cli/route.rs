//! The options for a server that takes more than a key and an address to reach.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use crate::ssh::Remote;
use crate::ssh::client::Client;

#[derive(clap::Args)]
#[group(id = "route")]
pub struct Args {
    /// An OpenSSH certificate for --ssh-key. It is read at each connection
    #[arg(long, value_name = "FILE", help_heading = "Server")]
    ssh_cert: Option<PathBuf>,
    /// Go through this SSH server, with the same key and known_hosts
    #[arg(long, value_name = "ssh://USER@HOST:PORT", help_heading = "Server")]
    jump: Option<Remote>,
    /// Go through this HTTP proxy, to the jump host if there is one
    // It is parsed later, since clap would repeat its password in an error.
    #[arg(long, value_name = "http://HOST:PORT", help_heading = "Server")]
    proxy: Option<String>,
}

impl Args {
    pub fn client(&self, remote: Remote, key: &Path, known_hosts: &Path) -> Result<Client> {
        let mut client = Client::new(remote, key, known_hosts)?;
        client.proxy = self.proxy.as_deref().map(str::parse).transpose().map_err(|error: &str| anyhow!(error))?;
        (client.certificate, client.jump) = (self.ssh_cert.clone(), self.jump.clone());
        client.check_files()?;
        Ok(client)
    }

    pub fn is_empty(&self) -> bool {
        self.ssh_cert.is_none() && self.jump.is_none() && self.proxy.is_none()
    }
}
