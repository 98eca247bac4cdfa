//! Fetches what the build and the tests need, saying what it installs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{CommandExt, command, files_below};

/// The eBPF object is reproducible with exactly these.
pub const RUST_VERSION: &str = "1.95.0";
pub const LINKER_VERSION: &str = "0.13.0";

pub const SEAWEEDFS: &str = "seaweedfs=4.18";
pub const HELM: &str = "kubernetes-helm=4.2";

const NO_SSHD: &str = "/etc/ssh/sshd_not_to_be_run";

/// Tools live outside the checkout, so that every checkout shares them.
pub fn cache_dir() -> Result<PathBuf> {
    let cache =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache.context("neither XDG_CACHE_HOME nor HOME is set")?.join("winseal-xtask");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

pub fn debian_packages(packages: &[&str]) -> Result<()> {
    let is_installed = |package: &&str| {
        let status = command("dpkg-query --show --showformat=${db:Status-Status}").arg(package).output();
        status.is_ok_and(|status| status.stdout == b"installed")
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(
        command("apt-get --version").works(),
        "the tests need these Debian packages, and there is no apt-get: {names}"
    );
    eprintln!("installing Debian packages: {names}");
    if missing.contains(&"openssh-server") {
        // The tests start their own, on loopback. Debian's service does not start while this file exists.
        eprintln!("creating {NO_SSHD}, so that installing sshd opens no port");
        fs::create_dir_all("/etc/ssh")?;
        fs::write(NO_SSHD, "")?;
    }
    command("apt-get update --quiet").run()?;
    command("apt-get install --quiet --yes --no-install-recommends")
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
}

/// The files of a package that would start a service if it were installed.
pub fn unpacked_debian_package(package: &str) -> Result<PathBuf> {
    let root = cache_dir()?.join(format!("debian-{package}"));
    if !root.exists() {
        eprintln!("unpacking Debian's {package} in {}", root.display());
        let work = tempfile::tempdir_in(cache_dir()?)?;
        command("apt-get download -qq -o APT::Sandbox::User=root").arg(package).current_dir(&work).run()?;
        command("dpkg-deb -x").args(files_below(work.path())?).arg(work.path().join("root")).run()?;
        fs::rename(work.path().join("root"), &root)?;
    }
    Ok(root)
}

/// A program that Debian lacks: the one on the PATH, or else conda-forge's.
pub fn conda_program(package: &str, program: &str) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(package.replace('=', "-"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let find = || {
        std::env::split_paths(&path)
            .chain([prefix.join("bin")])
            .map(|folder| folder.join(program))
            .find(|file| file.is_file())
    };
    if find().is_none() {
        eprintln!("installing {package} from conda-forge in {}", prefix.display());
        command("micromamba create --quiet --yes --channel conda-forge --prefix")
            .arg(&prefix)
            .arg(package)
            .run()
            .with_context(|| format!("install micromamba, or put `{program}` of {package} on the PATH"))?;
    }
    find().with_context(|| format!("{package} has no {program}"))
}

/// What builds for the BPF target, with no nightly Rust and no system LLVM.
pub struct BpfToolchain {
    /// The rustup toolchain to use, if the default one is another version.
    toolchain: Option<&'static str>,
    /// The sources of `core`.
    pub library: PathBuf,
    pub linker: PathBuf,
}

impl BpfToolchain {
    pub fn install() -> Result<Self> {
        let is_default = command("rustc --version").text()?.split(' ').nth(1) == Some(RUST_VERSION);
        let toolchain = (!is_default).then_some(RUST_VERSION);
        if !is_default && !with_toolchain("rustc --version", toolchain).works() {
            eprintln!("installing Rust {RUST_VERSION}, which builds the eBPF object");
            command("rustup toolchain install --profile minimal --component clippy").arg(RUST_VERSION).run()?;
        }
        let sysroot = PathBuf::from(with_toolchain("rustc --print sysroot", toolchain).text()?);
        Ok(Self { toolchain, library: rust_sources(&sysroot, toolchain)?, linker: bpf_linker(&sysroot, toolchain)? })
    }

    pub fn command(&self, line: &str) -> Command {
        with_toolchain(line, self.toolchain)
    }
}

fn with_toolchain(line: &str, toolchain: Option<&str>) -> Command {
    match toolchain {
        Some(name) => command(&format!("rustup run {name} {line}")),
        None => command(line),
    }
}

fn rust_sources(sysroot: &Path, toolchain: Option<&str>) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let conda = cache_dir()?.join(format!("rust-src-{RUST_VERSION}"));
    let find = || [sysroot, &conda].map(|root| root.join(LIBRARY)).into_iter().find(|library| library.exists());
    if find().is_none() {
        eprintln!("installing rust-src {RUST_VERSION}");
        let mut rustup = command("rustup component add rust-src");
        rustup.args(toolchain.iter().flat_map(|name| ["--toolchain", name]));
        if !rustup.works() || find().is_none() {
            eprintln!("rustup could not fetch it; trying conda-forge");
            command("micromamba create --quiet --yes --no-deps --channel conda-forge --prefix")
                .arg(&conda)
                .arg(format!("rust-src={RUST_VERSION}"))
                .run()
                .context("run `rustup component add rust-src`, or install micromamba")?;
        }
    }
    find().context("rust-src was installed but is not where it should be")
}

/// Built against rustc's own LLVM, so that the two always match.
fn bpf_linker(sysroot: &Path, toolchain: Option<&str>) -> Result<PathBuf> {
    let root = cache_dir()?.join(format!("bpf-linker-{LINKER_VERSION}-rust-{RUST_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    eprintln!("installing bpf-linker {LINKER_VERSION} in {}", root.display());
    let is_llvm =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libLLVM.so."));
    let llvm = files_below(&sysroot.join("lib"))?
        .into_iter()
        .find(is_llvm)
        .context("this Rust toolchain has no shared LLVM")?;
    let links = root.join("llvm/lib");
    fs::remove_dir_all(&links).ok();
    fs::create_dir_all(&links)?;
    symlink(&llvm, links.join("libLLVM.so"))?;
    symlink(&llvm, links.join(llvm.file_name().unwrap_or_default()))?;
    with_toolchain("cargo install bpf-linker --debug --locked --no-default-features --features llvm-22", toolchain)
        .args(["--version", LINKER_VERSION, "--root"])
        .arg(&root)
        .env("LLVM_PREFIX", root.join("llvm"))
        // Its work is all in LLVM, so optimising it would only take time.
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .run()?;
    Ok(linker)
}
