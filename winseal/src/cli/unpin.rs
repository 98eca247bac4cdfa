//! `winseal unpin`.

use anyhow::{Result, ensure};

use crate::cli::run::Args;
use crate::{agent, kernel};

pub fn run(args: &Args) -> Result<u8> {
    let options = args.options_but_selection()?;
    ensure!(options.pin.is_some(), "give the --pin and --dir that the agent had");
    kernel::check_privileges()?;
    let all_closed = super::block_on(agent::unpin(options, args.server()?))?;
    Ok((!all_closed).into())
}
