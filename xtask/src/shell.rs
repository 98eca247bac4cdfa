//! Running other programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// A command from words separated by spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    // What `cargo run` told us about xtask would make build scripts look out of date.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

pub trait CommandExt {
    /// Runs to the end; any status but success is an error.
    fn run(&mut self) -> Result<()>;

    /// The same, returning the trimmed standard output.
    fn text(&mut self) -> Result<String>;

    /// Whether it exists and succeeds. Prints nothing.
    fn works(&mut self) -> bool;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", line_of(self)))?;
        ensure!(status.success(), "`{}` failed with {status}", line_of(self));
        Ok(())
    }

    fn text(&mut self) -> Result<String> {
        let output =
            self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{}`", line_of(self)))?;
        ensure!(output.status.success(), "`{}` failed with {}", line_of(self), output.status);
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

pub fn line_of(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

pub fn require_root(purpose: &str) -> Result<()> {
    let is_root = command("id -u").text()? == "0";
    ensure!(is_root, "{purpose} loads eBPF programs, which needs root: try sudo -E env \"PATH=$PATH\" cargo xtask ...");
    Ok(())
}

/// Every file below `folder`, sorted.
pub fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_below(&path)?);
        } else {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
