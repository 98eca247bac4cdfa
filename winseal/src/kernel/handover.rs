//! What a successor needs to finish a run, kept in a BPF map so that it outlives the agent.
//!
//! The agent can be killed between any two instructions. So every change here is prepared out of
//! sight, and takes effect with the store of one word.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use aya::maps::MapData;
use aya_obj::generated::{BPF_F_MMAPABLE, bpf_map_type};
use bytemuck::{Pod, Zeroable};
use winseal_common::maps::{CACHE_DATA_BYTES, EPOCH_BITS, EPOCHS_LOADED, LossCause};
use winseal_common::record::MAX_BODY_BYTES;

use crate::kernel::Error;
use crate::kernel::mapped::Mapped;

/// Raise it with any change to this layout, to that of the maps, or to the arguments of the programs
/// that a successor runs. A successor must then still be able to finish a run of the last release.
const LAYOUT_VERSION: u64 = 1;

/// Enough for a secret that is wrapped to the most auditors allowed.
const WRAPPED_BYTES: usize = 12 << 10;
/// The slot of the next epoch is never that of a loaded one.
const ANNOUNCEMENT_SLOTS: u64 = EPOCHS_LOADED + 1;
const ASIDE_BYTES: usize = 256 << 10;

/// How far the log is written. Whatever its files hold beyond this has not been shipped, and is
/// still in the kernel.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Written {
    pub segment_index: u64,
    pub segment_len: u64,
    pub records: u64,
    /// The sums of the loss notes.
    pub lost: [u64; LossCause::ALL.len()],
    pub skipped: u64,
    /// One more than the number of the close, once that is among the records.
    pub end: u64,
}

#[repr(C)]
struct Layout {
    version: u64,
    cache_count: u64,
    /// One once the run has taken over the link key.
    begun: u64,
    /// Zero, or the top bit with the pid and uid of whoever asked the agent to hand over.
    asked_by: u64,
    epochs: u64,
    current: u64,
    checkpoints: [Checkpoint; 2],
    heartbeat: Bytes<512>,
    opening: Bytes<WRAPPED_BYTES>,
    run_note: Bytes<{ MAX_BODY_BYTES.next_multiple_of(8) }>,
    announcements: [Bytes<WRAPPED_BYTES>; ANNOUNCEMENT_SLOTS as usize],
}

#[repr(C)]
struct Checkpoint {
    written: Written,
    ring_position: u64,
    /// The frames taken since then from anywhere but the ring.
    aside: Bytes<ASIDE_BYTES>,
}

#[repr(C)]
struct Bytes<const N: usize> {
    len: u64,
    data: [u8; N],
}

pub struct Handover {
    map: OwnedFd,
    memory: Mapped<Layout>,
}

macro_rules! word {
    ($handover:expr, $field:ident) => {
        $handover.word_at(offset_of!(Layout, $field))
    };
}

impl Handover {
    pub(super) fn create(cache_count: u32) -> Result<Self, Error> {
        let (kind, bytes) = (bpf_map_type::BPF_MAP_TYPE_ARRAY as u32, size_of::<Layout>() as u32);
        let shape = aya_obj::Map::new_from_params(kind, 4, bytes, 1, BPF_F_MMAPABLE);
        let map = MapData::create(shape, "HANDOVER", None).map_err(Error::during("create a BPF map"))?;
        let handover =
            map.fd().as_fd().try_clone_to_owned().and_then(Self::from_map).map_err(Error::during("map a BPF array"))?;
        word!(handover, version).store(LAYOUT_VERSION, Release);
        word!(handover, cache_count).store(cache_count.into(), Release);
        Ok(handover)
    }

    pub(super) fn open(map: OwnedFd) -> Result<Self, Error> {
        let failed = Error::during::<io::Error>("map a pinned BPF array");
        match Mapped::<u64>::new(map.as_fd(), 1).map_err(&failed)?.words()[0].load(Acquire) {
            LAYOUT_VERSION => Self::from_map(map).map_err(failed),
            _ => Err(Error::OtherLayout),
        }
    }

    fn from_map(map: OwnedFd) -> io::Result<Self> {
        Ok(Self { memory: Mapped::new(map.as_fd(), 1)?, map })
    }

    pub(super) fn map(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }

    pub(super) fn cache_count(&self) -> u32 {
        word!(self, cache_count).load(Acquire) as u32
    }

    pub fn describe_run(&self, opening: &[u8], run_note: &[u8]) {
        assert!(opening.len() <= WRAPPED_BYTES && run_note.len() <= MAX_BODY_BYTES, "the options are limited");
        self.set_bytes(offset_of!(Layout, opening), opening);
        self.set_bytes(offset_of!(Layout, run_note), run_note);
    }

    pub fn opening(&self) -> Vec<u8> {
        self.bytes(offset_of!(Layout, opening))
    }

    pub fn run_note(&self) -> Vec<u8> {
        self.bytes(offset_of!(Layout, run_note))
    }

    pub fn mark_begun(&self) {
        word!(self, begun).store(1, Release);
    }

    pub fn has_begun(&self) -> bool {
        word!(self, begun).load(Acquire) != 0
    }

    pub fn set_asked_by(&self, (pid, uid): (u32, u32)) {
        word!(self, asked_by).store(1 << 63 | u64::from(pid) << 32 | u64::from(uid), Release);
    }

    /// The pid and uid that had the agent hand over. `None` if it died.
    pub fn asked_by(&self) -> Option<(u32, u32)> {
        let word = word!(self, asked_by).load(Acquire);
        (word != 0).then_some(((word << 1 >> 33) as u32, word as u32))
    }

    /// Keys are loaded and announced for every number below this.
    pub fn limit(&self) -> u64 {
        self.epochs() << EPOCH_BITS
    }

    fn epochs(&self) -> u64 {
        word!(self, epochs).load(Acquire)
    }

    /// Call it before the probes may use the next epoch's keys.
    pub fn add_announcement(&self, announcement: &[u8]) {
        assert!(announcement.len() <= WRAPPED_BYTES, "the auditors are limited");
        self.set_bytes(announcement_at(self.epochs()), announcement);
        word!(self, epochs).fetch_add(1, Release);
    }

    /// Those of the epochs in the kernel, oldest first, as the plaintext of a block.
    pub fn announcements(&self) -> Vec<u8> {
        let loaded = self.epochs().saturating_sub(EPOCHS_LOADED)..self.epochs();
        loaded.flat_map(|epoch| self.bytes(announcement_at(epoch))).collect()
    }

    /// Also forgets the frames that were set aside, which must be among what is written.
    pub(super) fn commit(&self, written: &Written, ring_position: u64) {
        let next = word!(self, current).load(Acquire) ^ 1;
        let at = checkpoint_at(next);
        self.memory.write(at + offset_of!(Checkpoint, written), bytemuck::bytes_of(written));
        self.word_at(at + offset_of!(Checkpoint, ring_position)).store(ring_position, Release);
        self.set_bytes(at + offset_of!(Checkpoint, aside), &[]);
        word!(self, current).store(next, Release);
    }

    pub fn written(&self) -> Written {
        bytemuck::pod_read_unaligned(
            &self.memory.read(self.current(offset_of!(Checkpoint, written)), size_of::<Written>()),
        )
    }

    pub(super) fn ring_position(&self) -> u64 {
        self.word_at(self.current(offset_of!(Checkpoint, ring_position))).load(Acquire)
    }

    /// Whether a whole cache can be set aside before the next commit, with room left for a loss
    /// marker and a heartbeat.
    pub fn has_room_aside(&self) -> bool {
        self.word_at(self.aside_at()).load(Acquire) as usize + CACHE_DATA_BYTES + 4096 <= ASIDE_BYTES
    }

    /// Keeps frames until the next commit.
    pub(super) fn set_aside(&self, frames: &[u8]) {
        let len = self.word_at(self.aside_at());
        let start = len.load(Acquire) as usize;
        assert!(start + frames.len() <= ASIDE_BYTES, "callers ask for room first");
        self.memory.write(self.aside_at() + 8 + start, frames);
        len.store((start + frames.len()) as u64, Release);
    }

    pub(super) fn aside(&self) -> Vec<u8> {
        self.bytes(self.aside_at())
    }

    pub(super) fn set_heartbeat(&self, frame: &[u8]) {
        self.set_bytes(offset_of!(Layout, heartbeat), frame);
    }

    pub(super) fn heartbeat(&self) -> Vec<u8> {
        self.bytes(offset_of!(Layout, heartbeat))
    }

    fn aside_at(&self) -> usize {
        self.current(offset_of!(Checkpoint, aside))
    }

    fn current(&self, offset: usize) -> usize {
        checkpoint_at(word!(self, current).load(Acquire)) + offset
    }

    fn word_at(&self, offset: usize) -> &AtomicU64 {
        self.memory.word(0, offset)
    }

    fn set_bytes(&self, offset: usize, bytes: &[u8]) {
        self.memory.write(offset + 8, bytes);
        self.word_at(offset).store(bytes.len() as u64, Release);
    }

    fn bytes(&self, offset: usize) -> Vec<u8> {
        self.memory.read(offset + 8, self.word_at(offset).load(Acquire) as usize)
    }
}

fn checkpoint_at(which: u64) -> usize {
    offset_of!(Layout, checkpoints) + which as usize % 2 * size_of::<Checkpoint>()
}

fn announcement_at(epoch: u64) -> usize {
    offset_of!(Layout, announcements) + (epoch % ANNOUNCEMENT_SLOTS) as usize * size_of::<Bytes<WRAPPED_BYTES>>()
}
