//! Judges a chain whose runs are checked: how they follow each other, and what vouches for the end.

use alloc::collections::BTreeSet;

use winseal_format::Digest;
use winseal_format::listing::Retention;
use winseal_format::opening::Head;
use winseal_format::prelude::*;
use winseal_format::ratchet::{RunKey, nanoseconds_of};
use winseal_format::text::{printable, rfc3339};

use crate::catalog::{Catalog, RunFiles, SegmentCopy, chain_of};
use crate::expectations::long_gaps;
use crate::finding::{Finding, Kind, Verdict};
use crate::ledger::RunEnd;
use crate::linkage::{allow_for_backlog, follows_retired_run};
use crate::links::Chain;
use crate::manifests::{AbsentSegments, Authorship, Manifests};
use crate::report::{Gap, HostReport, Place, Policy, Pruning, Report, Timestamp};
use crate::request::Request;
use crate::run::RunOutcome;
use crate::scope::Scope;
use crate::source::FolderKind;
use crate::wording::{self, Words};

const SIGNED_MANIFEST: &str = "the server's signed manifest";

pub struct ChainCheck<'a> {
    pub id: &'a Digest,
    pub runs: &'a [&'a RunFiles],
    pub keys: &'a [Option<RunKey>],
    pub scopes: &'a [Scope<'a>],
    pub outcomes: &'a [RunOutcome],
    /// The folders that have some of it.
    pub holders: &'a BTreeSet<usize>,
    pub catalog: &'a Catalog,
    pub manifests: &'a Manifests,
    pub absent: AbsentSegments<'a>,
    pub request: &'a Request,
    pub listed_at: i64,
    /// The servers' keys that its linked runs seal.
    pub sealed_keys: BTreeSet<String>,
}

impl ChainCheck<'_> {
    pub fn report(&self, about_its_folders: Vec<Finding>, report: &mut Report) {
        let Self { holders, catalog, request, .. } = *self;
        let chain = chain_of(self.runs, self.keys, |position| self.outcomes[position].has_records);
        let heads: Vec<Head> =
            holders.iter().flat_map(|folder| &self.catalog.folders[*folder].heads).copied().collect();
        let is_sound = |position: usize| {
            self.outcomes[position].findings.iter().all(|finding| finding.verdict != Verdict::Tampered)
        };
        let started: Vec<usize> = (0..self.runs.len())
            .filter(|position| !(chain.is_aborted(*position, &heads) && is_sound(*position)))
            .collect();
        let newest = started.last().copied().unwrap_or(self.runs.len() - 1);

        let mut findings: Vec<(usize, Finding)> = Vec::new();
        for &position in started.iter().filter(|position| self.is_in_period(**position)) {
            let began = Some(nanoseconds_of(self.runs[position].opening.time));
            let link = match follows_retired_run(&chain, self.runs, self.keys, &self.absent, position) {
                true => chain.check_fork(position, &heads),
                false => chain.check_link(position, &heads),
            };
            let link = link.map(|finding| allow_for_backlog(self.runs, position, &self.absent, finding));
            findings.extend(link.map(|finding| (position, finding.at(began))));
            findings.extend(self.outcomes[position].findings.iter().map(|finding| (position, finding.clone())));
        }
        findings.extend(self.check_removed_runs(&started));
        let goes_on =
            self.scopes[newest] == Scope::After || matches!(self.outcomes[newest].summary.end, RunEnd::Later(_));
        let (voucher, end_findings) =
            if goes_on { (Some("what follows --until"), Vec::new()) } else { self.check_end(&chain, &started) };
        findings.extend(end_findings.into_iter().map(|finding| (newest, finding)));
        if !request.pinned_chains.is_empty() && !request.pinned_chains.contains(self.id) {
            // With none of the expected logs there, this one stands in their place.
            let is_replacement = !request.pinned_chains.iter().any(|id| catalog.chains.contains_key(id));
            let message = wording::other_chain(hex::encode(self.id));
            findings.push((newest, Finding::new(Verdict::tampered_if(is_replacement), Kind::WrongChain, message)));
        }

        let mut host = self.summarise(&started, newest, voucher);
        findings.extend(long_gaps(&host, self.request, self.listed_at).map(|(after_run, finding)| {
            (
                started
                    .iter()
                    .copied()
                    .rfind(|position| self.runs[*position].opening.run == after_run)
                    .unwrap_or(newest),
                finding,
            )
        }));
        host.goes_on = goes_on;
        host.has_retired_link =
            started.iter().any(|position| follows_retired_run(&chain, self.runs, self.keys, &self.absent, *position));
        host.has_unauthenticated_manifest = holders.iter().any(|folder| {
            let newest_here = started.iter().rfind(|run| self.runs[**run].folders.contains(folder));
            matches!(
                newest_here.and_then(|run| self.authorship(*folder, *run)),
                Some(Authorship::Unknown | Authorship::Other)
            )
        });
        let has_server = holders.iter().any(|folder| self.catalog.folders[*folder].kind == FolderKind::Server);
        host.unshipped_bytes = has_server.then(|| self.outcomes.iter().map(|outcome| outcome.unshipped_bytes).sum());
        for finding in about_its_folders {
            host.verdict = host
                .verdict
                .max(report.add(Place { host: Some(host.host.clone()), run: None, digest: *self.id }, finding));
        }
        for (position, finding) in findings {
            let RunFiles { opening, digest, .. } = self.runs[position];
            let place = Place { host: Some(opening.host.clone()), run: Some(opening.run), digest: *digest };
            let time = finding.time.or(Some(nanoseconds_of(opening.time)));
            host.verdict = host.verdict.max(report.add(place, finding.at(time)));
        }
        report.add_host(host);
    }

    fn is_in_period(&self, position: usize) -> bool {
        !matches!(self.scopes[position], Scope::Before | Scope::After)
    }

    /// Runs of which only the opening is left. Neighbours with the same finding are reported once, on the
    /// last of them, so that an acknowledgement covers no further ones.
    fn check_removed_runs(&self, started: &[usize]) -> Vec<(usize, Finding)> {
        let (mut findings, mut follows_records, mut last) = (Vec::new(), false, None);
        for &position in started {
            let run = self.runs[position];
            let covers = |retention: Option<&Retention>| {
                retention.is_some_and(|retention| retention.kept_from > (run.opening.run, 0))
            };
            let found = match () {
                () if !run.segments.is_empty() || !self.is_in_period(position) || covers(self.absent.retention) => None,
                () if self.absent.awaited(&run.opening.name(), 0..u64::MAX) > 0 => {
                    Some((Verdict::Incomplete, Kind::Backlog, wording::run_awaited()))
                }
                () if covers(self.absent.claimed_retention) => {
                    Some((Verdict::Incomplete, Kind::MissingStart, wording::prune_unchecked()))
                }
                () if follows_records => Some((Verdict::Tampered, Kind::MissingRun, wording::only_opening_left())),
                () => Some((Verdict::Incomplete, Kind::MissingStart, wording::start_removed())),
            };
            if let Some((verdict, kind, message)) = found.clone() {
                findings.pop_if(|_| found == last);
                findings.push((position, Finding::new(verdict, kind, message)));
            }
            (last, follows_records) = (found, follows_records || self.outcomes[position].has_records);
        }
        findings
    }

    /// A close shows that a run is whole, but not that it is the last. Returns what shows that.
    fn check_end(&self, chain: &Chain, started: &[usize]) -> (Option<&'static str>, Vec<Finding>) {
        let (holders, has_server_key) = (self.holders, !self.request.server_keys.is_empty());
        let (mut voucher, mut findings, mut has_unchecked_head, mut stranger) = (None, Vec::new(), false, None);
        for (position, folder) in holders.iter().map(|position| (position, &self.catalog.folders[*position])) {
            let Some(&newest_here) = started.iter().rfind(|run| self.runs[**run].folders.contains(position)) else {
                continue;
            };
            let holds_the_end = started.last() == Some(&newest_here);
            let manifest = self.authorship(*position, newest_here).filter(|_| holds_the_end);
            match (manifest, folder.kind, chain.head_problem(&folder.heads, newest_here)) {
                (Some(Authorship::Trusted), ..) => voucher = Some(SIGNED_MANIFEST),
                (_, FolderKind::Agent, Some(problem)) => {
                    let message = wording::newer_runs_may_be_gone(&folder.path, problem);
                    findings.push(Finding::new(Verdict::Incomplete, Kind::BadHead, message));
                }
                (_, FolderKind::Agent, None) if !holds_the_end => {}
                // The run is reported as unreadable.
                (_, FolderKind::Agent, None) if self.keys[newest_here].is_none() => has_unchecked_head = true,
                (_, FolderKind::Agent, None) => voucher = voucher.or(Some("the agent's head")),
                _ if has_server_key => {}
                (Some(Authorship::Sealed), ..) => voucher = Some(SIGNED_MANIFEST),
                (Some(Authorship::Other), ..) => stranger = Some(&folder.path),
                // Anybody can sign a manifest, so it counts for nothing where the run had no server.
                (Some(Authorship::Unknown), ..) if self.may_have_had_server(newest_here) => {
                    voucher = Some("the append-only server")
                }
                _ => {}
            }
        }
        if let Some(folder) = stranger.filter(|_| voucher.is_none()) {
            findings.push(Finding::new(Verdict::Incomplete, Kind::BadManifest, wording::unsealed_signer(folder)));
        }
        if has_server_key && !holders.iter().any(|folder| self.manifests.is_trusted(*folder)) {
            let message = wording::in_no_trusted_manifest();
            findings.push(Finding::new(Verdict::Incomplete, Kind::BadManifest, message));
        }
        if voucher.is_none() && findings.is_empty() && !has_unchecked_head {
            let message = wording::end_unvouched();
            findings.push(Finding::new(Verdict::Incomplete, Kind::BadHead, message));
        }
        (voucher, findings)
    }

    /// Keys that earlier runs sealed say nothing of a server whose key this run could not learn.
    fn authorship(&self, folder: usize, position: usize) -> Option<Authorship> {
        match self.manifests.authorship(folder, self.runs[position], &self.sealed_keys)? {
            Authorship::Other if self.outcomes[position].summary.may_lack_a_server_key() => Some(Authorship::Unknown),
            authorship => Some(authorship),
        }
    }

    /// A feed does not read again a run that it has judged.
    fn may_have_had_server(&self, position: usize) -> bool {
        let was_judged = self.request.seen.is_some() && self.scopes[position] == Scope::Before;
        was_judged || self.outcomes[position].summary.info.as_ref().is_some_and(|info| info.has_server())
    }

    /// The copies of each.
    fn segments_read(&self) -> impl Iterator<Item = &Vec<SegmentCopy>> {
        let runs = self.runs.iter().zip(self.outcomes);
        runs.flat_map(|(run, outcome)| run.segments.range(outcome.read.clone())).map(|(_, copies)| copies)
    }

    /// Of those that have seen the most of what was read, the earliest.
    fn timestamp(&self) -> Option<Timestamp> {
        let seen_by = |position| {
            let is_seen = |copies: &&Vec<_>| copies.iter().any(|copy| self.manifests.is_stamped(copy, position));
            self.segments_read().filter(is_seen).count() as u64
        };
        let counted = self.request.timestamps.sound.iter().enumerate().map(|(position, it)| (seen_by(position), it));
        let (segments, best) = counted.rev().max_by_key(|(count, _)| *count).filter(|(count, _)| *count > 0)?;
        Some(Timestamp { time: rfc3339(best.time), authority: best.authority.clone(), segments })
    }

    fn summarise(&self, started: &[usize], newest: usize, voucher: Option<&'static str>) -> HostReport {
        let timed = started.iter().filter_map(|position| Some((*position, self.outcomes[*position].summary.span?)));
        let timed: Vec<(usize, (i64, i64))> = timed.collect();
        let last = timed.last().map_or(newest, |(position, _)| *position);
        let end = &self.outcomes[if self.is_in_period(newest) { newest } else { last }].summary.end;
        let until = match end {
            RunEnd::Live(heartbeat) | RunEnd::Later(heartbeat) => Some(*heartbeat),
            _ => timed.last().map(|(_, (_, last))| *last),
        };
        let next = started.iter().find(|position| **position > last && self.scopes[**position] == Scope::After);
        let resumption = next
            .filter(|_| !matches!(end, RunEnd::Later(_)))
            .map(|position| nanoseconds_of(self.runs[*position].opening.time));
        let starts = timed.iter().skip(1).map(|(_, (first, _))| *first).chain(resumption);
        let gaps = timed.iter().zip(starts).map(|((before, (_, stopped)), resumed)| Gap {
            after_run: self.runs[*before].opening.run,
            span: (*stopped, resumed),
            from: rfc3339(*stopped),
            to: rfc3339(resumed),
            // A run that was handed over is closed after the next has begun.
            seconds: resumed.saturating_sub(*stopped).max(0) as f64 / 1e9,
            cause: describe_end(&self.outcomes[*before].summary.end),
        });
        let mut policies: Vec<Policy> = Vec::new();
        for position in started {
            let policy = self.outcomes[*position]
                .summary
                .info
                .as_ref()
                .map(|info| Policy::new(self.runs[*position].opening.run, info));
            policies
                .extend(policy.filter(|policy| policies.last().is_none_or(|last| last.settings != policy.settings)));
        }
        let has_stopped = self.is_in_period(newest) && !matches!(end, RunEnd::Live(_) | RunEnd::Later(_));
        HostReport {
            host: self.runs[newest].opening.host.clone(),
            chain: hex::encode(self.id),
            verdict: Verdict::Intact,
            from: timed.first().map(|(_, (first, _))| rfc3339(*first)),
            to: until.map(rfc3339),
            runs: started
                .iter()
                .filter(|position| !self.runs[**position].segments.is_empty() && self.is_in_period(**position))
                .count(),
            records: self.outcomes.iter().map(|outcome| outcome.summary.records).sum(),
            lost: self.outcomes.iter().fold(0, |lost, outcome| lost.saturating_add(outcome.summary.lost)),
            end: match self.scopes[newest] {
                Scope::After if timed.is_empty() => wording::begins_later(),
                Scope::Before if self.runs[newest].is_in_bundle => wording::ends_earlier(),
                Scope::After if self.runs[newest].is_in_bundle => describe_end(end),
                _ if self.runs[newest].segments.is_empty() => wording::removed(),
                _ => describe_end(end),
            },
            end_vouched_by: voucher,
            gaps: gaps.collect(),
            policies,
            span: timed.first().map(|(_, (first, _))| *first).zip(until),
            stopped_after_run: has_stopped.then_some(self.runs[newest].opening.run),
            goes_on: false,
            has_retired_link: false,
            has_unauthenticated_manifest: false,
            unshipped_bytes: None,
            last_arrival: self.absent.last_arrival.map(rfc3339),
            pruned: self.absent.retention.map(Pruning::from),
            segments: self.segments_read().count() as u64,
            timestamp: self.timestamp(),
            read_span: timed
                .iter()
                .map(|(_, span)| *span)
                .reduce(|one, other| (one.0.min(other.0), one.1.max(other.1))),
        }
    }
}

fn describe_end(end: &RunEnd) -> Words {
    match end {
        RunEnd::Closed(close) => {
            let sender = close.by_pid.zip(close.by_uid).map(|(pid, uid)| wording::by_sender(pid, uid));
            wording::closed(printable(&close.reason), sender.unwrap_or_default())
        }
        RunEnd::Live(_) => wording::still_running(),
        RunEnd::Later(_) => wording::goes_on(),
        RunEnd::Open => wording::not_closed(),
    }
}
