//! One connection's hold on a node's folder. All that it can do there is append.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use winseal_format::manifest::Entry;

use crate::files::{Error, files_in};
use crate::server::store::manifest::{ManifestWriter, Unsynced};
use crate::server::store::refusal::Refusal;
use crate::server::store::root::Store;
use crate::server::store::segment::Stored;
use crate::wire::message::{Held, NodeKey, is_segment_name};

/// What a file costs at least, so that a quota also limits their number.
const FILE_BYTES: u64 = 4096;
/// The free space is looked at each time that this much more was stored.
const SPACE_CHECK_BYTES: u64 = 32 << 10;

pub struct NodeFolder {
    pub folder: String,
    store: Arc<Store>,
    manifest: Mutex<ManifestWriter>,
    used: AtomicU64,
    is_taken_over: AtomicBool,
}

impl NodeFolder {
    /// The caller has checked that the agent holds the node key. `login` names its SSH key.
    pub fn connect(store: Arc<Store>, host: &str, key: &NodeKey, login: &str, peer: &str) -> Result<Self, Refusal> {
        let folder = store.admit(host, key, login)?;
        let manifest = Mutex::new(store.manifest(Some(&folder))?);
        let node = Self { folder, store, manifest, used: AtomicU64::new(0), is_taken_over: AtomicBool::new(false) };
        node.measure()?;
        node.charge(FILE_BYTES)?;
        // The next sync covers it.
        let _ = node.record(&[Entry::Connected { peer }])?;
        node.is_taken_over.store(false, Ordering::Relaxed);
        Ok(node)
    }

    pub fn used_bytes(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub fn open(&self, name: &str) -> Result<(Stored, Held), Refusal> {
        if !is_segment_name(name) {
            return Err(Refusal::BadName);
        }
        let (stored, held) = Stored::open(&self.store.path.join(&self.folder), name, self.store.readers)?;
        if held.len == 0 {
            self.charge(FILE_BYTES)?;
            // Before the file exists, but not synced: new records must not wait for the disk.
            let _ = self.record(&[Entry::Begun { name }])?;
        }
        Ok((stored, held))
    }

    pub fn append(&self, stored: &Stored, bytes: &[u8]) -> Result<(), Refusal> {
        self.charge(bytes.len() as u64)?;
        stored.append(bytes)
    }

    /// It is on disk before anything can overtake the backlog.
    pub fn note_backlog(&self, segments: &[(String, u64)]) -> Result<(), Refusal> {
        self.charge(0)?;
        let entries: Vec<_> = segments.iter().map(|(name, len)| Entry::Owed { name, len: *len }).collect();
        Ok(self.record(&entries)?.sync()?)
    }

    /// Makes copies durable, those marked so as whole, and then says that in the manifest.
    pub fn sync<'a>(&self, copies: impl Iterator<Item = (&'a Stored, bool)>) -> Result<(), Refusal> {
        let mut entries = Vec::new();
        for (stored, is_whole) in copies {
            entries.extend(stored.sync()?);
            if is_whole {
                // An agent can close the same segment again and again.
                self.charge(0)?;
                entries.extend(stored.finish()?);
            }
        }
        if !entries.is_empty() {
            self.record(&entries)?.sync()?;
        }
        Ok(())
    }

    /// Fails once the node has connected again, to this process or another.
    pub fn check_current(&self) -> Result<(), Refusal> {
        drop(self.manifest.lock().expect("no holder panics").lock(|entry| self.notice(entry))?);
        if self.is_taken_over.load(Ordering::Relaxed) { Err(Refusal::TakenOver) } else { Ok(()) }
    }

    pub fn disconnect(&self, reason: &str) -> Result<(), Refusal> {
        self.check_current()?;
        Ok(self.record(&[Entry::Disconnected { reason }])?.sync()?)
    }

    fn record(&self, entries: &[Entry]) -> Result<Unsynced, Error> {
        let unsynced =
            self.manifest.lock().expect("no holder panics").lock(|entry| self.notice(entry))?.append(entries)?;
        self.used.fetch_add(unsynced.bytes, Ordering::Relaxed);
        Ok(unsynced)
    }

    fn notice(&self, entry: Entry) {
        self.is_taken_over.fetch_or(matches!(entry, Entry::Connected { .. }), Ordering::Relaxed);
    }

    fn charge(&self, bytes: u64) -> Result<(), Refusal> {
        if let Some(quota) = self.store.quotas.bytes_a_host {
            // It may have been pruned since it was measured.
            if self.used_bytes() + bytes > quota && self.measure()? + bytes > quota {
                return Err(Refusal::OverQuota(quota));
            }
        }
        let before = self.used.fetch_add(bytes, Ordering::Relaxed);
        if bytes == 0 || before / SPACE_CHECK_BYTES != (before + bytes) / SPACE_CHECK_BYTES {
            self.store.check_space()?;
        }
        Ok(())
    }

    fn measure(&self) -> Result<u64, Error> {
        let used = files_in(&self.store.path.join(&self.folder))?.values().map(|len| FILE_BYTES.max(*len)).sum();
        self.used.store(used, Ordering::Relaxed);
        Ok(used)
    }
}
