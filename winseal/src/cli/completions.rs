//! `winseal completions`.

use std::io::Write;

use anyhow::Result;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that is to load the script
    shell: Shell,
}

pub fn run(args: &Args, mut program: clap::Command) -> Result<u8> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "winseal", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(0)
}
