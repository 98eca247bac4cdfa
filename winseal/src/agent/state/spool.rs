//! The agent's segments: which the server still lacks, and which may go to make room.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use tokio::sync::Notify;
use winseal_format::segment::split_segment_name;

use crate::files::segment_file::{keep_opening, read_header, reduce_to_opening};
use crate::files::{DRAFT_EXTENSION, Doing, Error, Readers, files_in, private_file, remove_file};
use crate::wire::Spooled;
use crate::wire::message::is_segment_name;

/// Lists, as `SERVER NAME` lines, the segments that need not be offered again.
const SHIPPED_FILE: &str = "shipped";
const START_BYTES: u64 = 64 << 10;
const SPARE_DISK_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, Default)]
pub struct Bound {
    pub max_bytes: Option<u64>,
    /// Whether segments that no server holds may be removed to make room.
    pub may_expire: bool,
}

/// How much more the spool can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Plenty,
    /// What is left is shared out: see [`Spool::reserve`].
    Low,
    None,
}

pub struct Spool {
    folder: PathBuf,
    server: Option<String>,
    bound: Bound,
    state: Mutex<State>,
    bytes: AtomicU64,
    wants_rotation: AtomicBool,
    /// For the shipper: there are changes to take.
    pub changed: Notify,
    /// For the recorder: a rotation is wanted.
    pub nudged: Notify,
    /// A segment was shipped.
    pub shipped: Notify,
}

/// A segment's new state, and when the oldest of its new records was sealed.
pub struct Change {
    pub segment: Spooled,
    pub sealed_at: Option<i64>,
}

#[derive(Default)]
struct State {
    /// Oldest first, each with whether the server durably holds it.
    segments: VecDeque<(Spooled, bool)>,
    changes: Vec<Change>,
    /// The lines of the list of shipped segments.
    listed: usize,
}

impl Spool {
    /// Starts with what earlier runs left. Call it before the new run creates its first segment.
    pub fn open(folder: &Path, server: Option<String>, bound: Bound) -> Result<Self, Error> {
        let list = std::fs::read_to_string(folder.join(SHIPPED_FILE)).unwrap_or_default();
        let shipped: HashSet<&str> =
            list.lines().filter_map(|line| line.strip_prefix(server.as_ref()?)?.strip_prefix(' ')).collect();
        let mut state = State { listed: list.lines().count(), ..State::default() };
        for (name, len) in files_in(folder)? {
            if is_segment_name(&name) {
                let is_shipped = shipped.contains(name.as_str());
                state.segments.push_back((Spooled { name, len, is_final: true }, is_shipped));
            } else if name
                .strip_suffix(DRAFT_EXTENSION)
                .and_then(|name| name.strip_suffix('.'))
                .is_some_and(is_segment_name)
            {
                remove_file(&folder.join(name))?;
            }
        }
        Ok(Self {
            folder: folder.to_owned(),
            server,
            bound,
            bytes: AtomicU64::new(state.segments.iter().map(|(segment, _)| segment.len).sum()),
            state: Mutex::new(state),
            wants_rotation: AtomicBool::new(false),
            changed: Notify::new(),
            nudged: Notify::new(),
            shipped: Notify::new(),
        })
    }

    pub fn has_server(&self) -> bool {
        self.server.is_some()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn room(&self) -> Room {
        match self.bound.max_bytes {
            Some(most) if self.bytes() >= most => Room::None,
            Some(most) if self.bytes() >= most - most / 16 => Room::Low,
            _ => Room::Plenty,
        }
    }

    /// The size of the last sixteenth of the bound, and how many bytes can still be written before it begins.
    pub fn reserve(&self) -> Option<(u64, i64)> {
        let most = self.bound.max_bytes?;
        Some((most / 16, (most - most / 16) as i64 - self.bytes() as i64))
    }

    /// Whether half of the bound can still take records, and the disk is not nearly full.
    pub fn is_mostly_free(&self) -> bool {
        let disk_has_room = rustix::fs::statvfs(&self.folder).map_or(true, |space| {
            space.f_bavail.saturating_mul(space.f_frsize) >= SPARE_DISK_BYTES.min(space.f_blocks / 10 * space.f_frsize)
        });
        disk_has_room && self.bound.max_bytes.is_none_or(|most| self.backlog_bytes() < most / 2)
    }

    /// Says that a segment has been created, has grown or has become final.
    pub fn update(&self, name: &str, len: u64, is_final: bool, sealed_at: Option<i64>) {
        let segment = Spooled { name: name.to_owned(), len, is_final };
        let mut state = self.state();
        match state.segments.iter_mut().rev().find(|(known, _)| known.name == name) {
            Some((known, _)) => {
                self.bytes.fetch_add(len - known.len, Ordering::Relaxed);
                (known.len, known.is_final) = (len, is_final);
            }
            None => {
                // The last segment of an adopted run is made after the first of the next run.
                let run = |name| split_segment_name(name).map(|(run, _)| run);
                let last_of_run = state.segments.iter().rposition(|(known, _)| run(&known.name) == run(name));
                let position = last_of_run.map_or(state.segments.len(), |position| position + 1);
                state.segments.insert(position, (segment.clone(), false));
                self.bytes.fetch_add(len, Ordering::Relaxed);
            }
        }
        if self.has_server() {
            match state.changes.iter_mut().rev().find(|change| change.segment.name == name) {
                Some(change) => *change = Change { segment, sealed_at: change.sealed_at.or(sealed_at) },
                None => state.changes.push(Change { segment, sealed_at }),
            }
            self.changed.notify_one();
        }
    }

    /// What the server may lack, oldest first. Changes are counted from here.
    pub fn start_shipping(&self) -> Vec<Spooled> {
        let mut state = self.state();
        state.changes.clear();
        state.segments.iter().filter(|(_, is_shipped)| !is_shipped).map(|(segment, _)| segment.clone()).collect()
    }

    pub fn take_changes(&self) -> Vec<Change> {
        std::mem::take(&mut self.state().changes)
    }

    /// The size of the final segments that the server does not hold whole.
    pub fn backlog_bytes(&self) -> u64 {
        let state = self.state();
        let waiting = state.segments.iter().filter(|(segment, is_shipped)| segment.is_final && !is_shipped);
        waiting.map(|(segment, _)| segment.len).sum()
    }

    pub fn has(&self, name: &str) -> bool {
        self.state().segments.iter().any(|(known, _)| known.name == name)
    }

    pub fn open_segment(&self, name: &str) -> std::io::Result<File> {
        File::open(self.folder.join(name))
    }

    /// Says that the server durably holds all of a final segment.
    pub fn mark_shipped(&self, name: &str) {
        let mut state = self.state();
        state
            .segments
            .iter_mut()
            .filter(|(known, _)| known.name == name)
            .for_each(|(_, is_shipped)| *is_shipped = true);
        let noted = private_file().create(true).append(true).open(self.folder.join(SHIPPED_FILE));
        if let Err(error) = noted.and_then(|mut list| list.write_all(self.line(name).as_bytes())) {
            tracing::debug!("cannot note that {name} was shipped, so it will be offered again: {error}");
        }
        state.listed += 1;
        self.shipped.notify_one();
    }

    /// Says that a segment's file is gone. Returns false if it is still being written.
    pub fn forget(&self, name: &str) -> bool {
        let mut state = self.state();
        let position = state.segments.iter().position(|(known, _)| known.name == name && known.is_final);
        let Some((gone, _)) = position.and_then(|position| state.segments.remove(position)) else {
            return false;
        };
        self.bytes.fetch_sub(gone.len, Ordering::Relaxed);
        self.shipped.notify_one();
        true
    }

    pub fn request_rotation(&self) {
        self.wants_rotation.store(true, Ordering::Relaxed);
        self.nudged.notify_one();
    }

    pub fn take_rotation_request(&self) -> bool {
        self.wants_rotation.load(Ordering::Relaxed) && self.wants_rotation.swap(false, Ordering::Relaxed)
    }

    /// Removes segments that may go, only ever the oldest, until a quarter of the bound is free.
    /// When the disk itself is full it removes at least one.
    pub fn make_room(&self, mut disk_is_full: bool) -> Result<(), Error> {
        while std::mem::take(&mut disk_is_full)
            || self.bound.max_bytes.is_some_and(|most| self.bytes() > most - most / 4)
        {
            let Some(name) = self.removable() else {
                break;
            };
            let path = self.folder.join(&name);
            let header = match read_header(&path) {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => None,
                header => header?.ok(),
            };
            match header.as_ref().map(|header| (header, keep_opening(&self.folder, header, Readers::Owner))) {
                Some((header, Err(error))) if error.is_disk_full() => reduce_to_opening(&path, header)?,
                kept => kept.map_or(Ok(()), |(_, kept)| kept).and_then(|()| remove_file(&path))?,
            }
            self.forget(&name);
        }
        self.shorten_list()
    }

    /// Returns whether the disk has room for a run's first blocks.
    pub fn make_room_to_start(&self) -> Result<bool, Error> {
        let has_room = || {
            let space = rustix::fs::statvfs(&self.folder).ok().filter(|space| space.f_blocks > 0);
            space.is_none_or(|space| space.f_bfree.saturating_mul(space.f_frsize) >= START_BYTES)
        };
        self.make_room(false)?;
        while !has_room() && self.removable().is_some() {
            self.make_room(true)?;
        }
        Ok(has_room())
    }

    fn removable(&self) -> Option<String> {
        let state = self.state();
        let (oldest, is_shipped) = state.segments.front()?;
        (oldest.is_final && (*is_shipped || self.bound.may_expire)).then(|| oldest.name.clone())
    }

    /// Drops the lines of segments that are gone, once they are most of the list.
    fn shorten_list(&self) -> Result<(), Error> {
        let mut state = self.state();
        if state.listed <= 2 * state.segments.len() + 100 || !self.has_server() {
            return Ok(());
        }
        let shipped = state.segments.iter().filter(|(_, is_shipped)| *is_shipped);
        let lines: Vec<String> = shipped.map(|(segment, _)| self.line(&segment.name)).collect();
        state.listed = lines.len();
        // Should this be cut short, some segments are offered again.
        let path = self.folder.join(SHIPPED_FILE);
        std::fs::write(&path, lines.concat()).doing("write", &path)
    }

    fn line(&self, name: &str) -> String {
        format!("{} {name}\n", self.server.as_deref().unwrap_or_default())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
