//! `cargo xtask vm`: the release binary on Debian's kernels, recording whole guests.
//!
//! The guests are emulated, so they show behaviour and never speed.

mod fault;
mod image;
pub mod installed;
mod kernel;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::rig::Service;
use crate::shell::{CommandExt, command, require_root, target_dir};
use crate::tools::debian_packages;

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

/// The tests of the host's suite that depend most on the kernel, run again in each guest.
const SUITE_IN_GUEST: &str = "capture::calls capture::abi io_uring provenance_folds watched_files predate";

pub struct Platform {
    /// Debian's name for the architecture.
    architecture: &'static str,
    /// The Rust target, and the prefix of the cross tools, if it is not the host's.
    cross: Option<(&'static str, &'static str)>,
    packages: &'static [&'static str],
    qemu: &'static str,
    console: &'static str,
    /// The metapackages that name the kernels.
    kernels: &'static [&'static str],
}

pub const AMD64: Platform = Platform {
    architecture: "amd64",
    cross: None,
    packages: &["cpio", "e2fsprogs", "qemu-system-x86", "xz-utils"],
    qemu: "qemu-system-x86_64 -cpu max -smp 4,maxcpus=128",
    console: "ttyS0",
    kernels: &["linux-image-cloud-amd64", "linux-image-6.12-cloud-amd64"],
};

pub const ARM64: Platform = Platform {
    architecture: "arm64",
    cross: Some(("aarch64-unknown-linux-gnu", "aarch64-linux-gnu")),
    packages: &["cpio", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-system-arm", "xz-utils"],
    qemu: "qemu-system-aarch64 -machine virt -cpu max,pauth-impdef=on,sve=off -smp 4",
    console: "ttyAMA0",
    kernels: &["linux-image-cloud-arm64", "linux-image-6.12-cloud-arm64"],
};

pub fn run(platform: &Platform) -> Result<()> {
    let script = format!(
        "/release/deps/guest --test-threads 1 --skip lockdown; first=$?; /release/deps/suite --test-threads 1 {SUITE_IN_GUEST} && /release/deps/guest lockdown && [ $first = 0 ]"
    );
    run_script(platform, &script, platform.cross.is_none())
}

/// The test of a held exec that kills the agent, 50 times on each of the two kernels.
pub fn kills() -> Result<()> {
    run_script(&AMD64, "WINSEAL_TEST_KILLS=50 /release/deps/guest kills_the_agent", false)
}

fn run_script(platform: &Platform, script: &str, with_power_cuts: bool) -> Result<()> {
    require_root("running the guests")?;
    debian_packages(platform.packages)?;
    let programs = build(platform)?;
    let folder = target_dir().join("vm").join(platform.architecture);
    fs::remove_dir_all(&folder).ok();
    let downloads = kernel::fetch(platform)?;

    let try_kernel = |kernel: &kernel::Kernel| {
        let home = folder.join(&kernel.release);
        let initrd = image::build(&home, &downloads.userland, kernel, &programs, script)?;
        fault::repeat_after_fault(|| run_guest(platform, kernel, &initrd, &home.join("console.log")))
    };
    std::thread::scope(|scope| {
        let guests: Vec<_> = downloads.kernels.iter().map(|kernel| scope.spawn(|| try_kernel(kernel))).collect();
        let cuts = if with_power_cuts { cut_power(&folder, &downloads, &programs) } else { Ok(()) };
        guests.into_iter().map(|guest| guest.join().expect("no guest's thread panics")).chain([cuts]).collect()
    })
}

fn run_guest(platform: &Platform, kernel: &kernel::Kernel, initrd: &Path, console: &Path) -> Result<()> {
    let (mut guest, deadline) = (boot(platform, &kernel.image, initrd, console)?, Instant::now() + TIME_LIMIT);
    while guest.0.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(200));
    }
    let output = String::from_utf8_lossy(&fs::read(console)?).replace('\r', "");
    // The firmware's first words would reset the terminal.
    println!("\n== Linux {}\n{}", kernel.release, output.rsplit("\x1b[2J").next().unwrap_or_default());
    let outcome = output.contains(image::SUCCESS).then_some(());
    fault::blame(
        outcome.with_context(|| format!("the tests failed, or did not finish, on Linux {}", kernel.release)),
        &output,
    )
}

/// Runs the test that drives a guest from outside.
fn cut_power(folder: &Path, downloads: &kernel::Downloads, programs: &[(String, PathBuf)]) -> Result<()> {
    let is_needed = |(place, _): &&(String, PathBuf)| ["release/winseal", "release/victim"].contains(&place.as_str());
    let (kernel, needed) = (&downloads.kernels[0], programs.iter().filter(is_needed).cloned().collect::<Vec<_>>());
    let initrd = image::build(&folder.join("victim"), &downloads.userland, kernel, &needed, "/release/victim")?;
    let (_, test) =
        programs.iter().find(|(place, _)| place.ends_with("/machine")).context("cargo did not build the test")?;
    let mut limited = command(&format!("timeout {}", TIME_LIMIT.as_secs()));
    limited.arg(test).arg("--nocapture").env("WINSEAL_TEST_KERNEL", &kernel.image).env("WINSEAL_TEST_INITRD", initrd);
    fault::run_tests(&mut limited, &folder.join("victim/test.log"))
}

/// Each program's place in the guest, and where it was built.
fn build(platform: &Platform) -> Result<Vec<(String, PathBuf)>> {
    let mut cargo = command(
        "cargo build --locked --release --workspace --exclude xtask --bins --test suite --test guest --test machine --message-format json-render-diagnostics",
    );
    if let Some((target, tools)) = platform.cross {
        if !command("rustup target list --installed").text()?.contains(target) {
            eprintln!("installing Rust's {target} target");
            command("rustup target add").arg(target).run()?;
        }
        let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
        cargo.args(["--target", target]).env(linker, format!("{tools}-gcc"));
    }
    let mut programs = Vec::new();
    for line in cargo.text()?.lines() {
        let message: Value = serde_json::from_str(line)?;
        if let (Some(path), Some(name)) = (message["executable"].as_str(), message["target"]["name"].as_str()) {
            let folder = if message["profile"]["test"] == true { "release/deps" } else { "release" };
            programs.push((format!("{folder}/{name}"), path.into()));
        }
    }
    if programs.is_empty() {
        bail!("cargo built nothing for the guest");
    }
    Ok(programs)
}

fn boot(platform: &Platform, kernel: &Path, initrd: &Path, console: &Path) -> Result<Service> {
    let mut qemu: Command = command(platform.qemu);
    qemu.args("-accel tcg,thread=multi -m 3072 -nographic -no-reboot -nic none -kernel".split(' '))
        .arg(kernel)
        .arg("-initrd")
        .arg(initrd);
    // Two CPUs come online later, in a test.
    qemu.arg("-append").arg(format!(
        "console={} quiet loglevel=1 panic=-1 maxcpus=2 possible_cpus=128 preempt=full mitigations=off winseal_guest",
        platform.console
    ));
    let output = File::create(console)?;
    Ok(Service(
        qemu.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn().context("cannot start QEMU")?,
    ))
}
