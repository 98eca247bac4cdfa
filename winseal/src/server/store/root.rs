//! The server's store: a folder for each node, and a manifest that lists those folders.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use winseal_format::manifest::{Entry, STORE_SUBJECT, Signer};
use winseal_format::names::{NODE_FILE, host_of};
use winseal_format::sha256;
use winseal_format::text::is_host_name;

use crate::files::manifest::parts_in;
use crate::files::{Doing, Error, Readers, create_folder, create_folder_for, create_whole_for, private_file};
use crate::server::store::group;
use crate::server::store::manifest::ManifestWriter;
use crate::server::store::refusal::Refusal;
use crate::wire::message::NodeKey;

/// Signs the manifests of a server that was given no key.
pub const DEFAULT_KEY_FILE: &str = "server.key";
const CONNECTIONS_LOCK_FILE: &str = "connections.lock";
const RETENTION_LOCK_FILE: &str = "retention.lock";
/// Agents leave this much of a large file system free, so that `prune` can still write down what it does.
const RESERVE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Quotas {
    pub bytes_a_host: Option<u64>,
    pub hosts_a_key: usize,
}

pub struct Store {
    pub path: PathBuf,
    pub readers: Readers,
    pub(super) signer: Arc<Signer>,
    pub(super) quotas: Quotas,
    /// Read when the first new node comes.
    roll: Mutex<Option<Roll>>,
}

struct Roll {
    manifest: ManifestWriter,
    folders_by_login: HashMap<String, HashSet<String>>,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { bytes_a_host: None, hosts_a_key: usize::MAX }
    }
}

/// The names of the nodes' folders in a store, in order.
pub fn node_folders(store: &Path) -> Result<Vec<String>, Error> {
    let mut folders = Vec::new();
    for entry in store.read_dir().doing("list", store)? {
        let entry = entry.doing("list", store)?;
        let name = entry.file_name().into_string().ok().filter(|name| host_of(name).is_some());
        folders.extend(name.filter(|_| entry.file_type().is_ok_and(|kind| kind.is_dir())));
    }
    folders.sort();
    Ok(folders)
}

/// What agents may still fill.
pub fn free_bytes(store: &Path) -> Result<u64, Error> {
    let space = rustix::fs::statvfs(store).doing("examine", store)?;
    let [free, total] = [space.f_bavail, space.f_blocks].map(|blocks| blocks.saturating_mul(space.f_frsize));
    // Some file systems give no size.
    Ok(if total == 0 { u64::MAX } else { free.saturating_sub(RESERVE_BYTES.min(total / 8)) })
}

/// Fails unless a server keeps its logs here.
pub fn require_store(path: &Path) -> Result<(), Error> {
    if path.join(NODE_FILE).exists() {
        return Err(Error::invalid(path, "this is one host's folder; name the server's --dir, which holds it"));
    }
    match parts_in(path)?.is_empty() {
        true => Err(Error::invalid(path, "it has no manifest; name the --dir of `winseal serve` or `winseal receive`")),
        false => Ok(()),
    }
}

impl Store {
    pub fn open(path: &Path, signer: Signer, quotas: Quotas) -> Result<Arc<Self>, Error> {
        Self::open_for(Readers::Owner, path, signer, quotas)
    }

    /// With the group among its `readers`, the files that are there become readable too.
    pub fn open_for(readers: Readers, path: &Path, signer: Signer, quotas: Quotas) -> Result<Arc<Self>, Error> {
        create_folder(path)?;
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).doing("write to", path)?;
        if readers == Readers::Group {
            // Each file is created with the mode that it is to have.
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o027));
            if group::readers_of(path) != readers {
                group::open_to_group(path, &node_folders(path)?)?;
            }
        }
        Ok(Arc::new(Self { path: path.to_owned(), readers, signer: Arc::new(signer), quotas, roll: Mutex::new(None) }))
    }

    /// Records that this key signs for the store from now on, if that is news.
    pub fn introduce_signer(&self) -> Result<(), Error> {
        let mut manifest = self.manifest(None)?;
        let locked = manifest.lock(|_| {})?;
        if locked.is_signed_by_us() { Ok(()) } else { locked.append(&[])?.sync() }
    }

    /// The manifest of a node's folder, or of the store.
    pub fn manifest(&self, folder: Option<&str>) -> Result<ManifestWriter, Error> {
        let path = folder.map_or(self.path.clone(), |folder| self.path.join(folder));
        ManifestWriter::open(&path, folder.unwrap_or(STORE_SUBJECT), self.signer.clone(), self.readers, false)
    }

    /// Keeps prunes and changes of holds apart, for as long as the file is open.
    pub fn lock_retention(&self) -> Result<File, Error> {
        let path = self.path.join(RETENTION_LOCK_FILE);
        let file = private_file().create(true).truncate(false).open(&path).doing("open", &path)?;
        file.lock().doing("lock", &path).map(|()| file)
    }

    /// Takes one of the places of an SSH key among all the processes of a store, for as long as the file is open.
    pub fn take_place(&self, login: &str, most: u32) -> Result<File, Refusal> {
        let path = self.path.join(CONNECTIONS_LOCK_FILE);
        let file = private_file().create(true).truncate(false).open(&path).doing("open", &path)?;
        let key = u32::from_le_bytes(*sha256(login.as_bytes()).first_chunk().expect("a digest is longer"));
        // A place is a lock on one byte. Each try goes through all the locks, so it starts anywhere.
        let first = fastrand::u32(..most);
        for place in (first..most).chain(0..first) {
            let l_start = i64::from(key >> 2) << 32 | i64::from(place);
            let lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&lock)) {
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                locked => return Ok(locked.doing("lock", &path).map(|_| file)?),
            }
        }
        Err(Refusal::TooManyConnections(most as usize))
    }

    /// Returns the name of the node's folder.
    pub(super) fn admit(&self, host: &str, key: &NodeKey, login: &str) -> Result<String, Refusal> {
        if !is_host_name(host) {
            return Err(Refusal::BadName);
        }
        self.check_space()?;
        let folder = format!("{host}-{}", hex::encode(&sha256(key)[..16]));
        if !self.path.join(&folder).join(NODE_FILE).exists() {
            self.enrol(&folder, key, login)?;
        }
        Ok(folder)
    }

    pub fn signing_key(&self) -> [u8; 32] {
        self.signer.key()
    }

    pub(super) fn check_space(&self) -> Result<(), Refusal> {
        if free_bytes(&self.path)? == 0 { Err(Refusal::DiskFull) } else { Ok(()) }
    }

    /// The key's file comes last, so that after a crash the node is enrolled again.
    fn enrol(&self, folder: &str, key: &NodeKey, login: &str) -> Result<(), Refusal> {
        let path = self.path.join(folder);
        let unsynced = {
            let mut roll = self.roll.lock().expect("no holder panics");
            let Roll { manifest, folders_by_login } = match &mut *roll {
                Some(roll) => roll,
                empty => empty.insert(Roll {
                    manifest: ManifestWriter::open(&self.path, STORE_SUBJECT, self.signer.clone(), self.readers, true)?,
                    folders_by_login: HashMap::new(),
                }),
            };
            let locked = manifest.lock(|entry| {
                if let Entry::Node { folder, login } = entry {
                    folders_by_login.entry(login.to_owned()).or_default().insert(folder.to_owned());
                }
            })?;
            let made = folders_by_login.entry(login.to_owned()).or_default();
            if made.len() >= self.quotas.hosts_a_key && !made.contains(folder) {
                return Err(Refusal::TooManyHosts(self.quotas.hosts_a_key));
            }
            create_folder_for(self.readers, &path)?;
            let unsynced = locked.append(&[Entry::Node { folder, login }])?;
            made.insert(folder.to_owned());
            unsynced
        };
        unsynced.sync()?;
        match create_whole_for(self.readers, &path.join(NODE_FILE), format!("{}\n", hex::encode(key)).as_bytes(), true)
        {
            Err(error) if !path.join(NODE_FILE).exists() => Err(error.into()),
            _ => Ok(()),
        }
    }
}
