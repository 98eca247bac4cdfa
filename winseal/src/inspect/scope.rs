//! Decides which runs and segments of a chain can be left unread, being outside the period.
//!
//! It goes only by what a link key vouches for. An intruder can write any other time.

use crate::inspect::catalog::RunFiles;
use crate::proto::chain::Chain;
use crate::proto::period::Period;
use crate::proto::ratchet::{RunKey, Tick, nanoseconds_of};
use crate::proto::segment::Milestone;

/// A host can upload any number of made-up milestones, and each takes a while to check.
const MOST_MILESTONES_TRIED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    Before,
    /// From the segment with this index on.
    From(u64, &'a Milestone),
    Whole,
    After,
}

/// For each run.
pub fn scopes<'a>(runs: &[&'a RunFiles], keys: &[Option<RunKey>], chain: &Chain, period: Period) -> Vec<Scope<'a>> {
    let mut scopes = vec![Scope::Whole; runs.len()];
    if period == Period::default() {
        return scopes;
    }
    let starts = chain.proven_starts();
    let is_by_since = |time: Tick| period.since.is_some_and(|since| nanoseconds_of(time) <= since);
    // An aborted start ends nothing.
    let went_on =
        |run: &RunFiles| run.segments.is_empty() || run.segments.values().flatten().any(|copy| copy.has_frames);
    let first =
        (0..runs.len()).rfind(|position| starts[*position].is_some_and(is_by_since) && went_on(runs[*position]));
    if let Some(first) = first {
        std::iter::successors(chain.predecessor(first), |run| chain.predecessor(*run))
            .for_each(|run| scopes[run] = Scope::Before);
        let copies =
            runs[first].segments.iter().rev().flat_map(|(index, copies)| copies.iter().map(move |copy| (*index, copy)));
        let milestones = copies
            .filter(|(_, copy)| copy.has_frames)
            .filter_map(|(index, copy)| Some((index, copy.milestone.as_ref()?)));
        let mut early = milestones.filter(|(_, milestone)| is_by_since(milestone.time)).take(MOST_MILESTONES_TRIED);
        let genuine =
            early.find(|(index, milestone)| keys[first].as_ref().is_some_and(|key| milestone.is_genuine(key, *index)));
        scopes[first] = genuine.map_or(Scope::Whole, |(index, milestone)| Scope::From(index, milestone));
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
