//! `winseal manual`.

use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Args {
    /// The folder for winseal.1 and a page for each command, such as /usr/local/share/man/man1
    #[arg(long, short, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &Args, program: clap::Command) -> Result<u8> {
    let written = std::fs::create_dir_all(&args.out).and_then(|()| clap_mangen::generate_to(program, &args.out));
    written.with_context(|| format!("cannot write the pages to {}", args.out.display())).map(|()| 0)
}
