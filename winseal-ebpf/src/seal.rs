//! Gives a finished frame its numbers and tags, and erases their keys.

use aya_log_ebpf::error;
use winseal_common::mac;
use winseal_common::maps::{
    Control, FRAME_BODY_AT, FRAME_HEADER_AT, KEY_SLOTS, KeySlot, Priority, cache_count, frame_bytes, frame_tags_at,
};
use winseal_common::record::{HEADER_BYTES, Header, MAX_PARTS, OUTCOME_BYTES, PART_BYTES, part_count, part_flags};

use crate::atomic::word;
use crate::cache::Cache;
use crate::kernel::{bounded, rolled};
use crate::maps::{KEYS, setting};

/// No reduced tag has this value, so the record cannot verify.
const NO_TAG: u64 = u64::MAX;

/// Seals the frame between a locked cache's `used` and `cursor`, and returns its first number.
///
/// Without keys it takes no number. Once it has taken one, nothing can fail: that is why a hole in
/// the numbers always means that a record was removed.
#[inline(always)]
pub fn seal(cache: Cache, control: *mut Control, priority: Priority, now: u64) -> Option<u64> {
    let start = cache.used().get() as usize;
    let body_bytes = (word!(cache.memory, cursor).get() as usize).wrapping_sub(start + FRAME_BODY_AT);
    let is_plain = body_bytes == OUTCOME_BYTES;
    let parts = if is_plain { 1 } else { part_count(body_bytes) };

    let counter = word!(control, counter);
    let headroom = priority.headroom(cache_count(setting!(possible_cpus)).into());
    if counter.get() + headroom > word!(control, limit).get() {
        return None;
    }
    let seq = counter.fetch_add(parts as u64);

    let frame = cache.data(start);
    let header = frame.wrapping_add(FRAME_HEADER_AT).cast::<Header>();
    // SAFETY: the frame's start is within the cache, which we have locked.
    unsafe {
        frame.cast::<u32>().write(body_bytes as u32);
        (*header).seq = seq;
        (*header).time = now;
    }
    if is_plain {
        let tag = loaded_key(seq).map_or_else(|| no_key(seq), |key| tag_plain(key, header.cast()));
        // SAFETY: as above.
        unsafe { frame.add(frame_tags_at(OUTCOME_BYTES)).cast::<u64>().write(tag) };
        cache.used().set((start + frame_bytes(OUTCOME_BYTES)) as u64);
    } else {
        seal_parts(cache.index, body_bytes as u32);
    }
    Some(seq)
}

/// Tags each record of the frame at `used`, and commits the frame.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn seal_parts(index: u32, body_bytes: u32) -> u32 {
    let Some(cache) = Cache::at(index) else {
        return 0;
    };
    let body_bytes = body_bytes as usize;
    let parts = part_count(body_bytes);
    for part in rolled(MAX_PARTS) {
        if part as usize >= parts {
            break;
        }
        seal_part(index, body_bytes as u32, part);
    }
    cache.used().set(cache.used().get() + frame_bytes(body_bytes) as u64);
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn seal_part(index: u32, body_bytes: u32, part: u32) -> u32 {
    let Some(cache) = Cache::at(index) else {
        return 0;
    };
    let (body_bytes, part) = (body_bytes as usize, part as usize);
    let start = cache.used().get() as usize;
    let header = cache.data(start + FRAME_HEADER_AT).cast::<Header>();
    // SAFETY: `data` stays within the cache, which we have locked.
    unsafe {
        // The frame's header stands in for this record's while it is tagged.
        let (first_seq, first_flags) = ((*header).seq, (*header).flags);
        let seq = first_seq + part as u64;
        (*header).seq = seq;
        (*header).flags = first_flags | part_flags(part, part_count(body_bytes));

        let body = cache.data(start + FRAME_BODY_AT + part * PART_BYTES);
        let len = bounded::<0xfff>(HEADER_BYTES + (body_bytes - part * PART_BYTES).min(PART_BYTES));
        let tag = loaded_key(seq).map_or_else(|| no_key(seq), |key| tag_any(key, header.cast(), body, len));
        cache.data(start + frame_tags_at(body_bytes) + 8 * part).cast::<u64>().write(tag);

        (*header).seq = first_seq;
        (*header).flags = first_flags;
    }
    1
}

#[inline(always)]
fn loaded_key(seq: u64) -> Option<*mut KeySlot> {
    let key = KEYS.get_ptr_mut(seq as u32 % KEY_SLOTS as u32)?;
    // Only the byte with the `KEY_LOADED` bit, which holds too little of the key to matter.
    // SAFETY: within the map value.
    (unsafe { key.cast::<u8>().add(7).read_volatile() } & 0x80 != 0).then_some(key)
}

/// The limit rules this out unless somebody has written to the maps, and then the log should say
/// `tampered`.
#[inline(always)]
fn no_key(seq: u64) -> u64 {
    report_missing_key(seq);
    NO_TAG
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn report_missing_key(seq: u64) -> u32 {
    error!((), "the key for record {} is missing from the kernel's map", seq);
    0
}

/// The unrolled MAC of a record that is only a header and an outcome: nearly all reads and writes.
#[inline(never)]
fn tag_plain(key: *mut KeySlot, record: *const u8) -> u64 {
    spend(key, HEADER_BYTES + OUTCOME_BYTES, |offset| record.wrapping_add(offset))
}

#[inline(never)]
fn tag_any(key: *mut KeySlot, header: *const u8, body: *const u8, len: usize) -> u64 {
    spend(key, len, |offset| {
        if offset < HEADER_BYTES { header.wrapping_add(offset) } else { body.wrapping_add(offset - HEADER_BYTES) }
    })
}

/// Computes a tag, then erases the key from the map and from the calling function's stack.
#[inline(always)]
fn spend(key: *mut KeySlot, len: usize, address_of: impl Fn(usize) -> *const u8) -> u64 {
    let (x, pad) = (word!(key, x), word!(key, pad));
    // SAFETY: the callers' addresses are within a cache, with room for a whole word.
    let mut tag =
        mac::tag(x.get(), || pad.get(), len, |offset| unsafe { address_of(offset).cast::<u64>().read_unaligned() });
    x.set(0);
    pad.set(0);
    // The compiler may have spilled the key anywhere in this frame. `cargo xtask ebpf` checks that
    // the frame is no deeper than this, and that nothing uses it afterwards.
    // SAFETY: only `tag`, in a register, is live from here on.
    unsafe {
        core::arch::asm!(
            "*(u64 *)(r10 - 8) = {zero}",
            "*(u64 *)(r10 - 16) = {zero}",
            "*(u64 *)(r10 - 24) = {zero}",
            "*(u64 *)(r10 - 32) = {zero}",
            "*(u64 *)(r10 - 40) = {zero}",
            "*(u64 *)(r10 - 48) = {zero}",
            "*(u64 *)(r10 - 56) = {zero}",
            "{tag} |= {zero}",
            zero = in(reg) 0u64,
            tag = inout(reg) tag,
        );
    }
    tag
}
