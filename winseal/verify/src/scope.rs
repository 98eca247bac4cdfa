//! Decides which runs and segments of a chain can be left unread, being outside the period.
//!
//! It goes only by what a link key vouches for. An intruder can write any other time.

use winseal_format::prelude::*;
use winseal_format::ratchet::{RunKey, Tick, nanoseconds_of};
use winseal_format::segment::Milestone;

use crate::catalog::{RunFiles, SegmentCopy, chain_of};
use crate::linkage::follows_retired_run;
use crate::manifests::AbsentSegments;
use crate::period::Period;
use crate::request::Seen;

/// A host can upload any number of made-up milestones, and each takes a while to check.
const MOST_MILESTONES_TRIED: usize = 64;

/// A pinned run goes on recording for a moment after its successor has opened.
pub const HANDOVER_TIME: Tick = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    Before,
    /// From the segment with this index on.
    From(u64, &'a Milestone),
    Whole,
    After,
}

impl<'a> Scope<'a> {
    /// Leaves out what has been read. It starts where the segment before is known, so that an absent one shows.
    pub fn after(self, seen: &Seen, run: &'a RunFiles, key: Option<&RunKey>) -> Self {
        let first = match self {
            Self::Before | Self::After => return self,
            Self::From(index, _) => index,
            Self::Whole => 0,
        };
        let is_read =
            |index, copies| seen.whole_segments.contains(index) && copies <= *seen.copies.get(index).unwrap_or(&1);
        let unread =
            run.segments.range(first..).find(|(index, copies)| !is_read(index, copies.len())).map(|(index, _)| *index);
        let Some(unread) = unread.filter(|_| seen.bytes != Some(run.bytes())) else {
            return Self::Before;
        };
        let is_start =
            |index: u64| index < unread || index.checked_sub(1).is_some_and(|last| seen.whole_segments.contains(&last));
        let copies = run.segments.range(first..=unread).rev().filter(|(index, _)| is_start(**index));
        let mut milestones = copies
            .flat_map(|(index, copies)| {
                copies.iter().filter(|copy| copy.has_frames).filter_map(|copy| Some((*index, copy.milestone.as_ref()?)))
            })
            .take(MOST_MILESTONES_TRIED);
        let genuine = milestones.find(|(index, milestone)| key.is_none_or(|key| milestone.is_genuine(key, *index)));
        genuine.map_or(self, |(index, milestone)| Self::From(index, milestone))
    }
}

/// For each run.
pub fn scopes<'a>(
    runs: &[&'a RunFiles],
    keys: &[Option<RunKey>],
    absent: &AbsentSegments,
    period: Period,
    is_for_bundle: bool,
) -> Vec<Scope<'a>> {
    let mut scopes = vec![Scope::Whole; runs.len()];
    if period == Period::default() {
        return scopes;
    }
    let chain = chain_of(runs, keys, |_| true);
    let starts = chain.proven_starts(|position| follows_retired_run(&chain, runs, keys, absent, position));
    // A time is rounded down, so what is there is read even if it may reach only a moment into the period.
    let is_by_since = |time: Tick, margin: Tick| {
        period.since.is_some_and(|since| nanoseconds_of(time.saturating_add(margin)) <= since)
    };
    let margin_after = |run: usize| match runs[run].segments.last_key_value() {
        None => 0,
        // The recipient cannot see whether a run that is left out was handed over.
        Some(_) if is_for_bundle => HANDOVER_TIME,
        Some((1.., copies)) if copies.iter().any(|copy| copy.milestone.is_none()) => HANDOVER_TIME,
        Some(_) => 1,
    };
    let starts_by_since =
        |run: usize| starts[run].is_some_and(|time| is_by_since(time, chain.predecessor(run).map_or(0, margin_after)));
    // An aborted start ends nothing.
    let went_on =
        |run: &RunFiles| run.segments.is_empty() || run.segments.values().flatten().any(|copy| copy.has_frames);
    let first = (0..runs.len()).rfind(|position| starts_by_since(*position) && went_on(runs[*position]));
    if let Some(first) = first {
        core::iter::successors(chain.predecessor(first), |run| chain.predecessor(*run))
            .for_each(|run| scopes[run] = Scope::Before);
        let copies =
            runs[first].segments.iter().rev().flat_map(|(index, copies)| copies.iter().map(move |copy| (*index, copy)));
        let milestones = copies
            .filter(|(_, copy)| copy.has_frames)
            .filter_map(|(index, copy)| Some((index, copy.milestone.as_ref()?)));
        let margin = |index: u64| runs[first].segments.range(..index).next().is_some().into();
        let mut early = milestones
            .filter(|(index, milestone)| is_by_since(milestone.time, margin(*index)))
            .take(MOST_MILESTONES_TRIED);
        let genuine =
            early.find(|(index, milestone)| keys[first].as_ref().is_some_and(|key| milestone.is_genuine(key, *index)));
        scopes[first] = genuine
            .filter(|_| !may_have_forked(runs[first]))
            .map_or(Scope::Whole, |(index, milestone)| Scope::From(index, milestone));
    }
    for (position, run) in
        runs.iter().enumerate().filter(|(position, _)| starts[*position].is_some() && Some(*position) != first)
    {
        if scopes[position] == Scope::Whole && period.ends_before(nanoseconds_of(run.opening.time)) {
            scopes[position] = Scope::After;
        }
    }
    scopes
}

/// After a restored snapshot, one branch's milestone says nothing about the other.
fn may_have_forked(run: &RunFiles) -> bool {
    let differ = |[one, other]: &[SegmentCopy; 2]| one.folder == other.folder || one.milestone != other.milestone;
    run.segments.values().flat_map(|copies| copies.array_windows()).any(differ)
}
