//! Decides whether the runs of one chain follow each other, and whether the last is the last.

use alloc::collections::{BTreeMap, BTreeSet};

use winseal_format::Digest;
use winseal_format::opening::{Head, Opening};
use winseal_format::prelude::*;
use winseal_format::ratchet::{RunKey, Tick};

use crate::finding::{Finding, Kind, Verdict};
use crate::wording::{self, Words};

/// A run, as far as its neighbours are concerned.
pub struct Link<'a> {
    pub opening: &'a Opening,
    pub digest: Digest,
    /// `None` if no key at hand opens the run.
    pub run_key: Option<&'a RunKey>,
    /// Whether any of its segments holds a block of records.
    pub has_records: bool,
    /// The exporter then stands for a key that is not at hand.
    pub is_in_bundle: bool,
}

/// The runs of one chain, by rising run number.
pub struct Chain<'a> {
    links: Vec<Link<'a>>,
    by_digest: BTreeMap<Digest, usize>,
    successors: BTreeMap<Digest, Vec<usize>>,
    /// For each run, whether the one before it vouches for it. `None` if that cannot be checked.
    is_vouched_for: Vec<Option<bool>>,
    /// The runs that vouch for one which went on.
    followed: BTreeSet<Digest>,
}

impl<'a> Chain<'a> {
    pub fn new(links: Vec<Link<'a>>) -> Self {
        let by_digest: BTreeMap<_, _> =
            links.iter().enumerate().map(|(position, link)| (link.digest, position)).collect();
        let mut successors: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (position, link) in links.iter().enumerate() {
            successors.entry(link.opening.predecessor).or_default().push(position);
        }
        let check = |Link { opening, .. }: &Link| {
            let before: &Link = &links[*by_digest.get(&opening.predecessor)?];
            let is_linked =
                || before.run_key.map(|key| opening.is_linked_to(key)).or(before.is_in_bundle.then_some(true));
            Some(before.opening.run.checked_add(1) == Some(opening.run) && is_linked()?)
        };
        let is_vouched_for = links.iter().map(check).collect();
        let mut chain = Self { links, by_digest, successors, is_vouched_for, followed: BTreeSet::new() };
        let sound =
            (0..chain.links.len()).filter(|run| chain.went_on(*run) && chain.is_vouched_for[*run] == Some(true));
        chain.followed = sound.map(|run| chain.links[run].opening.predecessor).collect();
        chain
    }

    /// Whether a run died before it took over the link key, and so recorded nothing.
    ///
    /// Being empty is not enough, since an intruder can empty a run. Its predecessor's link key
    /// must have outlived it: in another successor, or in the head.
    pub fn is_aborted(&self, position: usize, heads: &[Head]) -> bool {
        let predecessor = self.links[position].opening.predecessor;
        !self.went_on(position)
            && self.is_vouched_for[position] == Some(true)
            && (self.followed.contains(&predecessor)
                || heads.iter().any(|head| head.opening == predecessor && self.is_genuine(head) == Some(true)))
    }

    /// What is wrong with the way a run follows the one before it.
    pub fn check_link(&self, position: usize, heads: &[Head]) -> Option<Finding> {
        let link = &self.links[position];
        let run = link.opening.run;
        if run == 1 {
            return None;
        }
        if !self.by_digest.contains_key(&link.opening.predecessor) {
            let before = self.links[..position].iter().rev().map(|other| other.opening.run).find(|other| *other < run);
            return Some(match before {
                None => Finding::new(Verdict::Incomplete, Kind::MissingStart, wording::starts_at_run(run)),
                Some(before) if before + 1 == run => {
                    Finding::new(Verdict::Tampered, Kind::BadLink, wording::follows_another_run(before))
                }
                Some(before) => Finding::new(Verdict::Tampered, Kind::MissingRun, wording::runs_missing(before)),
            });
        }
        if self.is_vouched_for[position].is_none() && link.run_key.is_some() {
            let message = wording::link_needs_key();
            return Some(Finding::new(Verdict::Incomplete, Kind::Unreadable, message));
        }
        if self.is_vouched_for[position] == Some(false) {
            return Some(Finding::new(Verdict::Tampered, Kind::BadLink, wording::link_is_wrong()));
        }
        self.check_fork(position, heads)
    }

    pub fn check_fork(&self, position: usize, heads: &[Head]) -> Option<Finding> {
        let (link, run) = (&self.links[position], self.links[position].opening.run);
        let is_rival = |other: &usize| *other < position && !self.is_aborted(*other, heads);
        self.successors[&link.opening.predecessor].iter().any(is_rival).then(|| {
            let message = wording::two_successors(run - 1);
            Finding::new(Verdict::Incomplete, Kind::Fork, message)
        })
    }

    /// Why the heads of an agent's folder do not vouch for `newest`, the newest run that it holds.
    pub fn head_problem(&self, heads: &[Head], newest: usize) -> Option<Words> {
        let newest = &self.links[newest];
        let chain = newest.opening.chain_id();
        let problem = |head: &Head| match self.by_digest.get(&head.opening).map(|position| &self.links[*position]) {
            None => Some(wording::head_names_absent_run()),
            Some(_) if self.is_genuine(head) == Some(false) => Some(wording::head_is_forged()),
            Some(named) if named.digest != newest.digest && named.opening.run <= newest.opening.run => {
                Some(wording::head_names_older_run())
            }
            Some(named) if !named.has_records => Some(wording::head_names_empty_run()),
            Some(_) => None,
        };
        heads.iter().filter(|head| head.chain == chain).map(problem).min().unwrap_or(Some(wording::head_is_missing()))
    }

    pub fn predecessor(&self, position: usize) -> Option<usize> {
        self.by_digest.get(&self.links[position].opening.predecessor).copied()
    }

    /// For each run that is linked all the way to the first, a time by which all before it had ended.
    ///
    /// It is the latest on the way: an intruder's own run can give its successor any time.
    pub fn proven_starts(&self, counts_as_first: impl Fn(usize) -> bool) -> Vec<Option<Tick>> {
        let mut starts: Vec<Option<Tick>> = Vec::new();
        for (position, link) in self.links.iter().enumerate() {
            let before = self.predecessor(position).filter(|_| self.is_vouched_for[position] == Some(true));
            let start = before.and_then(|before| Some(starts.get(before)?.as_ref()?.max(&link.opening.link_time)));
            starts.push(if link.opening.run == 1 || counts_as_first(position) { Some(0) } else { start.copied() });
        }
        starts
    }

    fn went_on(&self, position: usize) -> bool {
        self.links[position].has_records || self.successors.contains_key(&self.links[position].digest)
    }

    fn is_genuine(&self, head: &Head) -> Option<bool> {
        let link = &self.links[*self.by_digest.get(&head.opening)?];
        Some(*head == Head::new(link.opening.chain_id(), link.digest, link.run_key?))
    }
}
