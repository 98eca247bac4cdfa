//! The options of the commands that work on a server's store.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use winseal_verify::server_keys::ServerKeys;

use crate::cli::units;
use crate::files::Readers;
use crate::server::retention::prune::store_listing;
use crate::server::store::group::readers_of;
use crate::server::store::root::{DEFAULT_KEY_FILE, Quotas, Store, require_store};
use crate::ssh::keys::public_line_of;
use crate::ssh::manifest_key::{read_server_keys, signer_for};
use crate::ssh::server::Role;

#[derive(clap::Args)]
pub struct QuotaArgs {
    /// The most that one host's folder may hold [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    quota: Option<u64>,
    /// How many hosts' folders one SSH key may make
    #[arg(long, value_name = "COUNT", default_value = "100000", value_parser = clap::value_parser!(u32).range(1..))]
    max_hosts: u32,
    /// How many connections one SSH key may have at once
    #[arg(long, value_name = "COUNT", default_value = "8192", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections_per_key: u32,
    /// Let the group of the store's files read the logs, and never a key
    #[arg(long)]
    group_readable: bool,
}

#[derive(clap::Args)]
pub struct ForcedArgs {
    /// Hang up when a line is removed from this file [default: ~/.ssh/authorized_keys]
    #[arg(long, value_name = "FILE")]
    authorized_keys: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct OperatorArgs {
    /// The server's --dir
    #[arg(long)]
    pub dir: PathBuf,
    /// The server's private key, which signs the change [default: DIR/server.key, which `receive` makes]
    #[arg(long, value_name = "FILE")]
    host_key: Option<PathBuf>,
    /// The public key of one that the server had before, or a file of them. Repeat for several
    #[arg(long, value_name = "KEY|FILE")]
    former_key: Vec<String>,
}

impl ForcedArgs {
    /// Fails unless sshd has started this for a client of that role. Returns the file to watch.
    pub fn check(&self, role: Role) -> Result<Option<PathBuf>> {
        ensure!(
            !std::io::stdin().is_terminal(),
            "this command is for sshd to run when somebody logs in; see its --help"
        );
        let wanted =
            std::env::var("SSH_ORIGINAL_COMMAND").ok().and_then(|command| Role::of_command(command.as_bytes()));
        ensure!(wanted.is_none_or(|wanted| wanted == role), role.refusal());
        Ok(self.authorized_keys.clone().or_else(|| Some(std::env::home_dir()?.join(".ssh/authorized_keys"))))
    }
}

impl QuotaArgs {
    pub fn open(&self, dir: &Path, host_key: &Path, by_default: Readers) -> Result<Arc<Store>> {
        ensure!(
            self.quota.is_none_or(|quota| quota >= 64 << 10),
            "--quota must be at least 64KiB; leave it out for no limit"
        );
        let store = Store::open_for(
            if self.group_readable { Readers::Group } else { by_default },
            dir,
            signer_for(host_key)?,
            Quotas { bytes_a_host: self.quota, hosts_a_key: self.max_hosts as usize },
        )?;
        match store.introduce_signer() {
            // Agents are told so, and the server goes on once there is room.
            Err(error) if error.is_disk_full() => Ok(store),
            introduced => Ok(introduced.map(|()| store)?),
        }
    }
}

impl OperatorArgs {
    /// Also returns the keys that may have signed the store's manifests.
    pub fn open(&self) -> Result<(Arc<Store>, ServerKeys)> {
        require_store(&self.dir)?;
        let key = self.host_key.clone().unwrap_or_else(|| self.dir.join(DEFAULT_KEY_FILE));
        ensure!(
            self.host_key.is_some() || key.exists(),
            "the manifest must be signed; give --host-key as for `winseal serve`"
        );
        let signer = signer_for(&key)?;
        let server_keys = read_server_keys(self.former_key.iter().chain([&public_line_of(&key)?]))?;
        ensure!(
            store_listing(&self.dir, &ServerKeys::default())?.signers.iter().any(|(known, _)| *known == signer.key()),
            "{} has never signed for this store, and auditors would not trust it; give the server's own --host-key",
            key.display()
        );
        // Files that root made would lock the server out of its own manifest.
        crate::kernel::become_owner_of(&self.dir)?;
        Ok((Store::open_for(readers_of(&self.dir), &self.dir, signer, Quotas::default())?, server_keys))
    }
}
