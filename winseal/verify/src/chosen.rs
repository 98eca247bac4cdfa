//! Reads some segments of a log that has been checked before.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

use rangemap::RangeSet;
use winseal_format::Digest;

use crate::catalog::{Catalog, RunFiles};
use crate::finding::{Finding, Kind, Verdict};
use crate::linkage::linkages;
use crate::logs::{Error, Planned, plan};
use crate::manifests::Manifests;
use crate::report::{Place, Report};
use crate::request::{Inputs, Request};
use crate::run::{Position, check_run};
use crate::scope::Scope;
use crate::segment::stretch_of;
use crate::sink::Sink;
use crate::source::Source;
use crate::workers::Workers;

/// By the digest of a run's opening, the indices of its segments.
pub type Chosen = BTreeMap<Digest, RangeSet<u64>>;

/// Every record that `sink` gets has been checked as by [`verify`](crate::verify). The report has only the forgeries
/// that were met, since a part cannot show whether the log is whole.
pub fn read_again(
    request: &Request,
    chosen: &Chosen,
    source: &dyn Source,
    workers: &dyn Workers,
    sink: &mut dyn Sink,
) -> Result<Report, Error> {
    let (inputs, listed_at) = (Inputs { request, source, workers }, source.now());
    let catalog = Catalog::build(source, request, true)?;
    let mut chains = plan(&catalog, request);
    chains.retain(|chain| chain.runs.iter().any(|run| chosen.contains_key(&run.digest)));
    let holders_of =
        |chain: &Planned| -> BTreeSet<usize> { chain.runs.iter().flat_map(|run| &run.folders).copied().collect() };
    let holders: BTreeSet<usize> = chains.iter().flat_map(holders_of).collect();
    let manifests = &Manifests::examine(&catalog, inputs, None, |folder| holders.contains(&folder))?;
    let runs = chains.iter().flat_map(|chain| &chain.runs).filter_map(|run| Some((run, chosen.get(&run.digest)?)));
    let segments = runs.flat_map(|(run, ranges)| ranges.iter().flat_map(|range| run.segments.range(range.clone())));
    source.expect(&mut segments.flat_map(|(_, copies)| copies).map(stretch_of));
    let mut report = Report::default();
    for chain @ Planned { id, runs, keys, .. } in &chains {
        let absent = &manifests.absent(id, runs, &holders_of(chain));
        let is_expected = request.pinned_chains.is_empty() || request.pinned_chains.contains(*id);
        for ((run, key), linkage) in runs.iter().zip(keys).zip(linkages(runs, keys, absent, is_expected)) {
            for range in chosen.get(&run.digest).into_iter().flat_map(RangeSet::iter) {
                let (part, run_key) = (part_of(run, range), key.as_ref());
                let milestone = part.segments.get(&range.start).and_then(|copies| copies[0].milestone.as_ref());
                let scope = milestone
                    .filter(|milestone| run_key.is_none_or(|key| milestone.is_genuine(key, range.start)))
                    .map_or(Scope::Whole, |milestone| Scope::From(range.start, milestone));
                let (follows_records, max_heartbeat_age) = (false, None);
                let position = Position {
                    follows_records,
                    is_newest: false,
                    linkage,
                    scope,
                    run_key,
                    manifests,
                    absent,
                    listed_at,
                    max_heartbeat_age,
                };
                let outcome = check_run(&part, position, inputs, Some(&mut *sink), None)?;
                report.has_unverified_runs |= outcome.is_shown_unverified;
                for finding in outcome.findings.into_iter().filter(is_forgery) {
                    let host = Some(run.opening.host.clone());
                    report.add(Place { host, run: Some(run.opening.run), digest: run.digest }, finding);
                }
            }
        }
    }
    Ok(report)
}

fn part_of(run: &RunFiles, indices: &Range<u64>) -> RunFiles {
    run.with_segments(run.segments.range(indices.clone()).map(|(index, copies)| (*index, copies.clone())).collect())
}

/// Records are missing from any part.
fn is_forgery(finding: &Finding) -> bool {
    finding.verdict == Verdict::Tampered && finding.kind != Kind::Missing
}
