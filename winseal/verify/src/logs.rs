//! Checks whole logs: the servers' manifests, then each chain run by run.

use alloc::collections::BTreeSet;

use winseal_format::Digest;
use winseal_format::names::host_of;
use winseal_format::prelude::*;
use winseal_format::ratchet::{RunKey, nanoseconds_of};

use crate::bundle::export::Selection;
use crate::bundle::extent::{self, Extents};
use crate::bundle::grounds;
use crate::catalog::{Catalog, RunFiles, SegmentCopy};
use crate::chain::ChainCheck;
use crate::expectations::report_absent_hosts;
use crate::finding::{Finding, Kind, Verdict};
use crate::ledger::RunEnd;
use crate::linkage::{Linkage, linkages};
use crate::manifests::Manifests;
use crate::not_checked;
use crate::report::{Place, Report};
use crate::request::{Inputs, Request};
use crate::run::{Access, Position, RunOutcome, check_run};
use crate::scope::{Scope, scopes};
use crate::segment::stretch_of;
use crate::sink::Sink;
use crate::source::{Failure, Source};
use crate::wording::{self, Words};
use crate::workers::Workers;

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error("{0}")]
    NothingChecked(String),
}

/// A chain, before its segments are read.
pub struct Planned<'a> {
    pub id: &'a Digest,
    pub runs: Vec<&'a RunFiles>,
    pub keys: Vec<Option<RunKey>>,
    scopes: Vec<Scope<'a>>,
}

/// Hands each sound event to `sink`, if there is one. An error means that nothing could be checked.
pub fn verify(
    request: &Request,
    source: &dyn Source,
    workers: &dyn Workers,
    sink: Option<&mut (dyn Sink + '_)>,
) -> Result<Report, Error> {
    check(Inputs { request, source, workers }, sink, None)
}

/// The same, and `selection` learns what a bundle of the period needs. The files of `source` must be at least as
/// new as its manifests, and have all that those list.
pub fn export(
    request: &Request,
    source: &dyn Source,
    workers: &dyn Workers,
    selection: &mut Selection,
) -> Result<Report, Error> {
    check(Inputs { request, source, workers }, None, Some(selection))
}

fn check(
    inputs @ Inputs { request, source, .. }: Inputs,
    mut sink: Option<&mut (dyn Sink + '_)>,
    mut selection: Option<&mut Selection>,
) -> Result<Report, Error> {
    let listed_at = source.now();
    let catalog = Catalog::build(source, request, request.max_heartbeat_age.is_some())?;
    let mut chains = plan(&catalog, request);
    let holders: BTreeSet<usize> =
        chains.iter().flat_map(|chain| &chain.runs).flat_map(|run| &run.folders).copied().collect();
    let is_selected = |folder: usize| {
        let name = catalog.folders[folder].path.name();
        holders.contains(&folder) || host_of(&name).is_none_or(|host| request.selects(host))
    };
    let recent = request.max_heartbeat_age.map(|age| listed_at.saturating_sub(age.as_nanos() as i64));
    let mut manifests = Manifests::examine(&catalog, inputs, recent, is_selected)?;
    let mut unplaced = core::mem::take(&mut manifests.findings);
    let mut report = Report::new(core::mem::take(&mut manifests.checkpoint), &request.acknowledgements);
    for (_, stray) in catalog.strays.iter().filter(|(folder, _)| is_selected(*folder)) {
        report.add(Place::default(), stray.clone());
    }

    chains.iter_mut().for_each(|chain| chain.choose_scopes(&manifests, request, selection.is_some()));
    let copies = || chains.iter().flat_map(Planned::copies);
    request.progress.iter().for_each(|progress| progress.expect(copies().map(|copy| copy.bytes).sum()));
    let is_in_period = |copy: &&SegmentCopy| {
        copy.milestone.as_ref().is_none_or(|it| !request.judged_period().ends_before(nanoseconds_of(it.time)))
    };
    source.expect(&mut copies().filter(is_in_period).map(stretch_of));
    let (mut best_access, mut extents) = (None, Extents::default());
    for Planned { id, runs, keys, scopes } in &chains {
        let holders: BTreeSet<usize> = runs.iter().flat_map(|run| &run.folders).copied().collect();
        let (absent, mut follows_records) = (manifests.absent(id, runs, &holders), false);
        let (mut outcomes, mut sealed_keys): (Vec<RunOutcome>, BTreeSet<String>) = Default::default();
        let is_expected = request.pinned_chains.is_empty() || request.pinned_chains.contains(*id);
        let linkages = linkages(runs, keys, &absent, is_expected);
        for (((run, run_key), scope), linkage) in runs.iter().zip(keys).zip(scopes).zip(linkages) {
            // By number, which the newest run shares with any start that was aborted before it.
            let is_newest = runs.last().is_some_and(|last| last.opening.run == run.opening.run);
            let max_heartbeat_age = request.max_heartbeat_age.filter(|_| is_newest);
            let (scope, run_key, manifests, absent) = (*scope, run_key.as_ref(), &manifests, &absent);
            let position = Position {
                follows_records,
                is_newest,
                linkage,
                scope,
                run_key,
                manifests,
                absent,
                listed_at,
                max_heartbeat_age,
            };
            selection.iter_mut().for_each(|selection| selection.begin_run(run, runs, manifests, request.period));
            let outcome = check_run(run, position, inputs, sink.as_deref_mut(), selection.as_deref_mut())?;
            if run.is_in_bundle {
                // Without its keys, nobody can tell where a run passes the period. That is a finding already.
                let goes_on = matches!(outcome.summary.end, RunEnd::Later(_)) || outcome.access == Access::None;
                extents.add(run, scope, goes_on);
                grounds::report_unsigned(run, manifests, &mut report);
            }
            follows_records |= outcome.has_records;
            report.has_unverified_runs |= outcome.is_shown_unverified;
            best_access = best_access.max(Some(outcome.access));
            // Anybody can make a run that nothing links to the host, and seal any key in it.
            sealed_keys.extend(
                outcome.summary.server_keys.iter().filter(|key| linkage == Linkage::Linked && !key.is_empty()).cloned(),
            );
            outcomes.push(outcome);
        }
        let about_its_folders =
            unplaced.extract_if(.., |(folder, _)| folder.is_some_and(|folder| holders.contains(&folder)));
        let (outcomes, holders, catalog, manifests) = (&outcomes[..], &holders, &catalog, &manifests);
        let check = ChainCheck {
            id,
            sealed_keys,
            runs,
            keys,
            scopes,
            outcomes,
            holders,
            catalog,
            manifests,
            absent,
            request,
            listed_at,
        };
        check.report(about_its_folders.map(|(_, finding)| finding).collect(), &mut report);
    }
    for (folder, finding) in unplaced {
        let host = folder.and_then(|folder| host_of(manifests.subject(folder)?)).map(str::to_owned);
        report.add(Place { host, ..Place::default() }, finding);
    }
    for (name, why) in &request.timestamps.refused {
        let message = wording::bad_timestamp(name, why);
        report.add(Place::default(), Finding::new(Verdict::Incomplete, Kind::BadTimestamp, message));
    }
    if let Some(disclosure) = &request.disclosure {
        grounds::conclude(disclosure, request, (&catalog, &manifests, &extents), &mut report);
    }
    report_absent_chains(request, &catalog, &mut report);
    report_absent_hosts(request, listed_at, &mut report);
    report.expected_hosts = request.expected_hosts.iter().filter(|name| request.selects(name)).cloned().collect();
    report.not_checked = not_checked::list(request, &manifests, &report, listed_at);

    let needed = if sink.is_some() || request.disclosure.is_some() { Access::Read } else { Access::Verify };
    let is_absence = |kind| matches!(kind, Kind::Vanished | Kind::MissingHost);
    let is_all_absent = best_access.is_none() && report.findings.iter().any(|finding| is_absence(finding.kind));
    if best_access.is_none() && request.seen.is_some() {
        // A feed waits for its first host.
        return Ok(report);
    }
    if best_access < Some(needed) && report.verdict != Verdict::Tampered && !is_all_absent {
        return Err(Error::NothingChecked(why_nothing_was_checked(request, &catalog, &report, best_access)));
    }
    if report.findings.is_empty() && chains.iter().flat_map(|chain| &chain.scopes).all(|scope| *scope == Scope::After) {
        return Err(Error::NothingChecked("the log begins after --until, so nothing was checked".to_owned()));
    }
    if let Some(selection) = selection {
        let runs: Vec<_> = chains.iter().map(|chain| &chain.runs[..]).collect();
        selection.finish(&runs, (&catalog, &manifests), inputs)?;
    }
    Ok(report)
}

/// The selected chains, by host. A chain is a host's if any of its runs has that name.
pub fn plan<'a>(catalog: &'a Catalog, request: &Request) -> Vec<Planned<'a>> {
    let selected = catalog.chains.iter().filter(|(id, runs)| {
        // Without its first opening, nothing says whose a chain is.
        let is_nameless = request.pinned_chains.contains(*id) && !runs.contains_key(&(1, **id));
        is_nameless || runs.values().any(|run| request.selects(&run.opening.host))
    });
    let key_of =
        |run: &&RunFiles| Some(RunKey::new(&request.identities.unwrap(&run.opening.wrapped_secret)?, &run.digest));
    let planned = selected.map(|(id, runs)| {
        let runs: Vec<&RunFiles> = runs.values().collect();
        let keys: Vec<_> = runs.iter().map(key_of).collect();
        Planned { id, runs, keys, scopes: Vec::new() }
    });
    let mut chains: Vec<Planned> = planned.collect();
    chains.sort_by_key(|chain| chain.runs.last().map(|run| &run.opening.host));
    chains
}

impl Planned<'_> {
    fn choose_scopes(&mut self, manifests: &Manifests, request: &Request, is_for_bundle: bool) {
        if let Some(disclosure) = &request.disclosure {
            self.scopes = extent::scopes(&self.runs, manifests, disclosure.period);
            return;
        }
        let holders = self.runs.iter().flat_map(|run| &run.folders).copied().collect();
        self.scopes = scopes(
            &self.runs,
            &self.keys,
            &manifests.absent(self.id, &self.runs, &holders),
            request.period,
            is_for_bundle,
        );
        for ((scope, run), key) in self.scopes.iter_mut().zip(&self.runs).zip(&self.keys) {
            if let Some(seen) = request.seen.as_ref().and_then(|seen| seen.get(&run.digest)) {
                *scope = scope.after(seen, run, key.as_ref());
            }
        }
    }

    /// Those that may be read.
    fn copies(&self) -> impl Iterator<Item = &SegmentCopy> {
        let first_index = |scope: &Scope| match scope {
            Scope::Before | Scope::After => None,
            Scope::From(index, _) => Some(*index),
            Scope::Whole => Some(0),
        };
        let segments = self
            .runs
            .iter()
            .zip(&self.scopes)
            .filter_map(move |(run, scope)| Some(run.segments.range(first_index(scope)?..)));
        segments.flatten().flat_map(|(_, copies)| copies)
    }
}

/// Chains that `--chain` or an agent's head names, and of which not one segment is left.
fn report_absent_chains(request: &Request, catalog: &Catalog, report: &mut Report) {
    let pinned = request.pinned_chains.iter().map(|id| (id, Kind::WrongChain, Words::from("--chain")));
    let headed = catalog.folders.iter().flat_map(|folder| {
        folder.heads.iter().map(|head| (&head.chain, Kind::BadHead, wording::a_head_in(&folder.path)))
    });
    for (id, kind, source) in pinned.chain(headed).filter(|(id, ..)| !catalog.chains.contains_key(*id)) {
        let message = wording::absent_chain(source, hex::encode(id));
        report.add(Place { digest: *id, ..Place::default() }, Finding::new(Verdict::Incomplete, kind, message));
    }
}

fn why_nothing_was_checked(
    request: &Request,
    catalog: &Catalog,
    report: &Report,
    best_access: Option<Access>,
) -> String {
    let places = request.paths.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let reason =
        report.findings.iter().find(|finding| finding.kind == Kind::Unreadable).map(|finding| finding.message.as_str());
    match (best_access, catalog.strays.first()) {
        (None, _)
            if !catalog.chains.is_empty()
                || !request.hosts.is_empty() && catalog.strays.is_empty() && !catalog.folders.is_empty() =>
        {
            format!("no host in {places} matches --host; `winseal ls` lists them")
        }
        (None, None) => {
            format!("there is no log in {places}: no file ends in .wseg; name an agent's or a server's --dir")
        }
        (None, Some((_, stray))) => format!("no segment in {places} can be read: {}", stray.message.shown),
        (Some(Access::Read), _) => {
            "this is a reader's key, which cannot check tags; verify needs an auditor's key".to_owned()
        }
        _ => {
            format!(
                "this is not the key of the log in {places} (its public key is {}): {}",
                request.identities.public_keys().join(", "),
                reason.unwrap_or_default()
            )
        }
    }
}
