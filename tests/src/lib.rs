//! Drives the built `winseal` binary against the real kernel. The tests are in `suite/`.

mod agent;
mod browser;
pub mod case;
pub mod forge;
mod http;
mod log;
pub mod parsers;
mod proxy;
mod raw_agent;
mod s3;
mod scratch;
pub mod secrets;
mod server;
mod service;
mod sshd;
pub mod tsa;
#[expect(unsafe_code, reason = "workloads fork and make raw syscalls")]
pub mod workload;

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use agent::{Agent, Cgroup};
pub use browser::Browser;
pub use http::HttpServer;
pub use log::{Events, Log, Verified, folders_in};
pub use proxy::Proxy;
pub use raw_agent::RawAgent;
pub use s3::S3;
pub use scratch::{Mount, Scratch};
pub use server::{Server, remote_options};
pub use service::{Service, free_port};
pub use sshd::Sshd;

/// A bound on waiting for something that must happen, long enough for an emulated machine.
const PATIENCE: Duration = Duration::from_secs(180);

/// The binary that cargo built beside the tests.
pub fn binary() -> PathBuf {
    built("winseal")
}

pub fn vectors() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("vectors")
}

pub fn built(name: &str) -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let binary = tests.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().join(name);
    assert!(binary.exists(), "{} is missing: run the tests with `cargo xtask test`", binary.display());
    binary
}

pub fn winseal(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments);
    command
}

/// Joins lists of options.
pub fn words<'a>(owned: &'a [String], more: &[&'a str]) -> Vec<&'a str> {
    owned.iter().map(String::as_str).chain(more.iter().copied()).collect()
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// How a program ended.
#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    let Output { status, stdout, stderr } =
        command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    Ran {
        status: status.code(),
        stdout: String::from_utf8(stdout).unwrap(),
        stderr: String::from_utf8_lossy(&stderr).into(),
    }
}

impl Ran {
    /// Returns the trimmed output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout.trim().to_owned()
    }

    /// Asserts exit status 2 and a message with all of these words.
    #[track_caller]
    pub fn refusal(&self, words: &[&str]) {
        assert_eq!(self.status, Some(2), "{self:#?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "expected {words:?} in {self:#?}");
    }
}
