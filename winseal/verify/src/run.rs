//! Checks one run, segment by segment.

use core::ops::Range;
use core::time::Duration;

use winseal_format::listing::Retention;
use winseal_format::prelude::*;
use winseal_format::ratchet::RunKey;

use crate::bundle::export::Selection;
use crate::bundle::extent::exact_form;
use crate::catalog::RunFiles;
use crate::checker::Checker;
use crate::finding::{Finding, Kind, Verdict};
use crate::ledger::{Absence, Circumstances, RunSummary};
use crate::linkage::Linkage;
use crate::manifests::{AbsentSegments, Manifests, Receipt};
use crate::request::Inputs;
use crate::run_keys::RunKeys;
use crate::scope::Scope;
use crate::segment::Segment;
use crate::sink::{Extent, Growing, RunIdentity, Sink, Whole};
use crate::source::Failure;
use crate::wording::{self, Words};

/// What the keys at hand can do with a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    #[default]
    None,
    Read,
    Verify,
}

#[derive(Default)]
pub struct RunOutcome {
    pub access: Access,
    pub has_records: bool,
    pub is_shown_unverified: bool,
    pub summary: RunSummary,
    pub findings: Vec<Finding>,
    pub unshipped_bytes: u64,
    /// The indices of the segments that were read.
    pub read: Range<u64>,
}

/// Where a run stands in its chain.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub follows_records: bool,
    pub is_newest: bool,
    pub linkage: Linkage,
    pub scope: Scope<'a>,
    pub run_key: Option<&'a RunKey>,
    pub manifests: &'a Manifests,
    pub absent: &'a AbsentSegments<'a>,
    /// When the files were listed. The log may have grown since.
    pub listed_at: i64,
    /// With `--live`, for the newest run: how far from now its last heartbeat may be.
    pub max_heartbeat_age: Option<Duration>,
}

pub fn check_run(
    files: &RunFiles,
    position: Position,
    inputs: Inputs,
    mut sink: Option<&mut (dyn Sink + '_)>,
    mut selection: Option<&mut Selection>,
) -> Result<RunOutcome, Failure> {
    let request = inputs.request;
    let (opening, run_key, identities) = (&files.opening, position.run_key, &request.identities);
    if files.segments.is_empty() || matches!(position.scope, Scope::Before | Scope::After) {
        let was_read = request.seen.as_ref().is_some_and(|seen| seen.contains_key(&files.digest));
        let access = match run_key {
            Some(_) => Access::Verify,
            None if was_read || files.is_in_bundle && !identities.file_keys.is_empty() => Access::Read,
            None => Access::None,
        };
        let is_left_out = files.is_in_bundle && position.scope != Scope::Whole;
        let has_records = is_left_out || files.segments.values().flatten().any(|copy| copy.has_frames);
        return Ok(RunOutcome { access, has_records, ..RunOutcome::default() });
    }
    let Some(tagging) = opening.tagging() else {
        return Ok(unreadable(wording::unknown_tags()));
    };
    let manifests = position.manifests;
    // An exporter can make up a run whose secret is wrapped to the recipient, so in a bundle tags prove nothing.
    let is_vouched_for = request.disclosure.as_ref().map_or(run_key.is_some(), |disclosure| {
        files
            .segments
            .values()
            .flatten()
            .all(|it| manifests.is_trusted(it.folder) && exact_form(it, manifests).is_some())
            && disclosure.findings.iter().all(|finding| finding.verdict != Verdict::Tampered)
    });
    let is_verified = is_vouched_for && position.linkage == Linkage::Linked;
    let is_forged = position.linkage == Linkage::Forged;
    if let Some(sink) = &mut sink {
        sink.begin_run(RunIdentity { host: opening.host.clone(), run: opening.run, digest: files.digest, is_verified });
    }
    let mut keys = run_key.map(|run_key| RunKeys::new(identities, run_key, opening));
    let mut checker = Checker::new(opening, tagging, request.judged_period(), sink);
    checker.is_forged = is_forged;

    let (mut first_with_records, mut unended, mut unshipped_bytes) = (None, Vec::new(), 0);
    // The first segment that has not been read to its end.
    let mut due = 0;
    if let Scope::From(index, milestone) = position.scope {
        checker.ledger.start_at(&milestone.numbers);
        due = index;
    }
    let (first_index, mut whole_segments, mut ends_before) = (due, Vec::new(), Vec::new());
    let mut read = first_index..first_index;
    for (index, copies) in files.segments.range(first_index..) {
        if checker.ledger.past_the_period().is_some() && !files.is_in_bundle {
            break;
        }
        let segment = Segment::read(copies, inputs, |copy| {
            let exactly = exact_form(copy, manifests).filter(|_| files.is_in_bundle);
            let most = selection.as_ref().and_then(|_| manifests.signed_len(copy));
            Ok(Receipt { exactly, most, ..manifests.receipt(inputs.source, copy, checker.sink.is_some())? })
        })?;
        if !segment.has_copy && segment.altered.is_empty() {
            continue;
        }
        // A bundle has no key for a segment without blocks.
        let needs_key = !files.is_in_bundle || segment.has_records;
        if read.is_empty() && keys.is_none() && !segment.is_readable && needs_key {
            return Ok(unreadable(if files.is_in_bundle { wording::no_key_enclosed() } else { wording::other_key() }));
        }
        read.end = index.saturating_add(1);
        if let Some(selection) = &mut selection {
            selection.take_segment((files, *index), &segment, manifests, inputs)?;
        }
        if segment.has_records {
            let is_start = !position.follows_records && first_with_records.is_none();
            checker.ledger.begin_segment(absence(files, due..*index, is_start, position.absent));
        }
        // A copy of it may have been made before it was whole, and the server's pruned since.
        let pruned = position.absent.retention.max(position.absent.claimed_retention);
        let may_be_short = pruned.is_some_and(|pruned| pruned.kept_from > (opening.run, *index))
            || position.absent.awaited(&opening.name(), *index..index.saturating_add(1)) > 0;
        if segment.has_records || due == *index {
            due = index.saturating_add((segment.has_end_mark || !may_be_short).into());
        }
        first_with_records = first_with_records.or(segment.has_records.then_some(*index));
        unended.extend((!segment.has_end_mark && segment.damage.is_empty()).then(|| copies[0].path.to_string()));
        unshipped_bytes += segment.unshipped_bytes;
        let has_end_mark = segment.has_end_mark;
        checker.segment = *index;
        ends_before = checker.ledger.ends();
        checker.sink.iter_mut().for_each(|sink| sink.begin_segment(*index, &ends_before));
        checker.take_segment(inputs.workers, segment, keys.as_mut())?;
        whole_segments.extend(has_end_mark.then(|| Whole {
            index: *index,
            copies: copies.len(),
            ends: checker.ledger.ends(),
        }));
        request.progress.iter().for_each(|progress| progress.advance(copies.iter().map(|copy| copy.bytes).sum()));
    }

    let recent = position
        .max_heartbeat_age
        .map(|age| age.as_nanos() as i64)
        .map(|age| (position.listed_at.saturating_sub(age), inputs.source.now().saturating_add(age)));
    // A run that goes on must at least reach the end of the period.
    let until = request.period.until.max(request.judged_period().until);
    let is_cut_off = files.is_in_bundle && position.is_newest && manifests.was_running(files);
    let recent = recent.or(is_cut_off.then_some((until.unwrap_or(i64::MIN), i64::MAX)));
    let start_is_absent = !position.follows_records && first_with_records.is_some_and(|index| index > first_index);
    let is_recent =
        recent.zip(checker.ledger.last_time()).is_some_and(|((from, to), time)| (from..=to).contains(&time));
    let goes_on = request.seen.is_some() && is_recent && !checker.ledger.is_closed();
    let newest = files.segments.last_key_value().filter(|_| goes_on && !is_forged && !checker.ledger.has_forked());
    let growing = newest.and_then(|(_, copies)| copies.iter().max_by_key(|copy| copy.bytes));
    let growing = growing.map(|copy| Growing { path: copy.path.clone(), on_server: copy.on_server, ends_before });
    let (is_closed, keeps_some_back, bytes) = (checker.ledger.is_closed(), false, files.bytes());
    checker.end_events(Extent { goes_on, keeps_some_back, is_closed, is_forged, growing, whole_segments, bytes })?;
    let (summary, mut findings) = checker.finish(Circumstances { start_is_absent, recent }, &unended);
    if let Some(selection) = selection {
        selection.end_run(files, &summary, manifests, inputs)?;
    }
    if run_key.is_none() && !files.is_in_bundle {
        findings.push(Finding::new(Verdict::Incomplete, Kind::Unreadable, wording::readers_key()));
    }
    Ok(RunOutcome {
        access: if run_key.is_some() { Access::Verify } else { Access::Read },
        has_records: first_with_records.is_some(),
        is_shown_unverified: !is_verified && !is_forged,
        summary,
        findings,
        unshipped_bytes,
        read,
    })
}

/// Why these segments of a run are absent or cut short, if there is an innocent reason.
fn absence(files: &RunFiles, indices: Range<u64>, is_start: bool, absent: &AbsentSegments) -> Option<Absence> {
    let run = files.opening.run;
    let pruned_below = |retention: Option<&Retention>| match retention.map(|retention| retention.kept_from) {
        Some((kept_run, _)) if kept_run > run => u64::MAX,
        Some((kept_run, index)) if kept_run == run => index,
        _ => 0,
    };
    let unpruned = indices.start.max(pruned_below(absent.retention))..indices.end;
    let unclaimed = unpruned.start.max(pruned_below(absent.claimed_retention))..indices.end;
    let is_awaited =
        |some: &Range<u64>| absent.awaited(&files.opening.name(), some.clone()) == some.end.saturating_sub(some.start);
    match () {
        () if indices.is_empty() => None,
        () if unpruned.is_empty() => Some(Absence::Accounted),
        () if is_awaited(&unpruned) => Some(Absence::Backlog),
        () => (is_start || is_awaited(&unclaimed)).then_some(Absence::Expired),
    }
}

fn unreadable(why: Words) -> RunOutcome {
    let findings = vec![Finding::new(Verdict::Incomplete, Kind::Unreadable, why)];
    RunOutcome { has_records: true, findings, ..RunOutcome::default() }
}
