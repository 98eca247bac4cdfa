//! `cargo xtask check` and `cargo xtask test`: what must hold before a change lands.

use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::rig::checked_cargo;
use crate::shell::{CommandExt, command, require_root};
use crate::tools::{BpfToolchain, SEAWEEDFS, conda_program, debian_packages};
use crate::{demo, docs, ebpf, tidy, vm};

/// The programs that the tests run, or compare winseal with.
const PACKAGES: &[&str] = &[
    "age",
    "btrfs-progs",
    "chromium",
    "chromium-driver",
    "curl",
    "git",
    "graphviz",
    "mount",
    "openssh-client",
    "openssh-server",
    "openssl",
    "python3",
    "python3-prometheus-client",
    "shellcheck",
    "sqlite3",
    "strace",
    "sudo",
    "tmux",
    "util-linux",
];

/// The quick checks. They need no root and install nothing.
pub fn check() -> Result<()> {
    step("rustfmt and tidy");
    command("cargo fmt --all --check").run()?;
    tidy::check()?;
    docs::check()?;
    ebpf::check_source_hash()?;
    step("clippy");
    command("cargo clippy --locked --release --workspace --all-targets --test guest --test machine --test installed --features winseal-fuzz/targets -- --deny warnings")
        .env("CARGO_PROFILE_RELEASE_INCREMENTAL", "true")
        .run()?;
    step("unit tests");
    checked_cargo("test").args(["--quiet", "--lib"]).run()
}

pub fn everything() -> Result<()> {
    require_root("testing")?;
    step("Debian's packages");
    debian_packages(PACKAGES)?;
    vm::installed::install_packages()?;
    let kit = std::thread::scope(|scope| {
        // It takes ten minutes, and the other steps often leave a core idle.
        let kit = scope.spawn(|| take_only_idle_time().and_then(|()| vm::installed::make_kit(false)));
        before_the_release().and_then(|()| kit.join().expect("it does not panic"))
    })?;
    step("the release, under systemd and on Kubernetes");
    vm::installed::test(&kit, &[])
}

/// Holds for the calling thread, and for what it starts.
fn take_only_idle_time() -> Result<()> {
    command(&format!("chrt --idle --pid 0 {}", rustix::thread::gettid().as_raw_pid())).run()
}

fn before_the_release() -> Result<()> {
    let toolchain = BpfToolchain::install()?;
    check()?;
    step("without the default features");
    command("cargo check --locked --release --package winseal --no-default-features").run()?;
    step("licences and duplicate versions");
    // cargo-deny reads the crates of every platform, which a build does not fetch.
    command("cargo fetch --locked").run()?;
    std::process::Command::new(conda_program("cargo-deny=0.19", "cargo-deny")?)
        .args(["--workspace", "--frozen", "check", "licenses", "bans"])
        .run()?;
    step("scripts");
    command("shellcheck .ci/run docs/examples/break-in.sh packaging/debian/postinst packaging/debian/postrm packaging/debian/prerm").run()?;
    let deno = conda_program("deno=2", "deno")?;
    for check in ["lint", "check"] {
        std::process::Command::new(&deno)
            .args([check, "winseal/src/investigate/report/search.js"])
            .env("DENO_NO_UPDATE_CHECK", "1")
            .run()?;
    }
    step("the eBPF object matches its sources");
    ebpf::clippy(&toolchain)?;
    ebpf::check(&toolchain)?;
    step("tests");
    on_this_machine(&["--test", "suite"], &[])?;
    step("the demo");
    demo::show()?;
    step("stock kernels");
    vm::for_ci()
}

/// The unit tests and the tests of the suite whose names hold one of these words.
pub fn matching(filters: &[&str]) -> Result<()> {
    require_root("testing")?;
    debian_packages(PACKAGES)?;
    let targets = ["--lib", "--test", "suite"];
    let names = checked_cargo("test").arg("--quiet").args(targets).args(["--", "--list"]).text()?;
    for filter in filters {
        let matches = |line: &str| line.strip_suffix(": test").is_some_and(|name| name.contains(filter));
        ensure!(
            names.lines().any(matches),
            "no test has {filter:?} in its name; those of a guest run with `cargo xtask vm` or `install-test`"
        );
    }
    on_this_machine(&targets, filters)
}

fn on_this_machine(targets: &[&str], filters: &[&str]) -> Result<()> {
    let (weed, duckdb) = (conda_program(SEAWEEDFS, "weed")?, conda_program("duckdb-cli=1", "duckdb")?);
    checked_cargo("build").run()?;
    checked_cargo("test")
        .args(targets)
        .arg("--")
        .args(filters)
        .envs([("WINSEAL_TEST_WEED", weed), ("WINSEAL_TEST_DUCKDB", duckdb)])
        .run()
}

fn step(name: &str) {
    static BEGAN: OnceLock<Instant> = OnceLock::new();
    eprintln!("\n== {name}, at {} s", BEGAN.get_or_init(Instant::now).elapsed().as_secs());
}
