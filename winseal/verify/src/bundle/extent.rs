//! Which segments a bundle must have. The exporter and the recipient go by the same rule.

use alloc::collections::BTreeMap;
use core::ops::Range;

use winseal_format::Digest;
use winseal_format::listing::Listed;
use winseal_format::prelude::*;
use winseal_format::ratchet::{Tick, nanoseconds_of};
use winseal_format::segment::split_segment_name;

use crate::catalog::{RunFiles, SegmentCopy, chain_of};
use crate::manifests::Manifests;
use crate::period::Period;
use crate::scope::{HANDOVER_TIME, Scope};

/// By a run's name, the indices of the segments that may hold some of the period.
#[derive(Default)]
pub struct Extents(BTreeMap<String, Range<u64>>);

/// For each run of a chain, whose segments are those in the bundle. All of those are read.
pub fn scopes<'a>(runs: &[&'a RunFiles], manifests: &Manifests, period: Period) -> Vec<Scope<'a>> {
    let is_by_since = |time: Tick| period.since.is_some_and(|since| nanoseconds_of(time) <= since);
    let (keys, mut is_before) = (vec![None; runs.len()], vec![false; runs.len()]);
    let chain = chain_of(runs, &keys, |_| true);
    for (position, run) in runs.iter().enumerate().rev() {
        let is_signed = |copy| manifests.listed(copy).is_some_and(|listed| listed.signed_digest().is_some());
        let went_on = run.segments.values().flatten().any(|copy| copy.has_frames && is_signed(copy));
        let began_earlier = went_on && is_by_since(run.opening.link_time.saturating_add(HANDOVER_TIME));
        if let Some(before) = chain.predecessor(position) {
            is_before[before] |= is_before[position] || began_earlier;
        }
    }
    // The exporter can make up an opening, but not have the server list it.
    let is_after = |run: &RunFiles| {
        manifests.last_arrival_of(run).is_some() && period.ends_before(nanoseconds_of(run.opening.time))
    };
    let scope = |(run, is_before): (&&'a RunFiles, bool)| match run.segments.first_key_value() {
        None if is_before || had_ended(run, manifests, period) => Scope::Before,
        None if is_after(run) => Scope::After,
        None => Scope::Whole,
        Some((index, copies)) => {
            let mut milestones = copies.iter().filter_map(|copy| copy.milestone.as_ref());
            milestones.find(|it| is_by_since(it.time)).map_or(Scope::Whole, |it| Scope::From(*index, it))
        }
    };
    runs.iter().zip(is_before).map(scope).collect()
}

/// Whether all of the run had arrived before the period.
pub fn had_ended(run: &RunFiles, manifests: &Manifests, period: Period) -> bool {
    manifests.last_arrival_of(run).is_some_and(|time| !period.starts_by(time))
}

/// The length and digest that a copy in a bundle must have. Nothing has those of one that its manifest does not list.
pub fn exact_form(copy: &SegmentCopy, manifests: &Manifests) -> Option<(u64, Digest)> {
    match manifests.signed_len(copy)? {
        0 => Some((0, Digest::default())),
        len => Some((len, manifests.listed(copy)?.signed_digest()?)),
    }
}

impl Extents {
    /// `goes_on` says that the run is whole up to a heartbeat after the period.
    pub fn add(&mut self, run: &RunFiles, scope: Scope, goes_on: bool) {
        let last = run.segments.keys().next_back().filter(|_| goes_on);
        let end = last.map_or(u64::MAX, |last| last.saturating_add(1));
        let needed = match scope {
            Scope::Before | Scope::After => 0..0,
            Scope::From(index, _) => index..end,
            Scope::Whole => 0..end,
        };
        // Two runs could be made to share a name, which has only the start of a digest.
        let widen = |known: &mut Range<u64>| *known = 0..u64::MAX;
        self.0.entry(run.opening.name()).and_modify(widen).or_insert(needed);
    }

    pub fn needs(&self, name: &str, listed: &Listed, period: Period) -> bool {
        let is_outside = split_segment_name(name)
            .is_some_and(|(run, index)| self.0.get(run).is_some_and(|needed| !needed.contains(&index)));
        listed.len > 0 && !listed.is_pruned && period.starts_by(listed.last_time()) && !is_outside
    }
}
