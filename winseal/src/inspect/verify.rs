//! Checks whole logs: each run, how the runs of a chain follow each other, and what vouches for the end.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::inspect::catalog::{Catalog, RunFiles, shown};
use crate::inspect::order::Sink;
use crate::inspect::report::{Gap, HostReport, Place, Report};
use crate::inspect::run::{Access, Position, RunOutcome, check_run};
use crate::kernel::clock::wall_time;
use crate::proto::Digest;
use crate::proto::chain::{Chain, Link};
use crate::proto::finding::{Finding, Kind, Verdict};
use crate::proto::ledger::RunEnd;
use crate::proto::opening::Head;
use crate::proto::text::{printable, rfc3339};
use crate::store::age_keys::Identities;
use crate::store::folders::{Folder, Keeper};

pub struct Request {
    pub paths: Vec<PathBuf>,
    pub identities: Identities,
    /// If not empty, exactly the chains that should be there.
    pub pinned_chains: BTreeSet<Digest>,
    /// With `--live`: how old a heartbeat may be to stand for a close.
    pub max_heartbeat_age: Option<Duration>,
}

/// Hands each sound event to `sink`, if there is one. An error means that nothing could be checked.
pub fn verify(request: &Request, mut sink: Option<&mut (dyn Sink + '_)>) -> Result<Report> {
    let listed_at = wall_time();
    let catalog = Catalog::build(&request.paths, request.max_heartbeat_age.is_some())?;
    let mut report = Report::default();
    catalog.strays.iter().for_each(|stray| report.add(Place::default(), stray.clone()));

    let mut chains: Vec<(&Digest, Vec<&RunFiles>)> =
        catalog.chains.iter().map(|(id, runs)| (id, runs.values().collect())).collect();
    chains.sort_by_key(|(_, runs)| runs.last().map(|run| &run.opening.host));
    let mut best_access = None;
    for (id, runs) in chains {
        let mut outcomes: Vec<RunOutcome> = Vec::new();
        let mut follows_records = false;
        for run in &runs {
            // By number, which the newest run shares with any start that was aborted before it.
            let is_newest = runs.last().is_some_and(|last| last.opening.run == run.opening.run);
            let max_heartbeat_age = request.max_heartbeat_age.filter(|_| is_newest);
            let outcome = check_run(
                run,
                Position { follows_records, listed_at, max_heartbeat_age },
                &request.identities,
                sink.as_deref_mut(),
            )?;
            follows_records |= outcome.has_records;
            best_access = best_access.max(Some(outcome.access));
            outcomes.push(outcome);
        }
        ChainCheck { id, runs: &runs, outcomes: &outcomes, folders: &catalog.folders }.report(
            request,
            &catalog,
            &mut report,
        );
    }
    report_absent_chains(request, &catalog, &mut report);

    let needed = if sink.is_some() { Access::Read } else { Access::Verify };
    if best_access < Some(needed) && report.verdict != Verdict::Tampered {
        bail!(why_nothing_was_checked(request, &catalog, &report, best_access));
    }
    Ok(report)
}

struct ChainCheck<'a> {
    id: &'a Digest,
    runs: &'a [&'a RunFiles],
    outcomes: &'a [RunOutcome],
    folders: &'a [Folder],
}

impl ChainCheck<'_> {
    fn report(&self, request: &Request, catalog: &Catalog, report: &mut Report) {
        let links = self.runs.iter().zip(self.outcomes);
        let links = links.map(|(run, outcome)| Link {
            opening: &run.opening,
            digest: run.digest,
            link_key: outcome.link_key,
            has_records: outcome.has_records,
        });
        let chain = Chain::new(links.collect());
        let holders: BTreeSet<usize> = self.runs.iter().flat_map(|run| &run.folders).copied().collect();
        let heads: Vec<Head> = holders.iter().flat_map(|folder| &self.folders[*folder].heads).copied().collect();
        let is_sound = |position: usize| {
            self.outcomes[position].findings.iter().all(|finding| finding.verdict != Verdict::Tampered)
        };
        let started: Vec<usize> = (0..self.runs.len())
            .filter(|position| !(chain.is_aborted(*position, &heads) && is_sound(*position)))
            .collect();
        let newest = started.last().copied().unwrap_or(self.runs.len() - 1);

        let mut findings: Vec<(usize, Finding)> = Vec::new();
        for &position in &started {
            let began = self.outcomes[position].summary.span.map(|(first, _)| first);
            findings.extend(chain.check_link(position, &heads).map(|finding| (position, finding.at(began))));
            findings.extend(self.outcomes[position].findings.iter().map(|finding| (position, finding.clone())));
        }
        let (voucher, end_findings) = self.check_end(&chain, &holders, &started);
        findings.extend(end_findings.into_iter().map(|finding| (newest, finding)));
        if !request.pinned_chains.is_empty() && !request.pinned_chains.contains(self.id) {
            // With none of the expected logs there, this one stands in their place.
            let is_replacement = !request.pinned_chains.iter().any(|id| catalog.chains.contains_key(id));
            let message = format!(
                "its chain {} is not one that --chain names: the log was replaced or started anew",
                hex::encode(self.id)
            );
            findings.push((newest, Finding::new(Verdict::tampered_if(is_replacement), Kind::WrongChain, message)));
        }

        let mut host = self.summarise(&started, newest, voucher);
        host.verdict = findings.iter().map(|(_, finding)| finding.verdict).max().unwrap_or_default();
        let has_server = holders.iter().any(|folder| self.folders[*folder].keeper == Keeper::Server);
        host.unshipped_bytes = has_server.then(|| self.outcomes.iter().map(|outcome| outcome.unshipped_bytes).sum());
        report.add_host(host);
        for (position, finding) in findings {
            let run = self.runs[position];
            report.add(
                Place { host: Some(run.opening.host.clone()), run: Some(run.opening.run), digest: run.digest },
                finding,
            );
        }
    }

    /// A close shows that a run is whole, but not that it is the last. Returns what shows that.
    fn check_end(
        &self,
        chain: &Chain,
        holders: &BTreeSet<usize>,
        started: &[usize],
    ) -> (Option<&'static str>, Vec<Finding>) {
        let (mut voucher, mut findings) = (None, Vec::new());
        for (position, folder) in holders.iter().map(|position| (position, &self.folders[*position])) {
            let Some(&newest_here) = started.iter().rfind(|run| self.runs[**run].folders.contains(position)) else {
                continue;
            };
            let holds_the_end = started.last() == Some(&newest_here);
            match (folder.keeper, chain.head_problem(&folder.heads, newest_here)) {
                // Anybody can make a folder look like a server's, but not for a run that had none.
                (Keeper::Server, _) if holds_the_end && self.outcomes[newest_here].summary.has_server => {
                    voucher = Some("the append-only server")
                }
                (Keeper::Agent, None) if holds_the_end => voucher = voucher.or(Some("the agent's head")),
                (Keeper::Agent, Some(problem)) => {
                    let message = format!("{}: {problem}, so newer runs may have been deleted", shown(&folder.path));
                    findings.push(Finding::new(Verdict::Incomplete, Kind::BadHead, message));
                }
                _ => {}
            }
        }
        if voucher.is_none() && findings.is_empty() {
            let message = "nothing shows that this is the newest run; verify the agent's or the server's whole folder";
            findings.push(Finding::new(Verdict::Incomplete, Kind::BadHead, message));
        }
        (voucher, findings)
    }

    fn summarise(&self, started: &[usize], newest: usize, voucher: Option<&'static str>) -> HostReport {
        let timed = started.iter().filter_map(|position| Some((*position, self.outcomes[*position].summary.span?)));
        let timed: Vec<(usize, (i64, i64))> = timed.collect();
        let end = &self.outcomes[newest].summary.end;
        let until = match end {
            RunEnd::Live(heartbeat) => Some(*heartbeat),
            _ => timed.last().map(|(_, (_, last))| *last),
        };
        let gaps = timed.array_windows().map(|[(before, (_, stopped)), (_, (resumed, _))]| Gap {
            after_run: self.runs[*before].opening.run,
            from: rfc3339(*stopped),
            to: rfc3339(*resumed),
            seconds: resumed.saturating_sub(*stopped) as f64 / 1e9,
            cause: describe_end(&self.outcomes[*before].summary.end),
        });
        HostReport {
            host: self.runs[newest].opening.host.clone(),
            chain: hex::encode(self.id),
            verdict: Verdict::Intact,
            from: timed.first().map(|(_, (first, _))| rfc3339(*first)),
            to: until.map(rfc3339),
            runs: started.len(),
            records: self.outcomes.iter().map(|outcome| outcome.summary.records).sum(),
            lost: self.outcomes.iter().fold(0, |lost, outcome| lost.saturating_add(outcome.summary.lost)),
            end: describe_end(end),
            end_vouched_by: voucher,
            gaps: gaps.collect(),
            unshipped_bytes: None,
        }
    }
}

fn describe_end(end: &RunEnd) -> String {
    match end {
        RunEnd::Closed(close) => {
            let sender = close.by_pid.zip(close.by_uid).map(|(pid, uid)| format!(" from pid {pid}, uid {uid}"));
            format!("closed: {}{}", printable(&close.reason), sender.unwrap_or_default())
        }
        RunEnd::Live(_) => "still running, and whole up to its last heartbeat".to_owned(),
        RunEnd::Open => "not closed".to_owned(),
    }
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
