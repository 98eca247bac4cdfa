//! Random honest histories, each left alone or put through one accident or forgery.
//!
//! A seed picks a run, a chain or a manifest. What is expected follows from what was done to it, never from
//! the rules. `WINSEAL_TEST_SEEDS` sets the number of seeds.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use winseal_format::manifest::Entry;
use winseal_format::note::{Close, Note};
use winseal_format::opening::Opening;

use super::chains::{self, Run};
use super::manifests::{self, Part};
use super::runs::{self, Record, event, note};
use crate::finding::Verdict::{self, Incomplete, Intact, Tampered};

const DEFAULT_SEEDS: u64 = 3000;
/// Link keys and signatures are too slow to make for each seed.
const HISTORIES: u8 = 48;

#[test]
fn honest_histories_are_intact_accidents_are_not_tampering_and_forgeries_show() {
    let seeds = std::env::var("WINSEAL_TEST_SEEDS")
        .map_or(DEFAULT_SEEDS, |seeds| seeds.parse().expect("WINSEAL_TEST_SEEDS is a number"));
    let rng = &mut Rng::with_seed(0);
    let chains: Vec<_> = (0..HISTORIES).map(|_| honest_chain(rng)).collect();
    let manifests: Vec<_> = (0..HISTORIES).map(|history| honest_manifest(rng, history)).collect();
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        // Caught so that a panic within the rules names its seed too.
        let outcome = catch_unwind(AssertUnwindSafe(|| match rng.u8(..4) {
            0 => try_chain(&chains[rng.usize(..chains.len())], rng),
            1 => try_manifest(&manifests, rng),
            _ => try_run(rng),
        }));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

fn worst(verdicts: impl Iterator<Item = Verdict>) -> Verdict {
    verdicts.max().unwrap_or(Intact)
}

/// An agent's disk.
struct Disk {
    stored: Vec<Record>,
    /// Each number of records that was once the synced start of `stored`.
    syncs: Vec<usize>,
    /// By lane: the next number, and the lowest that is not synced.
    next: Vec<u64>,
    durable: Vec<u64>,
}

impl Disk {
    fn take_number(&mut self, lane: u8) -> u64 {
        self.next[usize::from(lane)] += 1;
        self.next[usize::from(lane)] - 1
    }

    /// Call it only when every number taken is stored.
    fn sync(&mut self) {
        self.syncs.push(self.stored.len());
        self.durable.clone_from(&self.next);
    }

    /// Events overtake each other, and later ones a heartbeat, but a heartbeat overtakes no lower number.
    fn store_a_second(&mut self, lanes: u8, rng: &mut Rng) {
        let (mut early, mut late) = (Vec::new(), Vec::new());
        for lane in 0..lanes {
            early.extend((0..rng.u8(..6)).map(|_| event(self.take_number(lane)).in_lane(lane)));
            late.push(note(self.take_number(lane), Note::heartbeat(lane, &self.durable, 0)).in_lane(lane));
            for _ in 0..rng.u8(..4) {
                let batch = if rng.bool() { &mut early } else { &mut late };
                batch.push(event(self.take_number(lane)).in_lane(lane));
            }
        }
        for mut batch in [early, late] {
            rng.shuffle(&mut batch);
            self.stored.append(&mut batch);
        }
    }
}

fn honest_run(lanes: u8, rng: &mut Rng) -> Disk {
    let zeros = vec![0; lanes.into()];
    let mut disk = Disk { stored: Vec::new(), syncs: vec![0], next: zeros.clone(), durable: zeros };
    for _ in 0..rng.u8(1..8) {
        disk.store_a_second(lanes, rng);
        if rng.bool() {
            disk.sync();
        }
    }
    disk.sync();
    for lane in (0..lanes).rev() {
        let others = if lane == 0 && lanes > 1 { disk.durable.clone() } else { Vec::new() };
        let close = note(disk.take_number(lane), Note::Close(Close { lanes: others, ..Close::default() }));
        disk.stored.push(close.in_lane(lane));
    }
    disk
}

fn try_run(rng: &mut Rng) {
    let lanes = rng.u8(1..=3);
    let Disk { mut stored, syncs, next, .. } = honest_run(lanes, rng);
    let at = rng.usize(..stored.len());
    let (deed, expected) = match rng.u8(..7) {
        0 => ("nothing", Intact),
        1 => {
            stored.truncate(at);
            ("a crash", Incomplete)
        }
        2 => {
            let synced = syncs.into_iter().rfind(|synced| *synced <= at).unwrap();
            stored.truncate(at);
            let unsynced = stored.split_off(synced);
            stored.extend(unsynced.into_iter().filter(|_| rng.bool()));
            ("a crash that keeps some of the unsynced tail", Incomplete)
        }
        3 => match stored.remove(at).note {
            Some(Note::Close(_)) => ("remove a close", Incomplete),
            _ => ("remove a record", Tampered),
        },
        4 => {
            stored.insert(rng.usize(..=stored.len()), stored[at].clone());
            ("replay a record", Tampered)
        }
        5 => {
            let lane = rng.u8(..lanes);
            let seq = next[usize::from(lane)] + rng.u64(..3);
            let record = if rng.bool() { event(seq) } else { note(seq, Note::Close(Close::default())) };
            stored.push(record.in_lane(lane));
            ("append after the close", Tampered)
        }
        _ => {
            let Record { lane, seq, .. } = stored.remove(at);
            stored.truncate(rng.usize(..stored.len()));
            let is_sealed_durable = stored.iter().any(|record| match &record.note {
                Some(Note::Heartbeat { durable, .. }) if record.lane == lane => seq < *durable,
                Some(Note::Heartbeat { lanes, .. }) => lanes.get(usize::from(lane)).is_some_and(|mark| seq < *mark),
                Some(Note::Close(_)) => record.lane == lane,
                _ => false,
            });
            ("remove a record and feign a crash", if is_sealed_durable { Tampered } else { Incomplete })
        }
    };
    let found = runs::check_lanes(lanes.into(), &stored);
    assert_eq!(worst(found.iter().map(|finding| finding.0)), expected, "{deed}: {found:?} in {stored:?}");
}

/// A run, and a successor of it that died at its start.
struct Step {
    run: Run,
    aborted: Run,
}

fn honest_chain(rng: &mut Rng) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for time in 0..rng.u64(2..=5) {
        let secret = rng.u8(..100);
        let run = steps.last().map_or_else(|| Run::first(secret), |before| before.run.next(secret, time));
        steps.push(Step { aborted: run.next(secret + 100, time), run });
    }
    steps
}

fn try_chain(steps: &[Step], rng: &mut Rng) {
    let (last, at) = (steps.len() - 1, rng.usize(..steps.len()));
    let (older, newest) = (rng.usize(..last), &steps[last].run);
    let (impostor, swapped);
    let mut links: Vec<_> = steps.iter().map(|step| step.run.link()).collect();
    let mut head = newest.head();
    let (deed, expected) = match rng.u8(..9) {
        0 => ("nothing", Intact),
        1 => {
            let aborted = steps.iter().enumerate().filter(|(position, _)| *position == at || rng.bool());
            links.extend(aborted.map(|(_, step)| step.aborted.empty()));
            ("aborted starts", Intact)
        }
        2 => {
            links[last].has_records = false;
            ("a crash before the first record", Incomplete)
        }
        3 => {
            links.remove(older);
            ("remove a run", if older == 0 { Incomplete } else { Tampered })
        }
        4 => {
            impostor = steps[at].run.impostor();
            links[at] = impostor.link();
            if at == last {
                head = impostor.head();
            }
            ("replace a run", Tampered)
        }
        5 => {
            // Runs are sorted by number, so only new numbers reorder them.
            let pair = [older, rng.usize(older + 1..=last)];
            swapped = [0, 1].map(|side| {
                let run = steps[pair[1 - side]].run.opening.run;
                Run::new(Opening { run, ..steps[pair[side]].run.opening.clone() }, u8::MAX)
            });
            (links[pair[0]], links[pair[1]]) = (swapped[0].link(), swapped[1].link());
            // The verdict depends on the pair, since a run numbered 1 needs no link.
            let found = chains::check(links, &[head]);
            return assert!(!found.is_empty(), "reorder runs {pair:?}: no finding");
        }
        6 => {
            links.truncate(older + 1);
            if rng.bool() {
                head = steps[older].run.head_under(&newest.key);
            }
            ("drop the newest runs", Incomplete)
        }
        7 => {
            links[last].has_records = false;
            head = steps[last - 1].run.head_under(&newest.key);
            ("empty the newest run and feign an aborted start", Incomplete)
        }
        _ => {
            let field = [&mut head.chain, &mut head.opening, &mut head.proof].into_iter().nth(rng.usize(..3)).unwrap();
            field[rng.usize(..32)] ^= 1 << rng.u8(..8);
            ("forge the head", Incomplete)
        }
    };
    let found = chains::check(links, &[head]);
    assert_eq!(worst(found.iter().map(|finding| finding.0)), expected, "{deed}: {found:?}");
}

fn honest_manifest(rng: &mut Rng, history: u8) -> Vec<Part> {
    let sizes: Vec<usize> = (0..rng.u8(1..=3)).map(|_| rng.usize(2..=5)).collect();
    let rotation = rng.usize(..30);
    manifests::write("web", &sizes, |index| {
        // No two records of any histories are alike, so a splice always changes something.
        let (name, len) = (["a", "b", "c"][rng.usize(..3)], u64::from(history) << 8 | index as u64);
        let entries = [
            Entry::Owed { name, len },
            Entry::Arrived { name, len, at: rng.i64(..), digest: None },
            Entry::Whole { name, len, digest: [history; 32] },
        ];
        (u8::from(index >= rotation), entries[rng.usize(..entries.len())])
    })
}

fn try_manifest(histories: &[Vec<Part>], rng: &mut Rng) {
    let history = rng.usize(..histories.len());
    let mut parts = histories[history].clone();
    let (part, last_part) = (rng.usize(..parts.len()), parts.len() - 1);
    let records = &mut parts[part].records;
    // Never the very last record: without a checkpoint, a manifest cut short is an earlier honest one.
    let at = rng.usize(..records.len() - usize::from(part == last_part));
    let (deed, is_forgery) = match rng.u8(..7) {
        0 => ("nothing", false),
        1 => {
            // Any later part goes on from the last sound record.
            let mut torn = if part == last_part { records.pop().unwrap() } else { records[1].clone() };
            let (len, written) = (torn.len(), rng.usize(..torn.len()));
            let is_padded = rng.bool() && torn[written..].iter().any(|byte| *byte != 0);
            torn.truncate(written);
            torn.resize(if is_padded { len } else { written }, 0);
            records.push(torn);
            ("a torn write", false)
        }
        2 | 3 => {
            // In the last part, a raised length passes for a torn write. A unit test pins that.
            let length_bytes = if part == last_part && at > 0 { 4 } else { 0 };
            let byte = rng.usize(length_bytes..records[at].len());
            records[at][byte] ^= 1 << rng.u8(..8);
            ("flip a bit", true)
        }
        4 if part < last_part && rng.bool() => {
            parts.remove(part);
            ("drop a part", true)
        }
        4 => {
            records.remove(at);
            ("drop a record", true)
        }
        _ => {
            let other = &histories[(history + rng.usize(1..histories.len())) % histories.len()];
            let foreign = rng.choice(&other[part.min(other.len() - 1)].records).unwrap().clone();
            records.splice(at..at + rng.usize(..2), [foreign]);
            ("splice in a record of another manifest", true)
        }
    };
    let flaws = manifests::flaws(&parts);
    assert_eq!(!flaws.is_empty(), is_forgery, "{deed}, part {part}: {flaws:?}");
}
