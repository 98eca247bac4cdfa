//! Checks whole logs: the servers' manifests, then each chain run by run.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::inspect::catalog::{Catalog, RunFiles, shown};
use crate::inspect::chain::ChainCheck;
use crate::inspect::custody::Custody;
use crate::inspect::order::Sink;
use crate::inspect::report::{Place, Report};
use crate::inspect::run::{Access, Position, RunOutcome, check_run};
use crate::kernel::clock::wall_time;
use crate::proto::Digest;
use crate::proto::checkpoint::Checkpoint;
use crate::proto::finding::{Finding, Kind, Verdict};
use crate::ssh::manifest_key::ServerKeys;
use crate::store::age_keys::Identities;
use crate::store::vault::host_of;

#[derive(Default)]
pub struct Request {
    pub paths: Vec<PathBuf>,
    pub identities: Identities,
    /// If not empty, exactly the chains that should be there.
    pub pinned_chains: BTreeSet<Digest>,
    pub server_keys: ServerKeys,
    pub checkpoint: Checkpoint,
    /// With `--live`: how old a heartbeat may be to stand for a close.
    pub max_heartbeat_age: Option<Duration>,
}

/// Hands each sound event to `sink`, if there is one. An error means that nothing could be checked.
pub fn verify(request: &Request, mut sink: Option<&mut (dyn Sink + '_)>) -> Result<Report> {
    let listed_at = wall_time();
    let catalog = Catalog::build(&request.paths, request.max_heartbeat_age.is_some())?;
    let recent = request.max_heartbeat_age.map(|age| listed_at.saturating_sub(age.as_nanos() as i64));
    let mut custody = Custody::examine(&catalog, request, recent)?;
    let (mut unplaced, checkpoint) = (std::mem::take(&mut custody.findings), std::mem::take(&mut custody.checkpoint));
    let mut report = Report { checkpoint, ..Report::default() };
    catalog.strays.iter().for_each(|stray| report.add(Place::default(), stray.clone()));

    let mut chains: Vec<(&Digest, Vec<&RunFiles>)> =
        catalog.chains.iter().map(|(id, runs)| (id, runs.values().collect())).collect();
    chains.sort_by_key(|(_, runs)| runs.last().map(|run| &run.opening.host));
    let mut best_access = None;
    for (id, runs) in chains {
        let mut outcomes: Vec<RunOutcome> = Vec::new();
        let holders: BTreeSet<usize> = runs.iter().flat_map(|run| &run.folders).copied().collect();
        let (account, mut follows_records) = (custody.account(id, &runs, &holders), false);
        for run in &runs {
            // By number, which the newest run shares with any start that was aborted before it.
            let is_newest = runs.last().is_some_and(|last| last.opening.run == run.opening.run);
            let max_heartbeat_age = request.max_heartbeat_age.filter(|_| is_newest);
            let outcome = check_run(
                run,
                Position { follows_records, custody: &custody, account: &account, listed_at, max_heartbeat_age },
                &request.identities,
                sink.as_deref_mut(),
            )?;
            follows_records |= outcome.has_records;
            best_access = best_access.max(Some(outcome.access));
            outcomes.push(outcome);
        }
        let about_its_folders =
            unplaced.extract_if(.., |(folder, _)| folder.is_some_and(|folder| holders.contains(&folder)));
        let check = ChainCheck {
            id,
            runs: &runs,
            outcomes: &outcomes,
            holders: &holders,
            catalog: &catalog,
            custody: &custody,
            account,
            request,
        };
        check.report(about_its_folders.map(|(_, finding)| finding).collect(), &mut report);
    }
    for (folder, finding) in unplaced {
        let host = folder.and_then(|folder| host_of(custody.subject(folder)?)).map(str::to_owned);
        report.add(Place { host, ..Place::default() }, finding);
    }
    report_absent_chains(request, &catalog, &mut report);

    let needed = if sink.is_some() { Access::Read } else { Access::Verify };
    let has_vanished = best_access.is_none() && report.findings.iter().any(|finding| finding.kind == Kind::Vanished);
    if best_access < Some(needed) && report.verdict != Verdict::Tampered && !has_vanished {
        bail!(why_nothing_was_checked(request, &catalog, &report, best_access));
    }
    Ok(report)
}

/// Chains that `--chain` or an agent's head names, and of which not one segment is left.
fn report_absent_chains(request: &Request, catalog: &Catalog, report: &mut Report) {
    let pinned = request.pinned_chains.iter().map(|id| (id, Kind::WrongChain, "--chain".to_owned()));
    let headed = catalog.folders.iter().flat_map(|folder| {
        folder.heads.iter().map(|head| (&head.chain, Kind::BadHead, format!("a head in {}", shown(&folder.path))))
    });
    for (id, kind, source) in pinned.chain(headed).filter(|(id, ..)| !catalog.chains.contains_key(*id)) {
        let message = format!("{source} names chain {}, of which nothing is here", hex::encode(id));
        report.add(Place { digest: *id, ..Place::default() }, Finding::new(Verdict::Incomplete, kind, message));
    }
}

fn why_nothing_was_checked(
    request: &Request,
    catalog: &Catalog,
    report: &Report,
    best_access: Option<Access>,
) -> String {
    let places = request.paths.iter().map(|path| shown(path)).collect::<Vec<_>>().join(", ");
    let reason =
        report.findings.iter().find(|finding| finding.kind == Kind::Unreadable).map(|finding| finding.message.as_str());
    match (best_access, catalog.strays.first()) {
        (None, None) => {
            format!("there is no log in {places}: no file ends in .wseg; name an agent's or a server's --dir")
        }
        (None, Some(stray)) => format!("no segment in {places} can be read: {}", stray.message),
        (Some(Access::Read), _) => {
            "this is a reader's key, which cannot check tags; verify needs an auditor's key".to_owned()
        }
        _ => {
            let keys: Vec<String> = request.identities.public_keys().iter().map(ToString::to_string).collect();
            format!(
                "this is not the key of the log in {places} (its public key is {}): {}",
                keys.join(", "),
                reason.unwrap_or_default()
            )
        }
    }
}
