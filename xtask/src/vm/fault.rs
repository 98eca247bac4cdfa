//! Tells a fault of the emulator from a failed test.
//!
//! QEMU before 8.1 now and then runs a stale translation of an instruction that another CPU is patching, which the
//! kernel does whenever a probe is attached. The guest then dies on a breakpoint that is no longer in its memory.
//! <https://bugs.launchpad.net/ubuntu/+source/qemu/+bug/2051965>

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::CommandExt;

const SIGN: &str = "Oops: int3";
const ATTEMPTS: usize = 3;

#[derive(Debug)]
struct Fault;

impl std::fmt::Display for Fault {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        output.write_str("QEMU ran a stale breakpoint")
    }
}

/// Repeats only an attempt whose failure [`blame`] has put down to the emulator.
pub fn repeat_after_fault(mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.is::<Fault>() => eprintln!("{error:#}; booting again"),
            outcome => return outcome,
        }
    }
    attempt()
}

pub fn blame(outcome: Result<()>, console: &str) -> Result<()> {
    outcome.map_err(|error| if console.contains(SIGN) { error.context(Fault) } else { error })
}

/// For tests that boot their own guests, and print the console of one that failed.
pub fn run_tests(tests: &mut Command, log: &Path) -> Result<()> {
    repeat_after_fault(|| {
        let file = File::create(log)?;
        let outcome = tests.stdout(file.try_clone()?).stderr(file).run();
        let output = String::from_utf8_lossy(&std::fs::read(log)?).into_owned();
        print!("{output}");
        blame(outcome, &output)
    })
}
