//! Decides which runs and segments of a chain can be left unread, being outside the period.
//!
//! It goes only by what a link key vouches for. An intruder can write any other time.

use crate::inspect::catalog::{RunFiles, SegmentCopy};
use crate::inspect::chain::chain_of;
use crate::proto::period::Period;
use crate::proto::ratchet::{RunKey, Tick, nanoseconds_of};
use crate::proto::segment::Milestone;

/// A host can upload any number of made-up milestones, and each takes a while to check.
const MOST_MILESTONES_TRIED: usize = 64;

/// A pinned run goes on recording for a moment after its successor has opened.
const HANDOVER_TIME: Tick = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    Before,
    /// From the segment with this index on.
    From(u64, &'a Milestone),
    Whole,
    After,
}

/// For each run.
pub fn scopes<'a>(runs: &[&'a RunFiles], keys: &[Option<RunKey>], period: Period) -> Vec<Scope<'a>> {
    let mut scopes = vec![Scope::Whole; runs.len()];
    if period == Period::default() {
        return scopes;
    }
    let chain = chain_of(runs, keys, |_| true);
    let starts = chain.proven_starts();
    // A time is rounded down, so what is there is read even if it may reach only a moment into the period.
    let is_by_since = |time: Tick, margin: Tick| {
        period.since.is_some_and(|since| nanoseconds_of(time.saturating_add(margin)) <= since)
    };
    let margin_after = |run: usize| match runs[run].segments.last_key_value() {
        None => 0,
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
        std::iter::successors(chain.predecessor(first), |run| chain.predecessor(*run))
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
