//! The static binary. It is installed from the packaged crates, which proves that they are whole.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::Object;

use crate::dist::VERSION;
use crate::shell::{CommandExt, command, target_dir};

const CRATES: [&str; 4] = ["winseal-common", "winseal-format", "winseal-verify", "winseal"];
const MAX_BYTES: usize = 25_000_000;
/// Large crates that do no work for each record or byte, so they are built for size.
const SELDOM_RUN: &str = "clap_builder clap_complete clap_mangen cms h2 http hyper hyper-util indicatif object_store p384 p521 \
    quick-xml redb regex-syntax reqwest rsigma-parser rustls rustls-webpki ssh-key toml_parser tracing-subscriber url x509-cert";

/// Leaves the crates in `out`.
pub fn build(out: &Path) -> Result<PathBuf> {
    command("cargo package --quiet --locked --no-verify --allow-dirty")
        .args(CRATES.iter().flat_map(|name| ["--package", name]))
        .run()?;
    let folders = CRATES.iter().map(|name| unpack(&format!("{name}-{VERSION}"), out)).collect::<Result<Vec<_>>>()?;
    let ((main, libraries), work) = (folders.split_last().context("there are crates")?, target_dir().join("static"));

    // Until the crates are published, each must be told where the others are.
    let patch = |(name, folder): (&&str, &PathBuf)| format!("--config=patch.crates-io.{name}.path={folder:?}");
    let cargo = |line: &str| {
        let mut cargo = command(line);
        cargo.args(CRATES.iter().zip(libraries).map(patch)).current_dir(main);
        cargo
    };
    cargo("cargo update --quiet --workspace").run()?;
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let remap = format!("--remap-path-prefix={}=cargo", home.context("HOME is not set")?.display());
    // Packed, the relocations take far less room.
    let mut flags = vec!["-Ctarget-feature=+crt-static", "-Clink-arg=-Wl,-z,pack-relative-relocs", &remap];
    // Generics leave many equal functions. Only there does Rust link with LLD, which can merge them.
    flags.extend(cfg!(target_arch = "x86_64").then_some("-Clink-arg=-Wl,--icf=all"));
    cargo("cargo install --quiet --locked --force --no-track --path . --target host-tuple")
        .args(
            SELDOM_RUN.split_whitespace().map(|name| format!("--config=profile.release.package.{name}.opt-level='z'")),
        )
        .arg("--root")
        .arg(&work)
        .env("CARGO_TARGET_DIR", &work)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols")
        // Each unit has its own copy of what is inlined, which comes to megabytes.
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")
        .run()?;

    let program = work.join("bin/winseal");
    let bytes = fs::read(&program)?;
    ensure!(object::File::parse(&*bytes)?.section_by_name(".interp").is_none(), "the binary is not static");
    ensure!(bytes.len() < MAX_BYTES, "the binary has grown to {} bytes", bytes.len());
    Ok(program)
}

/// Sources that are already there keep their times, so cargo does not build them again.
fn unpack(name: &str, out: &Path) -> Result<PathBuf> {
    // Cargo does not take a crate in this folder for a member of the workspace.
    let (packages, file) = (target_dir().join("package"), format!("{name}.crate"));
    fs::copy(packages.join(&file), out.join(&file))?;
    let fresh = tempfile::tempdir_in(&packages)?;
    command("tar --extract --touch --file").arg(packages.join(file)).current_dir(&fresh).run()?;
    let (old, new) = (packages.join(name), fresh.path().join(name));
    if command("diff --recursive --exclude .cargo_vcs_info.json --exclude Cargo.lock").args([&old, &new]).works() {
        fs::rename(new.join("Cargo.lock"), old.join("Cargo.lock"))?;
    } else {
        fs::remove_dir_all(&old).ok();
        fs::rename(new, &old)?;
    }
    Ok(old)
}
