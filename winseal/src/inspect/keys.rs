//! The one-time keys of a run, recovered from its announcements as records call for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crate::proto::Digest;
use crate::proto::epoch::{OneTimeKey, epoch_keys};
use crate::proto::opening::{Announcement, Opening};
use crate::proto::pack::Record;
use crate::proto::ratchet::RunKey;
use crate::store::age_keys::Identities;

/// Expanded keys take 16 bytes each. Records arrive nearly in order, so few are needed at once.
const EXPANDED_KEYS_KEPT: usize = 1 << 20;
/// A restored snapshot announces an epoch again, with another seed.
const MAX_SEEDS_PER_EPOCH: usize = 8;

/// Junk that hops between epochs must not cost an expansion for each record.
const MAX_EXPANSIONS_PER_EPOCH: u32 = 16;

type EpochId = (u8, u64);

/// For each seed that was announced for an epoch, its keys.
type Expanded = Arc<OnceLock<Vec<Vec<OneTimeKey>>>>;

pub struct RunKeys<'a> {
    identities: &'a Identities,
    run_key: &'a RunKey,
    opening: Digest,
    epoch_bits: u8,
    /// With how often each epoch was expanded.
    announced: BTreeMap<EpochId, (Vec<Announcement>, AtomicU32)>,
    expanded: Mutex<VecDeque<(EpochId, Expanded)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Good,
    BadTag,
    Unannounced,
}

impl<'a> RunKeys<'a> {
    pub fn new(identities: &'a Identities, run_key: &'a RunKey, opening: &Opening) -> Self {
        let (announced, expanded) = Default::default();
        Self { identities, run_key, opening: opening.digest(), epoch_bits: opening.epoch_bits, announced, expanded }
    }

    /// Returns false if the run does not vouch for the announcement.
    pub fn accept(&mut self, announcement: Announcement) -> bool {
        let id = (announcement.lane, announcement.epoch);
        if self.announced.get(&id).is_some_and(|(known, _)| known.contains(&announcement)) {
            return true;
        }
        if announcement.proof != announcement.proof_under(&self.run_key.announcement_key(id.0, id.1), &self.opening) {
            return false;
        }
        let (known, _) = self.announced.entry(id).or_default();
        if known.len() < MAX_SEEDS_PER_EPOCH {
            known.push(announcement);
            self.expanded.get_mut().expect("no holder panics").retain(|(expanded, _)| *expanded != id);
        }
        true
    }

    /// Checks the tags of a block's records.
    pub fn check<'r>(&self, records: impl Iterator<Item = Record<'r>>) -> Vec<Check> {
        let mut current: Option<(EpochId, Option<Expanded>)> = None;
        let checks = records.map(|record| {
            let header = record.header();
            let id = (header.lane, header.seq >> self.epoch_bits);
            if current.as_ref().is_none_or(|(known, _)| *known != id) {
                current = Some((id, self.expand(id)));
            }
            let Some(seeds) = current.as_ref().and_then(|(_, expanded)| expanded.as_ref()?.get()) else {
                return Check::Unannounced;
            };
            let index = header.seq as usize & ((1 << self.epoch_bits) - 1);
            if seeds.iter().any(|keys| keys[index].tag(record.padded, record.len) == record.tag) {
                Check::Good
            } else {
                Check::BadTag
            }
        });
        checks.collect()
    }

    fn expand(&self, id: EpochId) -> Option<Expanded> {
        let (announcements, expansions) = self.announced.get(&id)?;
        let expanded = {
            let mut recent = self.expanded.lock().expect("no holder panics");
            let known = recent.iter().rposition(|(known, _)| *known == id).and_then(|position| recent.remove(position));
            if known.is_none() && expansions.fetch_add(1, Ordering::Relaxed) >= MAX_EXPANSIONS_PER_EPOCH {
                return None;
            }
            if recent.len() > EXPANDED_KEYS_KEPT >> self.epoch_bits {
                recent.pop_front();
            }
            recent.push_back_mut(known.unwrap_or((id, Expanded::default()))).1.clone()
        };
        expanded.get_or_init(|| {
            let seeds =
                announcements.iter().filter_map(|announcement| self.identities.unwrap(&announcement.wrapped_seed));
            seeds.map(|seed| epoch_keys(&seed, self.epoch_bits)).collect()
        });
        Some(expanded)
    }
}
