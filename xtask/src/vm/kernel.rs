//! Fetches Debian's kernels and a small userland, without installing them or changing apt's state.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{CommandExt, command, files_below};
use crate::tools::cache_dir;
use crate::vm::Platform;

/// A shell, what the Rust programs link to, and `setpriv`.
const USERLAND: [&str; 5] = ["busybox-static", "libc6", "libcap-ng0", "libgcc-s1", "util-linux"];

pub struct Downloads {
    pub kernels: Vec<Kernel>,
    /// The unpacked packages.
    pub userland: PathBuf,
}

pub struct Kernel {
    pub release: String,
    pub image: PathBuf,
    /// A module that does nothing, to load in a test. It may be compressed.
    pub module: PathBuf,
    /// The unpacked package.
    pub files: PathBuf,
}

/// Delete the cache's folder to move on to Debian's newer builds.
pub fn fetch(platform: &Platform) -> Result<Downloads> {
    let folder = cache_dir()?.join(format!("guest-{}", platform.architecture));
    if !folder.exists() {
        eprintln!("downloading Debian's {} and a userland into {}", platform.kernels.join(" and "), folder.display());
        let partial = folder.with_extension("partial");
        fs::remove_dir_all(&partial).ok();
        download(platform, &partial)?;
        fs::rename(partial, &folder)?;
    }
    let kernels = platform.kernels.iter().map(|name| {
        let files = files_below(&folder.join(name))?;
        let find = |start: &str| {
            files
                .iter()
                .find(|path| file_name(path).starts_with(start))
                .cloned()
                .with_context(|| format!("{name} has no {start}"))
        };
        let image = find("vmlinuz-")?;
        let release = file_name(&image).replace("vmlinuz-", "");
        Ok(Kernel { release, image, module: find("dummy.ko")?, files: folder.join(name) })
    });
    Ok(Downloads { kernels: kernels.collect::<Result<_>>()?, userland: folder.join("userland") })
}

fn download(platform: &Platform, folder: &Path) -> Result<()> {
    let work = folder.join("apt");
    fs::create_dir_all(work.join("lists/partial"))?;
    let apt = |line: &str| {
        let mut apt: Command = command(line);
        let architecture = platform.architecture;
        let options = [
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            format!("Dir::State::Lists={}", work.join("lists").display()),
            format!("Dir::Cache={}", work.display()),
            "Dir::State::status=/dev/null".to_owned(),
            "APT::Sandbox::User=root".to_owned(),
        ];
        apt.args(options.iter().flat_map(|option| ["-o", option])).current_dir(&work);
        apt
    };
    apt("apt-get update -qq").run()?;
    let unpack = |package: &str, into: &str| {
        apt("apt-get download -qq").arg(package).run()?;
        let archive = files_below(&work)?.into_iter().find(|path| file_name(path).starts_with(&format!("{package}_")));
        command("dpkg-deb -x")
            .arg(archive.with_context(|| format!("{package} was not downloaded"))?)
            .arg(folder.join(into))
            .run()
    };
    for name in platform.kernels {
        let depends =
            apt("apt-cache depends").arg(name).text().context("the guests need Debian 12's package sources")?;
        let package = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        unpack(package.with_context(|| format!("{name} names no kernel"))?, name)?;
    }
    USERLAND.iter().try_for_each(|package| unpack(package, "userland"))?;
    Ok(fs::remove_dir_all(&work)?)
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
