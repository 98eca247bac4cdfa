//! `cargo xtask`: everything that is more than one cargo command.

mod bench;
mod demo;
mod docs;
mod ebpf;
mod object_checks;
mod rig;
mod shell;
mod test;
mod tidy;
mod tools;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, bail};

const USAGE: &str = "\
usage: cargo xtask COMMAND

  demo    record a command through a server on loopback, verify it, and damage a copy
  test    install what is missing, then run rustfmt, clippy and every test
  vm      run the tests that record a whole machine, on Debian's kernels in QEMU; `vm arm64` cross-builds
  docs    rewrite the tables of events and fields in docs/
  ebpf    rebuild the checked-in eBPF object
  bench   measure what recording adds to a syscall; `bench fleet` measures a server with 500 senders";

fn main() -> ExitCode {
    match dispatch() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch() -> Result<()> {
    std::env::set_current_dir(shell::workspace())?;
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["demo"] => demo::run(),
        ["test"] => test::run(),
        ["vm"] => vm::run(&vm::AMD64),
        ["vm", "arm64"] => vm::run(&vm::ARM64),
        ["docs"] => docs::update(),
        ["ebpf"] => ebpf::update(),
        ["bench"] => bench::run(),
        ["bench", "fleet"] => bench::fleet::run(),
        ["bench-workload", ref words @ ..] => bench::workload(words),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("{USAGE}"),
    }
}
