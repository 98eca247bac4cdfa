//! `cargo xtask fuzz`: each parser under libFuzzer, for some minutes.

use anyhow::Result;

use crate::rig::build_release;
use crate::shell::{CommandExt, command, target_dir};
use crate::tools::cache_dir;

const CARGO_FUZZ_VERSION: &str = "0.13.1";
const TARGETS: [&str; 9] =
    ["segment", "span", "record", "wire", "manifest", "known_hosts", "btf", "bundle", "timestamp"];
/// No input may take longer, or make one larger allocation.
const LIMITS: &str = "-timeout=10 -malloc_limit_mb=64 -max_len=32768 -print_final_stats=1 -verbosity=0";

pub fn run(seconds: &str) -> Result<()> {
    let tools = cache_dir()?.join(format!("cargo-fuzz-{CARGO_FUZZ_VERSION}"));
    if !tools.join("bin/cargo-fuzz").exists() {
        eprintln!("installing cargo-fuzz {CARGO_FUZZ_VERSION} in {}", tools.display());
        command("cargo install cargo-fuzz --debug --locked --version")
            .arg(CARGO_FUZZ_VERSION)
            .arg("--root")
            .arg(&tools)
            .run()?;
    }
    let folder = target_dir().join("fuzz");
    build_release()?;
    command("target/release/corpus").arg(folder.join("corpus")).run()?;
    for target in TARGETS {
        eprintln!("\n== {target}");
        let mut fuzz = std::process::Command::new(tools.join("bin/cargo-fuzz"));
        // The parsers have no unsafe code, and without a sanitizer stable Rust is enough.
        fuzz.args(
            "fuzz run --fuzz-dir tests/fuzz --sanitizer none --features linked --codegen-units 16 --target-dir"
                .split(' '),
        )
        .arg(&folder)
        .arg(target);
        fuzz.arg(folder.join("corpus").join(target))
            .arg("--")
            .args(LIMITS.split(' '))
            .arg(format!("-max_total_time={seconds}"))
            .run()?;
    }
    Ok(())
}
