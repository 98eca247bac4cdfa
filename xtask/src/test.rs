//! `cargo xtask test`: everything that must hold before a change lands.

use anyhow::Result;

use crate::rig::build_release;
use crate::shell::{CommandExt, command, require_root};
use crate::tools::{BpfToolchain, conda_program, debian_packages};
use crate::{demo, docs, ebpf, tidy, vm};

/// The programs that the tests run, or compare winseal with.
const PACKAGES: &[&str] = &[
    "age",
    "chromium",
    "chromium-driver",
    "curl",
    "git",
    "graphviz",
    "mount",
    "openssh-client",
    "openssh-server",
    "python3",
    "python3-prometheus-client",
    "shellcheck",
    "sqlite3",
    "strace",
    "sudo",
    "util-linux",
];

pub fn run() -> Result<()> {
    require_root("testing")?;
    debian_packages(PACKAGES)?;
    let toolchain = BpfToolchain::install()?;
    let (weed, duckdb) = (conda_program("seaweedfs=4.18", "weed")?, conda_program("duckdb-cli=1", "duckdb")?);
    let deno = conda_program("deno=2", "deno")?;

    step("rustfmt and tidy");
    command("cargo fmt --all --check").run()?;
    tidy::check()?;
    docs::check()?;
    command("shellcheck .ci/run docs/examples/break-in.sh packaging/debian/postinst packaging/debian/postrm packaging/debian/prerm").run()?;
    for check in ["lint", "check"] {
        std::process::Command::new(&deno)
            .args([check, "winseal/src/inspect/page/search.js"])
            .env("DENO_NO_UPDATE_CHECK", "1")
            .run()?;
    }
    step("clippy");
    command("cargo clippy --locked --release --workspace --all-targets --test guest --test machine --test installed --features winseal-fuzz/targets -- --deny warnings").run()?;
    ebpf::clippy(&toolchain)?;
    step("the eBPF object matches its sources");
    ebpf::check(&toolchain)?;
    step("tests");
    build_release()?;
    command("cargo test --locked --release --workspace --exclude xtask --lib --test suite")
        .envs([("WINSEAL_TEST_WEED", weed), ("WINSEAL_TEST_DUCKDB", duckdb)])
        .run()?;
    step("the demo");
    demo::show()?;
    step("stock kernels");
    vm::run(&vm::AMD64)?;
    step("the release, under systemd and on Kubernetes");
    vm::installed::run(&[])
}

fn step(name: &str) {
    eprintln!("\n== {name}");
}
