//! The maps that the agent reads and writes in place, while the probes run.

use std::marker::PhantomData;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use winseal_common::maps::{
    CACHE_DATA_BYTES, Cache, Control, FIRST_CPU_CACHE, FRAME_BODY_AT, KEY_LOADED, KEY_SLOTS, KeySlot, LOSS_CACHE,
    LossCause, NOTE_CACHE,
};
use winseal_common::rules::Place;

use crate::proto::epoch::OneTimeKey;

/// A BPF array of `T`, mapped into this process and seen as atomic words.
pub struct Mapped<T> {
    start: NonNull<AtomicU64>,
    bytes: usize,
    element: PhantomData<T>,
}

impl<T> Mapped<T> {
    pub fn new(map: BorrowedFd, count: usize) -> std::io::Result<Self> {
        let bytes = count * size_of::<T>();
        // SAFETY: a fresh mapping, which overlaps nothing; the kernel refuses one longer than the map.
        let start = unsafe {
            let start =
                mmap(std::ptr::null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, map, 0)?;
            madvise(start, bytes, Advice::LinuxDontDump)?;
            madvise(start, bytes, Advice::LinuxDontFork)?;
            start
        };
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never returns null"), bytes, element: PhantomData })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; atomics allow the kernel's writes.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes / 8) }
    }

    /// Copies bytes in, from a word's boundary. The last word is padded with zeros.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (word, chunk) in self.words()[offset / 8..].iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_le_bytes(padded), Relaxed);
        }
    }

    fn word(&self, index: u32, offset: usize) -> &AtomicU64 {
        &self.words()[(index as usize * size_of::<T>() + offset) / 8]
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and no borrow of it outlives `self`.
        unsafe { munmap(self.start.as_ptr().cast(), self.bytes) }.ok();
    }
}

pub struct Shared {
    pub(super) control: Mapped<Control>,
    pub(super) keys: Mapped<KeySlot>,
    pub(super) caches: Mapped<Cache>,
    pub(super) cache_count: u32,
}

macro_rules! control {
    ($shared:expr, $field:ident) => {
        $shared.control.word(0, offset_of!(Control, $field))
    };
}

macro_rules! cache {
    ($shared:expr, $index:expr, $field:ident) => {
        $shared.caches.word($index, offset_of!(Cache, $field))
    };
}

impl Shared {
    pub fn cache_count(&self) -> u32 {
        self.cache_count
    }

    /// The next number to be taken.
    pub fn counter(&self) -> u64 {
        control!(self, counter).load(SeqCst)
    }

    pub fn limit(&self) -> u64 {
        control!(self, limit).load(SeqCst)
    }

    /// Loads the key of a number that is not below the limit yet.
    #[inline]
    pub fn load_key(&self, seq: u64, key: OneTimeKey) {
        let slot = (seq % KEY_SLOTS as u64) as u32;
        self.keys.word(slot, offset_of!(KeySlot, x)).store(key.x | KEY_LOADED, Relaxed);
        self.keys.word(slot, offset_of!(KeySlot, pad)).store(key.pad, Relaxed);
    }

    /// Lets the probes use the keys of every number below `limit`.
    pub fn publish_limit(&self, limit: u64) {
        control!(self, limit).store(limit, SeqCst);
    }

    /// Has every thread and file described again before its next event.
    pub fn next_generation(&self) {
        control!(self, generation).fetch_add(1, SeqCst);
    }

    /// Asks for the next event to be flushed at once, with a wake-up.
    pub fn set_asleep(&self, asleep: bool) {
        control!(self, agent_asleep).store(asleep.into(), SeqCst);
    }

    /// Whether no cache is taking an event, and if asked, whether none holds one.
    pub fn caches_are_idle(&self, and_empty: bool) -> bool {
        // The lock first: whoever has released it has also set `oldest`.
        self.cpu_caches().all(|index| {
            cache!(self, index, lock).load(SeqCst) == 0 && (!and_empty || cache!(self, index, oldest).load(SeqCst) == 0)
        })
    }

    /// Totals since the run began.
    pub fn lost(&self, cause: LossCause) -> u64 {
        self.control.word(0, offset_of!(Control, lost) + 8 * cause as usize).load(SeqCst)
    }

    /// Returns whether the marker was armed before.
    pub fn arm_loss_marker(&self, armed: bool) -> bool {
        control!(self, loss_armed).swap(armed.into(), SeqCst) != 0
    }

    /// The frame of the marker that loss has begun, once a probe has sealed it.
    pub fn take_loss_marker(&self) -> Option<Vec<u8>> {
        let is_ready =
            cache!(self, LOSS_CACHE, used).load(SeqCst) != 0 && cache!(self, LOSS_CACHE, lock).load(SeqCst) == 0;
        is_ready.then(|| self.take_frames(LOSS_CACHE))
    }

    pub fn cpu_caches(&self) -> std::ops::Range<u32> {
        FIRST_CPU_CACHE..self.cache_count
    }

    /// Locks a cache for good and returns its frames, or `None` while a probe holds it.
    pub fn seize_cache(&self, index: u32) -> Option<Vec<u8>> {
        cache!(self, index, lock).compare_exchange(0, 1, SeqCst, SeqCst).ok().map(|_| self.take_frames(index))
    }

    pub(super) fn take_folds_pending(&self) -> bool {
        control!(self, folds_pending).swap(0, SeqCst) != 0
    }

    pub(super) fn set_snapshot_seals(&self, seals: bool) {
        control!(self, snapshot_seals).store(seals.into(), SeqCst);
    }

    /// The place and inode key of the file that the probes were last asked about.
    pub(super) fn located(&self) -> (Place, u64) {
        let word = |position: usize| self.control.word(0, offset_of!(Control, place) + 8 * position).load(SeqCst);
        (
            bytemuck::cast(std::array::from_fn::<_, { size_of::<Place>() / 8 }, _>(word)),
            control!(self, inode_key).load(SeqCst),
        )
    }

    pub(super) fn write_note(&self, body: &[u8]) {
        self.caches.write(NOTE_CACHE as usize * size_of::<Cache>() + offset_of!(Cache, data) + FRAME_BODY_AT, body);
    }

    pub(super) fn take_frames(&self, index: u32) -> Vec<u8> {
        let used = (cache!(self, index, used).swap(0, SeqCst) as usize).min(CACHE_DATA_BYTES);
        let offsets = (offset_of!(Cache, data)..).step_by(8).take(used / 8);
        offsets.flat_map(|offset| self.caches.word(index, offset).load(Relaxed).to_le_bytes()).collect()
    }
}

impl Drop for Shared {
    /// The kernel frees a map without clearing it.
    fn drop(&mut self) {
        self.publish_limit(0);
        self.keys.words().iter().for_each(|word| word.store(0, Relaxed));
    }
}
