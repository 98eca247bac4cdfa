//! `winseal send`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::store::ForcedArgs;
use crate::server::receive::send_on_stdio;
use crate::server::store::root::require_store;
use crate::ssh::server::Role;

#[derive(clap::Args)]
#[command(
    before_help = "In authorized_keys:  restrict,command=\"winseal send --dir /srv/winseal\" ssh-ed25519 AAAA..."
)]
pub struct Args {
    /// The --dir of `winseal receive` or `winseal serve`
    #[arg(long)]
    dir: PathBuf,
    #[command(flatten)]
    forced: ForcedArgs,
}

pub fn run(args: &Args) -> Result<u8> {
    let authorized_keys = args.forced.check(Role::Reader)?;
    require_store(&args.dir)?;
    super::block_on(send_on_stdio(args.dir.clone(), authorized_keys.as_deref())).map(|()| 0)
}
