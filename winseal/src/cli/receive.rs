//! `winseal receive`.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cli::store::{ForcedArgs, QuotaArgs};
use crate::files::{Doing, create_folder, create_whole};
use crate::kernel::secret::random;
use crate::server::receive;
use crate::server::store::group::readers_of;
use crate::server::store::root::DEFAULT_KEY_FILE;
use crate::ssh;
use crate::ssh::server::Role;

#[derive(clap::Args)]
#[command(
    before_help = "In authorized_keys:  restrict,command=\"winseal receive --dir /srv/winseal\" ssh-ed25519 AAAA..."
)]
pub struct Args {
    /// Where to store the logs, in a folder for each agent
    #[arg(long)]
    dir: PathBuf,
    /// An OpenSSH private key to sign the manifests with [default: DIR/server.key, made if it is missing]
    #[arg(long, value_name = "FILE")]
    host_key: Option<PathBuf>,
    #[command(flatten)]
    forced: ForcedArgs,
    #[command(flatten)]
    quotas: QuotaArgs,
}

pub fn run(args: &Args) -> Result<u8> {
    let authorized_keys = args.forced.check(Role::Agent)?;
    let host_key = args.host_key.clone().map_or_else(|| default_key(&args.dir), Ok)?;
    // A forced command that lacks the option must not hide its host from the group.
    let store = args.quotas.open(&args.dir, &host_key, readers_of(&args.dir))?;
    super::block_on(receive::receive_on_stdio(store, authorized_keys.as_deref(), args.quotas.max_connections_per_key))
        .map(|()| 0)
}

fn default_key(dir: &Path) -> Result<PathBuf> {
    let (path, public) = (dir.join(DEFAULT_KEY_FILE), dir.join(DEFAULT_KEY_FILE).with_added_extension("pub"));
    if !public.exists() {
        // A whole fleet may be connecting for the first time.
        create_folder(dir)?;
        let lock = File::open(dir).doing("open", dir)?;
        lock.lock().doing("lock", dir)?;
        if !path.exists() {
            ssh::keys::generate(&path, &random())?;
        }
        if !public.exists() {
            create_whole(&public, format!("{}\n", ssh::keys::public_line_of(&path)?).as_bytes(), true)?;
        }
    }
    Ok(path)
}
