//! A test's own folder, with an auditor's key.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Log, Ran, run, winseal};

pub struct Scratch {
    folder: TempDir,
    pub auditor: String,
}

impl Default for Scratch {
    fn default() -> Self {
        let mut scratch = Self { folder: tempfile::tempdir().unwrap(), auditor: String::new() };
        scratch.auditor = scratch.run(&["keygen", "--out", "auditor.key"]).success();
        scratch
    }
}

impl Scratch {
    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// A path as events show it.
    pub fn text(&self, name: &str) -> String {
        self.path(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// A winseal command that runs in this folder.
    pub fn winseal(&self, arguments: &[&str]) -> Command {
        let mut command = winseal(arguments);
        command.current_dir(self.root());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        run(&mut self.winseal(arguments))
    }

    /// Runs a shell script in this folder, unrecorded.
    pub fn shell(&self, script: &str) -> Ran {
        run(Command::new("sh").args(["-ec", script]).env("WINSEAL", crate::binary()).current_dir(self.root()))
    }

    /// `winseal run` into the folder `log`, lacking only its scope.
    pub fn agent_command(&self, options: &[&str]) -> Command {
        let mut command = self.winseal(&["run", "--dir", "log", "--name", "web-1", "--auditor", &self.auditor]);
        command.args(options);
        command
    }

    /// Records a shell script.
    pub fn record(&self, options: &[&str], script: &str) -> Ran {
        run(self.agent_command(options).args(["--", "sh", "-ec", script]))
    }

    pub fn log(&self, folder: &str) -> Log<'_> {
        Log::new(self, folder)
    }
}

/// A file system that goes when the test does.
pub struct Mount(PathBuf);

impl Mount {
    pub fn tmpfs(path: PathBuf, size: &str) -> Self {
        std::fs::create_dir_all(&path).unwrap();
        run(Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={size}"), "none"]).arg(&path)).success();
        Self(path)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        Command::new("umount").arg("-l").arg(&self.0).status().ok();
    }
}
