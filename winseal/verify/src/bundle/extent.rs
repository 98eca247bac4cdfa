//! Which segments a bundle must have. The exporter and the recipient go by the same rule.

use alloc::collections::BTreeMap;
use core::ops::Range;

use winseal_format::listing::Listed;
use winseal_format::prelude::*;
use winseal_format::ratchet::{Tick, nanoseconds_of};
use winseal_format::segment::split_segment_name;

use crate::catalog::{RunFiles, chain_of};
use crate::manifests::Manifests;
use crate::period::Period;
use crate::scope::Scope;

/// By a run's name, the indices of the segments that may hold some of the period.
#[derive(Default)]
pub struct Extents(BTreeMap<String, Range<u64>>);

/// For each run of a chain, whose segments are those in the bundle. All of those are read.
pub fn scopes<'a>(runs: &[&'a RunFiles], manifests: &Manifests, period: Period) -> Vec<Scope<'a>> {
    let is_by_since = |time: Tick| period.since.is_some_and(|since| nanoseconds_of(time) <= since);
    let (keys, mut is_before) = (vec![None; runs.len()], vec![false; runs.len()]);
    let chain = chain_of(runs, &keys, |_| true);
    for (position, run) in runs.iter().enumerate().rev() {
        is_before[position] |= run.segments.is_empty() && had_ended(run, manifests, period);
        let went_on = run.segments.values().flatten().any(|copy| copy.has_frames);
        if let Some(before) = chain.predecessor(position) {
            is_before[before] |= is_before[position] || went_on && is_by_since(run.opening.link_time);
        }
    }
    let scope = |(run, is_before): (&&'a RunFiles, bool)| match run.segments.first_key_value() {
        None if is_before => Scope::Before,
        None if period.ends_before(nanoseconds_of(run.opening.time)) => Scope::After,
        None => Scope::Whole,
        Some((index, copies)) => {
            let mut milestones = copies.iter().filter_map(|copy| copy.milestone.as_ref());
            milestones.find(|it| is_by_since(it.time)).map_or(Scope::Whole, |it| Scope::From(*index, it))
        }
    };
    runs.iter().zip(is_before).map(scope).collect()
}

/// Whether the server had the run's last segment before the period.
pub fn had_ended(run: &RunFiles, manifests: &Manifests, period: Period) -> bool {
    let last = manifests.listed_of(run).max_by_key(|(index, listed)| (*index, listed.last_time()));
    last.is_some_and(|(_, listed)| listed.len > 0 && !period.starts_by(listed.last_time()))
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
