//! What a bundle lacks, and whose word each part of its verdict rests on.

use alloc::collections::BTreeSet;

use winseal_format::manifest::STORE_SUBJECT;
use winseal_format::names::host_of;
use winseal_format::prelude::*;
use winseal_format::text::{counted, rfc3339, short_time};

use crate::bundle::extent::{Extents, exact_form};
use crate::catalog::{Catalog, RunFiles};
use crate::finding::{Finding, Findings, Kind, Verdict};
use crate::manifests::Manifests;
use crate::report::{BundleReport, Ground, Place, Report, Voucher};
use crate::request::{Disclosure, Request};
use crate::wording;

const MOST_HOSTS_NAMED: usize = 20;

/// Not among the run's own findings, since those of an aborted start do not count.
pub fn report_unsigned(run: &RunFiles, manifests: &Manifests, report: &mut Report) {
    for copy in run.segments.values().flatten().filter(|copy| exact_form(copy, manifests).is_none()) {
        let finding = Finding::new(Verdict::Incomplete, Kind::Unsigned, wording::no_signed_digest(&copy.path));
        report.add_to_host(Some(&run.opening.host), finding);
    }
}

/// Call it once every chain is judged.
pub fn conclude(
    disclosure: &Disclosure,
    request: &Request,
    (catalog, manifests, extents): (&Catalog, &Manifests, &Extents),
    report: &mut Report,
) {
    for (position, kept) in manifests.all() {
        let (folder, mut findings) = (&catalog.folders[position], Findings::default());
        let present: BTreeSet<String> = folder.segments.iter().map(|path| path.name()).collect();
        for (name, listed) in &kept.listing.segments {
            if !present.contains(name) && extents.needs(name, listed, disclosure.period) {
                let message = wording::withheld(folder.path.join(name));
                findings.push(Finding::new(Verdict::Tampered, Kind::Withheld, message).at(Some(listed.last_time())));
            }
        }
        for finding in findings.into_vec() {
            report.add_to_host(host_of(&kept.listing.subject), finding);
        }
    }
    let (asked, given) = (request.period, disclosure.period);
    if asked.since.is_some_and(|since| !given.starts_by(since))
        || asked.until.is_some_and(|until| given.until.unwrap_or(disclosure.exported) < until)
    {
        report.add(Place::default(), Finding::new(Verdict::Incomplete, Kind::Withheld, wording::narrower_bundle()));
    }
    if request.server_keys.is_empty() {
        report.add(Place::default(), Finding::new(Verdict::Incomplete, Kind::Unsigned, wording::needs_server_key()));
    }
    report.add_known(disclosure.findings.iter().filter(|it| it.host.iter().all(|host| request.selects(host))).cloned());
    report.raise_hosts_to_their_findings();

    let spans = || report.hosts.iter().filter_map(|host| host.read_span);
    report.bundle = Some(BundleReport {
        hosts: disclosure.hosts.clone(),
        since: given.since.map(rfc3339),
        until: given.until.map(rfc3339),
        exported: rfc3339(disclosure.exported),
        from: spans().map(|(from, _)| from).min().map(rfc3339),
        to: spans().map(|(_, to)| to).max().map(rfc3339),
    });
    report.rests_on = grounds(manifests, report);
}

fn grounds(manifests: &Manifests, report: &Report) -> Vec<Ground> {
    let ground = |on, what: &str| Ground { on, what: what.to_owned() };
    if !manifests.all().any(|(_, kept)| kept.is_trusted) {
        return vec![ground(Voucher::Exporter, "everything, since no manifest is signed by a key of --server-key")];
    }
    let signed = "that each segment is what the server received, when it arrived, and that none which its manifest \
        lists for the period is left out, except as the findings say";
    let mut grounds = vec![ground(Voucher::Server, signed)];

    let stamps = || report.hosts.iter().filter_map(|host| host.timestamp.as_ref());
    if let Some(latest) = stamps().max_by_key(|stamp| &stamp.time) {
        let (dated, all) =
            (stamps().map(|it| it.segments).sum::<u64>(), report.hosts.iter().map(|it| it.segments).sum());
        let (all, time) = (counted(all, "segment"), &latest.time);
        let what =
            format!("that {dated} of the {all} were as they are by {time}, whoever has held the server's key since");
        grounds.push(ground(Voucher::Timestamp, &what));
    }

    let tags = "that the hosts' kernels sealed these records, and their agents linked these runs: only an auditor's key \
        can check that";
    grounds.push(ground(Voucher::Exporter, tags));
    // An earlier state of a manifest is as well signed as the present one.
    let ends = manifests.all().map(|(_, kept)| (&kept.listing.subject, kept.listing.end_time));
    let passing: BTreeSet<&str> = report.hosts.iter().filter(|host| host.goes_on).map(|host| &*host.host).collect();
    let ends = ends.filter(|(subject, _)| host_of(subject).is_none_or(|host| !passing.contains(host)));
    let (stores, hosts): (Vec<_>, Vec<_>) = ends.partition(|(subject, _)| *subject == STORE_SUBJECT);
    if !hosts.is_empty() {
        let name =
            |(subject, end): &(&String, i64)| format!("{} after {}", host_of(subject).unwrap_or("?"), short_time(*end));
        let names: Vec<String> = hosts.iter().take(MOST_HOSTS_NAMED).map(name).collect();
        let more = if names.len() < hosts.len() { ", and likewise of others" } else { "" };
        let what = format!("that the server received nothing of {}{more}", names.join(", of "));
        grounds.push(ground(Voucher::Exporter, &what));
    }
    if let Some(end) = stores.iter().map(|(_, end)| *end).min() {
        grounds.push(ground(Voucher::Exporter, &format!("that no further such host joined after {}", short_time(end))));
    }
    grounds
}
