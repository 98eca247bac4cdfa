//! What the auditor brings and asks.

use alloc::collections::{BTreeMap, BTreeSet};
use core::time::Duration;

use rangemap::RangeSet;
use winseal_format::Digest;
use winseal_format::acknowledgement::Acknowledgement;
use winseal_format::checkpoint::Checkpoint;
use winseal_format::prelude::*;
use winseal_format::text::matches_any;

use crate::identities::Identities;
use crate::period::Period;
use crate::report::FindingReport;
use crate::server_keys::ServerKeys;
use crate::source::{Location, Source};
use crate::timestamps::Timestamps;
use crate::workers::Workers;
use winseal_format::names::host_of;

#[derive(Default)]
pub struct Request {
    pub paths: Vec<Location>,
    /// Those of the paths that should still have what their server has pruned.
    pub archives: Vec<Location>,
    pub identities: Identities,
    /// If not empty, exactly the chains that should be there.
    pub pinned_chains: BTreeSet<Digest>,
    pub server_keys: ServerKeys,
    pub checkpoint: Checkpoint,
    /// With `--live`: how old a heartbeat may be to stand for a close.
    pub max_heartbeat_age: Option<Duration>,
    /// Patterns. With none, every host.
    pub hosts: Vec<String>,
    pub period: Period,
    pub max_gap: Option<Duration>,
    pub expected_hosts: BTreeSet<String>,
    pub acknowledgements: Vec<Acknowledgement>,
    /// For a feed: by the digest of its opening, each run that has been read before.
    pub seen: Option<BTreeMap<Digest, Seen>>,
    pub progress: Option<Box<dyn Progress>>,
    pub timestamps: Timestamps,
    /// If the log is a bundle.
    pub disclosure: Option<Disclosure>,
}

/// What a bundle says of itself. Nobody has signed it.
pub struct Disclosure {
    /// Patterns. With none, every host.
    pub hosts: Vec<String>,
    pub period: Period,
    pub exported: i64,
    pub findings: Vec<FindingReport>,
}

/// What the earlier passes of a feed have read of a run.
#[derive(Clone, Default)]
pub struct Seen {
    pub whole_segments: RangeSet<u64>,
    /// Of those that had several.
    pub copies: BTreeMap<u64, usize>,
    /// The size of its files, if it had stopped growing.
    pub bytes: Option<u64>,
}

/// Counts the bytes of segments.
pub trait Progress: Send {
    fn expect(&self, bytes: u64);

    fn advance(&self, bytes: u64);
}

/// A request, and what the caller lends to carry it out.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub request: &'a Request,
    pub source: &'a dyn Source,
    pub workers: &'a dyn Workers,
}

impl Request {
    pub fn selects(&self, host: &str) -> bool {
        self.hosts.is_empty() || matches_any(&self.hosts, host)
    }

    /// Whether the manifest with this subject should be there.
    pub fn asks_for(&self, subject: &str) -> bool {
        let exported = self.disclosure.as_ref().map_or(&[][..], |disclosure| &disclosure.hosts);
        host_of(subject).is_none_or(|host| self.selects(host) && (exported.is_empty() || matches_any(exported, host)))
    }

    /// The one that the verdict is for. A bundle is always checked for all that it claims.
    pub fn judged_period(&self) -> Period {
        self.disclosure.as_ref().map_or(self.period, |disclosure| disclosure.period)
    }
}
