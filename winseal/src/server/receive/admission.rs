//! How many connections `serve` takes, so that a new one never costs an old one its files.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_CONNECTIONS: usize = 16_384;
/// Connections that have not logged in yet. They cannot crowd out those that have.
const MAX_HANDSHAKES: usize = 512;
/// The socket, the segment that grows, and one of a backlog.
const DESCRIPTORS_A_CONNECTION: usize = 3;
/// What every connection could hold at once: its socket, its manifest, and all the segments that it may open.
const AMPLE_DESCRIPTORS: u64 = 20 * MAX_CONNECTIONS as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub descriptors: usize,
    pub connections: usize,
    pub handshakes: usize,
    /// For all the connections together, the segments that they may have open beyond two each.
    pub further_streams: usize,
}

/// Counts the holders of something scarce, in all and by who they are.
pub struct Pool<K> {
    pub most: usize,
    pub most_each: usize,
    held: Mutex<(usize, HashMap<K, usize>)>,
}

pub struct Ticket<'a, K: Eq + Hash> {
    pool: &'a Pool<K>,
    holder: K,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    ForAll,
    ForThisHolder,
}

impl Capacity {
    /// Raises the process's limit on open files as far as it may.
    pub fn claim(threads: usize) -> Self {
        let limit = getrlimit(Resource::Nofile);
        let ample = Some(AMPLE_DESCRIPTORS).max(limit.maximum);
        setrlimit(Resource::Nofile, Rlimit { current: ample, maximum: ample })
            .or_else(|_| setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }))
            .ok();
        Self::with(getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize), threads)
    }

    /// An eighth is left to logins, to further segments, and to the files that a sync opens for a moment.
    fn with(descriptors: usize, threads: usize) -> Self {
        let (usable, spare) = (descriptors.saturating_sub(16 + 4 * threads), (descriptors / 8).max(24));
        let connections = (usable.saturating_sub(spare) / DESCRIPTORS_A_CONNECTION).min(MAX_CONNECTIONS);
        let handshakes = (spare / 2).min(MAX_HANDSHAKES);
        let taken = connections * DESCRIPTORS_A_CONNECTION + handshakes + spare / 4;
        Self {
            descriptors,
            connections,
            handshakes,
            further_streams: usable.saturating_sub(taken).min(AMPLE_DESCRIPTORS as usize),
        }
    }

    pub fn is_short_of_descriptors(self) -> bool {
        self.connections < MAX_CONNECTIONS
    }

    /// Whatever is asked for, one key leaves an eighth to the others.
    pub fn for_one_key(self, asked: usize) -> usize {
        asked.min(self.connections - self.connections.div_ceil(8)).max(1)
    }
}

impl<K: Clone + Eq + Hash> Pool<K> {
    pub fn new(most: usize, most_each: usize) -> Self {
        Self { most, most_each, held: Mutex::default() }
    }

    pub fn take(&self, holder: K) -> Result<Ticket<'_, K>, Full> {
        let (all, each) = &mut *self.held.lock().expect("no holder panics");
        if each.get(&holder).is_some_and(|count| *count >= self.most_each) {
            return Err(Full::ForThisHolder);
        } else if *all >= self.most {
            return Err(Full::ForAll);
        }
        *all += 1;
        *each.entry(holder.clone()).or_default() += 1;
        Ok(Ticket { pool: self, holder })
    }
}

impl<K: Eq + Hash> Drop for Ticket<'_, K> {
    fn drop(&mut self) {
        let (all, each) = &mut *self.pool.held.lock().expect("no holder panics");
        *all -= 1;
        if each.get_mut(&self.holder).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
            each.remove(&self.holder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_usual_limit_holds_a_fleet_on_one_key_and_leaves_room_for_another() {
        let room = |descriptors| {
            let capacity = Capacity::with(descriptors, 2);
            (capacity.connections, capacity.for_one_key(8192))
        };
        assert_eq!([1 << 19, 20_000, 1024, 10].map(room), [(16_384, 8192), (5825, 5096), (290, 253), (0, 1)]);
    }
}
