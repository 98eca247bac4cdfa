//! What `cargo xtask dist` built, used as its users would. `cargo xtask install-test` supplies the kit.

mod chart;
mod cluster;
mod guest;
mod kubernetes;
mod package;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use winseal_tests::{Events, Ran, Scratch, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The guest is emulated, and shares its cores with a control plane.
const PATIENCE: Duration = Duration::from_secs(420);

/// A program, the guest's disk or kernel, or a file in `dist/`.
fn kit(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("WINSEAL_TEST_KIT").expect("run it with `cargo xtask install-test`")).join(name)
}

/// Runs a script in the scratch folder. Its PATH starts with the release's binary and the kit's programs.
fn shell(scratch: &Scratch, script: &str) -> Ran {
    let path = format!("{}:{}:{}:/usr/sbin", kit("dist").display(), kit("").display(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(scratch.root()).env("PATH", path).env("HOME", scratch.root());
    run(shell.env("KUBECONFIG", scratch.path("kubeconfig")).env("DIST", kit("dist")).env("VERSION", VERSION))
}

#[track_caller]
fn eventually(what: &str, mut attempt: impl FnMut() -> Ran) -> String {
    let began = Instant::now();
    loop {
        let ran = attempt();
        if ran.status == Some(0) {
            println!("after {:.0?}: {what}", began.elapsed());
            return ran.success();
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}: {ran:#?}");
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// The counted workload tries to open `/counted/0`, `/counted/1` and so on.
#[track_caller]
fn assert_counted(events: &Events, total: u64) {
    let numbers = events.iter().filter_map(|event| event["path"].as_str()?.strip_prefix("/counted/")?.parse().ok());
    assert!(total > 10);
    assert_eq!(numbers.collect::<BTreeSet<u64>>(), (0..total).collect());
}
