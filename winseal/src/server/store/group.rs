//! Lets the store's group read its logs. Nothing else in the store is opened up, least of all the signing key.

use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use winseal_format::manifest::{part_name, part_number};

use crate::files::snapshot::is_log_file;
use crate::files::{Doing, Error, Readers, files_in};

const GROUP_READS: u32 = 0o040;
const GROUP_ENTERS: u32 = 0o050;

/// Those for whom a store's files have been made. Its first file says so.
pub fn readers_of(store: &Path) -> Readers {
    match store.join(part_name(0)).metadata() {
        Ok(file) if file.mode() & GROUP_READS != 0 => Readers::Group,
        _ => Readers::Owner,
    }
}

/// For the files that were made before. The first file comes last, so that an interrupted start does it again.
pub fn open_to_group(store: &Path, folders: &[String]) -> Result<(), Error> {
    for folder in folders.iter().map(|folder| store.join(folder)) {
        allow(&folder, GROUP_ENTERS)?;
        let files = files_in(&folder)?;
        files.keys().filter(|name| is_log_file(name)).try_for_each(|name| allow(&folder.join(name), GROUP_READS))?;
    }
    allow(store, GROUP_ENTERS)?;
    let files = files_in(store)?;
    files
        .keys()
        .rev()
        .filter(|name| part_number(name).is_some())
        .try_for_each(|name| allow(&store.join(name), GROUP_READS))
}

fn allow(path: &Path, bits: u32) -> Result<(), Error> {
    let allowed = path.metadata().and_then(|file| match file.mode() & bits == bits {
        true => Ok(()),
        false => std::fs::set_permissions(path, Permissions::from_mode(file.mode() | bits)),
    });
    match allowed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        allowed => allowed.doing("let the group read", path),
    }
}
