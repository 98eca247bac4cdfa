//! The server's store. All that it lets an agent do is append to files in the agent's own folder.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use crate::proto::segment::MAX_SEGMENT_BYTES;
use crate::proto::text::is_host_name;
use crate::proto::wire::{NodeKey, is_segment_name};
use crate::proto::{Digest, sha256};
use crate::store::{Doing, Error, create_folder, create_private, private_file, sync_parent};

/// Holds the node's public key, and marks a folder as a server's.
pub const NODE_FILE: &str = "node.pub";

/// Files whose fsync failed. The kernel may have dropped their data and yet report a later fsync as
/// good, so they are never vouched for again, and the agent sends another copy.
static UNSOUND: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

#[derive(Clone)]
pub struct Vault(PathBuf);

/// The folder of one host name and node key.
pub struct NodeFolder(PathBuf);

/// A segment on the server.
pub struct Stored {
    path: PathBuf,
    /// Created with the first bytes, so that a question leaves nothing behind.
    file: OnceLock<File>,
    name_is_durable: AtomicBool,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("that is not a valid name")]
    BadName,
    #[error("the bytes would leave a gap after the {0} that the server holds")]
    Gap(u64),
    #[error("the bytes differ from those that the server holds, which it never changes")]
    Conflict,
    #[error("a segment is at most {} MiB", MAX_SEGMENT_BYTES >> 20)]
    TooLong,
    #[error(transparent)]
    Store(#[from] Error),
}

impl Vault {
    pub fn open(path: &Path) -> Result<Self, Error> {
        create_folder(path)?;
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).doing("write to", path)?;
        Ok(Self(path.to_owned()))
    }

    /// The caller has checked that the agent holds the node key.
    pub fn node(&self, host: &str, key: &NodeKey) -> Result<NodeFolder, Refusal> {
        if !is_host_name(host) {
            return Err(Refusal::BadName);
        }
        let path = self.0.join(format!("{host}-{}", hex::encode(&sha256(key)[..16])));
        create_folder(&path)?;
        match create_private(&path.join(NODE_FILE), format!("{}\n", hex::encode(key)).as_bytes()) {
            Err(error) if error.io_kind() != Some(ErrorKind::AlreadyExists) => Err(error.into()),
            _ => Ok(NodeFolder(path)),
        }
    }
}

impl NodeFolder {
    pub fn segment(&self, name: &str) -> Result<Stored, Refusal> {
        if !is_segment_name(name) {
            return Err(Refusal::BadName);
        }
        Ok(Stored { path: self.0.join(name), file: OnceLock::new(), name_is_durable: AtomicBool::new(false) })
    }
}

impl Stored {
    /// The length and digest of what is there.
    pub fn fingerprint(&self) -> Result<(u64, Digest), Error> {
        let file = match self.file(false) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((0, sha256(&[]))),
            file => file.doing("open", &self.path)?,
        };
        let len = file.metadata().doing("examine", &self.path)?.len();
        if UNSOUND.lock().expect("no holder panics").contains(&self.path) {
            return Ok((len, Digest::default()));
        }
        Ok((len, digest_of_start(file, len).doing("read", &self.path)?))
    }

    /// Appends the part of `bytes` that is new. Bytes that arrive twice, as when a dying connection
    /// overlaps its successor, must be the same and are stored once.
    pub fn append(&self, offset: u64, bytes: &[u8]) -> Result<(), Refusal> {
        if offset.saturating_add(bytes.len() as u64) > MAX_SEGMENT_BYTES as u64 {
            return Err(Refusal::TooLong);
        }
        let file = match self.file(offset == 0 && !bytes.is_empty()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(Refusal::Gap(0)),
            file => file.doing("open", &self.path)?,
        };
        // Other connections, in this process or another, have the file open too.
        file.lock().doing("lock", &self.path)?;
        let appended = self.append_locked(file, offset, bytes);
        file.unlock().doing("unlock", &self.path)?;
        appended
    }

    /// Returns the length that is now durable.
    pub fn sync(&self) -> Result<u64, Error> {
        let Some(file) = self.file.get() else {
            return Ok(0);
        };
        let len = file.metadata().doing("examine", &self.path)?.len();
        let give_up = |_: &io::Error| UNSOUND.lock().expect("no holder panics").extend([self.path.clone()]);
        file.sync_data().inspect_err(give_up).doing("sync", &self.path)?;
        if !self.name_is_durable.load(Ordering::Acquire) {
            sync_parent(&self.path)?;
            self.name_is_durable.store(true, Ordering::Release);
        }
        Ok(len)
    }

    fn append_locked(&self, mut file: &File, offset: u64, bytes: &[u8]) -> Result<(), Refusal> {
        let len = file.metadata().doing("examine", &self.path)?.len();
        let overlap = len.checked_sub(offset).ok_or(Refusal::Gap(len))?;
        let (repeated, new) = bytes.split_at(bytes.len().min(overlap as usize));
        let mut held = vec![0; repeated.len()];
        file.read_exact_at(&mut held, offset).doing("read", &self.path)?;
        if held != repeated {
            return Err(Refusal::Conflict);
        }
        Ok(io::Write::write_all(&mut file, new).doing("write", &self.path)?)
    }

    fn file(&self, create: bool) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = private_file().append(true).create(create).custom_flags(libc::O_NOFOLLOW).open(&self.path)?;
        Ok(self.file.get_or_init(|| file))
    }
}

/// The SHA-256 of a file's first `len` bytes, which is how agent and server compare their copies.
pub fn digest_of_start(file: &File, len: u64) -> io::Result<Digest> {
    let mut context = ring::digest::Context::new(&ring::digest::SHA256);
    let mut buffer = vec![0; 64 << 10];
    for offset in (0..len).step_by(buffer.len()) {
        let chunk = &mut buffer[..(len - offset).min(64 << 10) as usize];
        file.read_exact_at(chunk, offset)?;
        context.update(chunk);
    }
    Ok(context.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_bytes_can_only_be_extended() {
        let temporary = tempfile::tempdir().unwrap();
        let node = Vault::open(temporary.path()).unwrap().node("web", &[1; 32]).unwrap();
        let (old, new) = (node.segment("a.wseg").unwrap(), node.segment("a.wseg").unwrap());
        old.append(0, b"abc").unwrap();
        new.append(1, b"bcde").unwrap();
        old.append(3, b"d").unwrap();
        assert!(matches!(new.append(4, b"Xf"), Err(Refusal::Conflict)));
        assert!(matches!(new.append(6, b"g"), Err(Refusal::Gap(5))));
        assert!(matches!(new.append(u64::MAX, b"g"), Err(Refusal::TooLong)));
        assert_eq!(old.fingerprint().unwrap(), (5, sha256(b"abcde")));
    }

    #[test]
    fn no_name_reaches_another_folder_or_file() {
        let temporary = tempfile::tempdir().unwrap();
        let vault = Vault::open(temporary.path()).unwrap();
        assert!(matches!(vault.node("../web", &[1; 32]), Err(Refusal::BadName)));
        let node = vault.node("web", &[1; 32]).unwrap();
        assert_ne!(node.0, vault.node("web", &[2; 32]).unwrap().0);
        for name in ["../a.wseg", "/a.wseg", "b/a.wseg", NODE_FILE, ".wseg", "", "a.wseg\0"] {
            assert!(matches!(node.segment(name), Err(Refusal::BadName)), "{name:?}");
        }
    }
}
