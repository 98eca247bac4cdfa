//! `cargo xtask`: everything that is more than one cargo command.

mod bench;
mod demo;
mod dist;
mod docs;
mod ebpf;
mod fuzz;
mod object_checks;
mod rig;
mod shell;
mod test;
mod tidy;
mod tools;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::shell::{CommandExt, command};

const USAGE: &str = "\
usage: cargo xtask COMMAND

  demo    record a command through a server on loopback, verify it, and damage a copy
  check   run rustfmt, clippy and the unit tests
  test    install what is missing, then run every check and test; `test WORD...` runs only the tests so named
  vm      run the tests that record a whole machine in QEMU, on each of 6.1, 6.12, sid-lazy, sid-full and clang
          `vm GUEST [WORD...]` boots one of those, for all its tests or those so named; `vm arm64` cross-builds,
          `vm power` cuts a guest's power, and `vm kills` has a held program kill the agent 100 times
  dist    build the static binary, the image, the chart, the .deb and the .rpm in target/dist
  install-test  build those, and install them in a Debian guest with systemd and a kubelet; add a test's name for one,
                after `sid` for a node with that kernel
  docs    rewrite the tables of events and fields in docs/
  ebpf    lint the probes, and rebuild the checked-in eBPF object
  vectors write the sets of test vectors that do not exist yet
  fuzz    run each fuzz target for three minutes; `fuzz SECONDS` for another time
  bench   compare what the recorders add to each job; name jobs, recorders or a number of rounds to choose
          `bench window`, `volume`, `sizing`, `resources`, `options`, `reading`, `feed`, `evidence`, `fleet`
          and `fleet quiet` measure the rest
          WINSEAL_BENCH_BASELINE names another winseal binary to measure beside this one";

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
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    if let ["bench-workload", words @ ..] = &args[..] {
        return bench::workload(words);
    }
    std::env::set_current_dir(shell::workspace())?;
    match args[..] {
        ["demo"] => demo::run(),
        ["check"] => test::check(),
        ["test"] => test::everything(),
        ["test", ref filters @ ..] => test::matching(filters),
        ["vm", ref words @ ..] => vm::run(words),
        ["dist"] => dist::run(),
        ["install-test", ref names @ ..] => vm::installed::run(names),
        ["docs"] => docs::update(),
        ["ebpf"] => ebpf::update(),
        ["vectors"] => rig::build_release().and_then(|()| command("target/release/vectors tests/vectors").run()),
        ["fuzz"] => fuzz::run("180"),
        ["fuzz", seconds] => fuzz::run(seconds),
        ["bench", ref words @ ..] => bench::run(words),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("{USAGE}"),
    }
}
