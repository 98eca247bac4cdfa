//! Counts what could not be recorded, in a way that cannot be undone.

use winseal_common::maps::{LOSS_CACHE, LossCause, Priority};
use winseal_common::record::kind;

use crate::atomic::word;
use crate::cache::Cache;
use crate::event::Event;
use crate::kernel::now;
use crate::maps::control;
use crate::seal::seal;

#[inline(always)]
pub fn lose(cause: LossCause) {
    count_loss(cause as u32, 1);
}

#[inline(always)]
pub fn lose_many(cause: LossCause, events: u64) {
    count_loss(cause as u32, events);
}

/// Root could zero the counts, so the first loss also seals a marker, in a cache and with a key
/// that are kept for it. The agent collects the marker and arms the next.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_loss(cause: u32, events: u64) -> u32 {
    let (Some(control), Some(cache)) = (control(), Cache::at(LOSS_CACHE)) else {
        return 0;
    };
    // Counted first: the agent arms and then reads the counts, so a loss that finds the marker
    // spent is in the counts that follow that marker.
    word!(control, lost[cause as usize % LossCause::ALL.len()]).fetch_add(events);
    let armed = word!(control, loss_armed);
    if armed.get() != 0 && armed.replace(1, 0) {
        word!(cache.memory, lock).swap(1);
        Event::start_in(cache, kind::LOSS_BEGINS, 0, 0, 0);
        if seal(cache, control, Priority::LossMarker, now()).is_none() {
            armed.set(1);
        }
        cache.unlock();
    }
    1
}
