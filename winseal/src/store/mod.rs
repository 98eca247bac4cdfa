//! Files: keys, an agent's folder, a server's folder, and finding logs to read.

pub mod age_keys;
pub mod containers;
mod error;
pub mod folders;
pub mod machine;
pub mod spool;
pub mod state;
pub mod text_file;
pub mod vault;
pub mod writer;

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

pub use error::{Doing, Error};

/// Writes a file that only its owner can read, never over an existing one.
pub fn create_private(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let mut file = private_file().create_new(true).open(path).doing("create", path)?;
    let written = file.write_all(contents).and_then(|()| file.sync_all());
    if written.is_err() {
        std::fs::remove_file(path).ok();
    }
    written.doing("write", path)?;
    sync_parent(path)
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

fn create_folder(path: &Path) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).doing("create the folder", path)?;
    sync_parent(path)
}

fn sync_folder(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|folder| folder.sync_all()).doing("sync the folder", path)
}

fn sync_parent(path: &Path) -> Result<(), Error> {
    match sync_folder(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))) {
        // A folder can be usable by someone who may not list its parent.
        Err(error) if error.io_kind() == Some(std::io::ErrorKind::PermissionDenied) => Ok(()),
        result => result,
    }
}
