//! A segment on the server, as one connection sees it.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use ring::digest::{Context, SHA256};
use winseal_format::manifest::Entry;

use crate::files::segment_file::{digest_of, hash_start};
use crate::files::{Doing, Error, Readers, now, sync_parent};
use crate::server::store::refusal::Refusal;
use crate::wire::message::Held;

/// A file's mode tells every process that it takes no more bytes.
const WRITABLE: u32 = 0o200;
/// Its fsync failed. The kernel may have dropped its data and yet report a later fsync as good, so it
/// is never vouched for again, and the agent sends another copy.
const UNSOUND: u32 = 0o1000;

pub struct Stored {
    name: String,
    path: PathBuf,
    readers: Readers,
    /// Created with the first bytes.
    file: OnceLock<File>,
    contents: Mutex<Contents>,
    name_is_durable: AtomicBool,
}

struct Contents {
    len: u64,
    hash: Context,
    /// When the last bytes came, unless the manifest has that.
    arrived: Option<i64>,
}

impl Stored {
    pub(super) fn open(folder: &Path, name: &str, readers: Readers) -> Result<(Self, Held), Error> {
        let (path, file) = (folder.join(name), OnceLock::new());
        let (mut len, mut hash, mut mode) = (0, Context::new(&SHA256), WRITABLE);
        match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            metadata => {
                mode = metadata.doing("examine", &path)?.mode();
                let opened = open(&path, mode & WRITABLE != 0, None).doing("open", &path)?;
                len = opened.metadata().doing("examine", &path)?.len();
                hash = hash_start(file.get_or_init(|| opened), len).doing("read", &path)?;
            }
        }
        let digest = if mode & UNSOUND == 0 { digest_of(hash.clone()) } else { Default::default() };
        let contents = Mutex::new(Contents { len, hash, arrived: None });
        let stored =
            Self { name: name.to_owned(), path, readers, file, contents, name_is_durable: AtomicBool::new(false) };
        Ok((stored, Held { len, digest, is_whole: mode & WRITABLE == 0 }))
    }

    pub(super) fn append(&self, bytes: &[u8]) -> Result<(), Refusal> {
        if bytes.is_empty() {
            return Ok(());
        }
        let mut contents = self.contents();
        let mut file = match self.file.get() {
            Some(file) => file,
            None => open(&self.path, true, Some(self.readers))
                .doing("create", &self.path)
                .map(|file| self.file.get_or_init(|| file))?,
        };
        self.while_unchanged(file, contents.len, |metadata| match metadata.mode() & WRITABLE {
            0 => Err(Refusal::OutOfStep),
            _ => Ok(file.write_all(bytes).doing("write", &self.path)?),
        })?;
        contents.len += bytes.len() as u64;
        contents.hash.update(bytes);
        contents.arrived = Some(now());
        Ok(())
    }

    /// Returns what the manifest has yet to say about what is now durable.
    pub(super) fn sync(&self) -> Result<Option<Entry<'_>>, Error> {
        let Some(file) = self.file.get() else {
            return Ok(None);
        };
        let (len, arrived, hash) = {
            let mut contents = self.contents();
            (contents.len, contents.arrived.take(), contents.hash.clone())
        };
        let read_only = if self.readers == Readers::Group { 0o440 } else { 0o400 };
        let give_up = |_: &io::Error| drop(file.set_permissions(Permissions::from_mode(read_only | UNSOUND)));
        file.sync_data().inspect_err(give_up).doing("sync", &self.path)?;
        if !self.name_is_durable.swap(true, Ordering::Relaxed) {
            sync_parent(&self.path)?;
        }
        Ok(arrived.map(|at| Entry::Arrived { name: &self.name, len, at, digest: Some(digest_of(hash)) }))
    }

    /// Closes a synced segment for good.
    pub(super) fn finish(&self) -> Result<Option<Entry<'_>>, Refusal> {
        let Some(file) = self.file.get() else {
            return Ok(None);
        };
        let contents = self.contents();
        self.while_unchanged(file, contents.len, |metadata| {
            let read_only = Permissions::from_mode(metadata.mode() & 0o444);
            Ok(file.set_permissions(read_only).doing("protect", &self.path)?)
        })?;
        Ok(Some(Entry::Whole { name: &self.name, len: contents.len, digest: digest_of(contents.hash.clone()) }))
    }

    /// Another connection may have appended to the file, or a prune removed it.
    fn while_unchanged(
        &self,
        file: &File,
        len: u64,
        change: impl FnOnce(Metadata) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        file.lock().doing("lock", &self.path)?;
        let changed = file.metadata().doing("examine", &self.path).map_err(Refusal::from).and_then(|metadata| {
            let is_unchanged = metadata.len() == len && metadata.nlink() > 0 && metadata.mode() & UNSOUND == 0;
            if is_unchanged { change(metadata) } else { Err(Refusal::OutOfStep) }
        });
        file.unlock().doing("unlock", &self.path)?;
        changed
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("no holder panics")
    }
}

fn open(path: &Path, for_appending: bool, create_for: Option<Readers>) -> io::Result<File> {
    create_for
        .unwrap_or_default()
        .file()
        .write(false)
        .append(for_appending)
        .create(create_for.is_some())
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use winseal_format::sha256;

    #[test]
    fn of_two_connections_only_the_one_in_step_can_append() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Stored::open(folder.path(), "a.wseg", Readers::Owner).unwrap();
        let (old, _) = open();
        old.append(b"abc").unwrap();
        let (new, held) = open();
        assert_eq!(held, Held { len: 3, digest: sha256(b"abc"), is_whole: false });
        new.append(b"de").unwrap();
        assert!(matches!(old.append(b"de"), Err(Refusal::OutOfStep)));
        assert!(matches!(old.finish(), Err(Refusal::OutOfStep)));

        let (late, _) = open();
        assert_eq!(new.finish().unwrap(), Some(Entry::Whole { name: "a.wseg", len: 5, digest: sha256(b"abcde") }));
        assert!(matches!(late.append(b"f"), Err(Refusal::OutOfStep)));
        assert_eq!(open().1, Held { len: 5, digest: sha256(b"abcde"), is_whole: true });
    }
}
