//! Each run is vouched for by the one before it, and the last by the head.

use winseal_format::Digest;
use winseal_format::opening::{Head, Opening};
use winseal_format::ratchet::{RunKey, Tick};

use super::run_key;
use crate::finding::Kind::{self, BadHead, BadLink, Fork, MissingRun, MissingStart, Unreadable};
use crate::finding::Verdict::{self, Incomplete, Tampered};
use crate::links::{Chain, Link};

pub struct Run {
    pub opening: Opening,
    pub digest: Digest,
    pub key: RunKey,
}

impl Run {
    pub fn new(opening: Opening, secret: u8) -> Self {
        let digest = opening.digest();
        Self { opening, digest, key: run_key(secret, &digest) }
    }

    pub fn first(secret: u8) -> Self {
        let opening = Opening {
            version: winseal_format::Version::LATEST,
            run: 1,
            chain: [0; 32],
            predecessor: [0; 32],
            time: 0,
            link_time: 0,
            host: "web".to_owned(),
            lanes: 1,
            epoch_bits: 8,
            tags: 0,
            wrapped_secret: vec![secret],
            link: [0; 32],
        };
        Self::new(opening, secret)
    }

    /// Keep the time small: a link key costs a hash for each unit in each of its bytes.
    pub fn next(&self, secret: u8, time: Tick) -> Self {
        let opening = Opening {
            run: self.opening.run + 1,
            chain: self.opening.chain_id(),
            predecessor: self.digest,
            time,
            link_time: time,
            wrapped_secret: vec![secret],
            ..self.opening.clone()
        };
        self.vouch_for(opening, secret)
    }

    fn vouch_for(&self, opening: Opening, secret: u8) -> Self {
        let link = opening.link_under(self.key.link_ratchet(opening.link_time).key());
        Self::new(Opening { link, ..opening }, secret)
    }

    /// What an intruder can put in its place, without the link key of the run before.
    pub fn impostor(&self) -> Self {
        Self::new(Opening { wrapped_secret: b"intruder".to_vec(), ..self.opening.clone() }, u8::MAX)
    }

    pub fn head(&self) -> Head {
        self.head_under(&self.key)
    }

    pub fn head_under(&self, key: &RunKey) -> Head {
        Head::new(self.opening.chain_id(), self.digest, key)
    }

    pub fn link(&self) -> Link<'_> {
        Link {
            opening: &self.opening,
            digest: self.digest,
            run_key: Some(&self.key),
            has_records: true,
            is_in_bundle: false,
        }
    }

    pub fn empty(&self) -> Link<'_> {
        Link { has_records: false, ..self.link() }
    }
}

/// Asks the rules what `chain.rs` asks them about an agent's folder.
pub fn check(mut links: Vec<Link>, heads: &[Head]) -> Vec<(Verdict, Kind)> {
    links.sort_by_key(|link| (link.opening.run, link.digest));
    let (count, chain) = (links.len(), Chain::new(links));
    let started: Vec<usize> = (0..count).filter(|position| !chain.is_aborted(*position, heads)).collect();
    let findings = started.iter().filter_map(|position| chain.check_link(*position, heads));
    let is_head_bad = chain.head_problem(heads, started[started.len() - 1]).is_some();
    findings
        .map(|finding| (finding.verdict, finding.kind))
        .chain(is_head_bad.then_some((Incomplete, BadHead)))
        .collect()
}

fn three_runs() -> [Run; 3] {
    let one = Run::first(1);
    let two = one.next(2, 10);
    let three = two.next(3, 20);
    [one, two, three]
}

#[test]
fn linked_runs_with_their_head_are_intact() {
    let [one, two, three] = three_runs();
    assert_eq!(check(vec![one.link()], &[one.head()]), []);
    assert_eq!(check(vec![one.link(), two.link(), three.link()], &[three.head()]), []);
}

#[test]
fn an_absent_run_is_tampering_unless_it_is_the_start() {
    let [one, two, three] = three_runs();
    assert_eq!(check(vec![two.link(), three.link()], &[three.head()]), [(Incomplete, MissingStart)]);
    assert_eq!(check(vec![one.link(), three.link()], &[three.head()]), [(Tampered, MissingRun)]);
}

#[test]
fn a_replaced_run_breaks_the_links_on_both_sides() {
    let [one, two, three] = three_runs();
    assert_eq!(check(vec![one.link(), two.impostor().link(), three.link()], &[three.head()]), [(Tampered, BadLink); 2]);
}

#[test]
fn a_right_link_does_not_excuse_a_skipped_number() {
    let [one, two, _] = three_runs();
    let skipping = one.vouch_for(Opening { run: 3, ..two.opening }, 3);
    assert_eq!(check(vec![one.link(), skipping.link()], &[skipping.head()]), [(Tampered, BadLink)]);
}

#[test]
fn a_link_is_unreadable_without_the_key_of_the_run_before() {
    let [one, two, _] = three_runs();
    assert_eq!(
        check(vec![Link { run_key: None, ..one.link() }, two.link()], &[two.head()]),
        [(Incomplete, Unreadable)]
    );
}

#[test]
fn two_successors_with_records_are_a_fork() {
    let [one, two, three] = three_runs();
    let links = check(vec![one.link(), two.link(), one.next(9, 11).link(), three.link()], &[three.head()]);
    assert_eq!(links, [(Incomplete, Fork)]);
}

#[test]
fn an_empty_run_is_passed_over_if_the_link_key_before_it_lived_on() {
    let [one, two, _] = three_runs();
    let aborted = one.next(9, 5);
    assert_eq!(check(vec![one.link(), aborted.empty()], &[one.head()]), []);
    assert_eq!(check(vec![one.link(), aborted.empty(), two.link()], &[two.head()]), []);
}

#[test]
fn an_emptied_run_does_not_pass_for_an_aborted_start() {
    let [one, two, _] = three_runs();
    for head in [two.head(), one.head_under(&two.key)] {
        assert_eq!(check(vec![one.link(), two.empty()], &[head]), [(Incomplete, BadHead)]);
    }
}

#[test]
fn an_empty_run_with_a_wrong_link_is_not_passed_over() {
    let [one, two, _] = three_runs();
    assert!(check(vec![one.link(), two.impostor().empty()], &[one.head()]).contains(&(Tampered, BadLink)));
}

#[test]
fn only_a_genuine_head_of_the_newest_run_vouches_for_the_end() {
    let [one, two, three] = three_runs();
    for (case, heads) in [
        ("absent", vec![]),
        ("older", vec![one.head()]),
        ("of a removed run", vec![three.head()]),
        ("forged", vec![two.head_under(&three.key)]),
        ("of another chain", vec![Run::first(9).head()]),
    ] {
        assert_eq!(check(vec![one.link(), two.link()], &heads), [(Incomplete, BadHead)], "{case}");
    }
}

#[test]
fn a_proven_start_never_goes_back_and_needs_every_link() {
    let [one, two, three] = three_runs();
    let backdated = two.next(9, 4);
    assert_eq!(
        Chain::new(vec![one.link(), two.link(), backdated.link()]).proven_starts(|_| false),
        [0, 10, 10].map(Some)
    );
    assert_eq!(Chain::new(vec![two.link(), three.link()]).proven_starts(|_| false), [None, None]);
    assert_eq!(Chain::new(vec![one.link(), two.impostor().link()]).proven_starts(|_| false), [Some(0), None]);
}
