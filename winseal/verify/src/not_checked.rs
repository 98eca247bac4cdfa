//! What a verdict does not cover, so that `intact` is never taken for more than it says.

use alloc::collections::BTreeMap;

use winseal_format::prelude::*;
use winseal_format::text::{counted, human_duration, short_time};

use crate::manifests::Manifests;
use crate::report::{NotChecked, Report};
use crate::request::Request;

/// A restart leaves a shorter gap.
const LEAST_UNCOVERED_NS: i64 = 1_000_000_000;

pub fn list(request: &Request, manifests: &Manifests, report: &Report, now: i64) -> Vec<NotChecked> {
    let absent_hosts = match manifests.has_trusted_store() {
        true => "whether every host has a log: one that never shipped would not show",
        false => "whether every host has a log: whole hosts could be missing",
    };
    let (timestamps, is_bundle) = (&request.timestamps, request.disclosure.is_some());
    let caveats = [
        (request.pinned_chains.is_empty(), "whether a host's whole log was replaced by a new one", "--chain"),
        (
            report.hosts.iter().any(|host| host.has_unauthenticated_manifest),
            "whether the manifests are the server's: anybody could have signed them",
            "--server-key",
        ),
        (
            !manifests.is_empty() && request.checkpoint.0.is_empty() && (is_bundle || timestamps.sound.is_empty()),
            "whether the server's copy was rolled back to an earlier state",
            "--checkpoint",
        ),
        (
            timestamps.unchecked > 0,
            "the timestamps, so whoever holds the server's key could have rewritten the manifests",
            "--tsa-cert",
        ),
        (
            is_bundle && timestamps.unchecked == 0 && timestamps.sound.is_empty(),
            "whether whoever holds the server's key rewrote the manifests: the bundle has no timestamp",
            "--checkpoint",
        ),
        (request.expected_hosts.is_empty(), absent_hosts, "--expect-hosts"),
        (
            report.hosts.iter().any(|host| host.has_retired_link),
            "the link from a pruned run that was made for a retired key",
            "--key",
        ),
    ];
    let applicable = caveats.into_iter().filter(|(applies, ..)| *applies);
    applicable
        .map(|(_, what, how)| NotChecked { what: what.to_owned(), how })
        .chain(uncovered(request, report, now))
        .collect()
}

/// The parts of the period in which a host recorded nothing, unless `--max-gap` judges them.
fn uncovered(request: &Request, report: &Report, now: i64) -> Option<NotChecked> {
    let (since, until) = (request.period.since.unwrap_or(i64::MIN), request.period.until.unwrap_or(i64::MAX).min(now));
    let mut stretches = Vec::new();
    let mut starts: BTreeMap<&str, i64> = BTreeMap::new();
    for host in &report.hosts {
        if request.max_gap.is_none() {
            stretches.extend(host.gaps.iter().map(|gap| (&*host.host, gap.span, "--max-gap")));
        }
        let has_end = request.period.until.is_some() || request.max_heartbeat_age.is_some();
        let is_unjudged = if has_end { request.max_gap.is_none() } else { request.period.since.is_some() };
        if let Some((_, last)) = host.span.filter(|_| is_unjudged && host.stopped_after_run.is_some()) {
            stretches.push((&host.host, (last, until), if has_end { "--max-gap" } else { "--max-gap with --live" }));
        }
        let first = host.span.map_or(until, |(first, _)| first);
        starts.entry(&host.host).and_modify(|known| *known = first.min(*known)).or_insert(first);
    }
    for (host, first) in starts.into_iter().filter(|_| request.period.since.is_some()) {
        let is_expected = request.expected_hosts.iter().any(|name| name.eq_ignore_ascii_case(host));
        if !is_expected || request.max_gap.is_none() {
            stretches.push((host, (since, first), "--max-gap with --expect-hosts"));
        }
    }
    let clipped = stretches
        .into_iter()
        .map(|(host, (from, to), how)| (to.min(until).saturating_sub(from.max(since)), from.max(since), host, how));
    let long: Vec<_> = clipped.filter(|(length, ..)| *length >= LEAST_UNCOVERED_NS).collect();
    let (length, from, host, how) = *long.iter().max()?;
    let others = match long.len() as u64 - 1 {
        0 => String::new(),
        count => format!(", and {}", counted(count, "shorter gap")),
    };
    let what =
        format!("{} from {}, in which {host} recorded nothing{others}", human_duration(length), short_time(from));
    Some(NotChecked { what, how })
}
