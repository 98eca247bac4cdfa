//! Which segments the index has, what their files were like, and what was found in them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use winseal_format::Digest;
use winseal_verify::finding::{Kind, Verdict};
use winseal_verify::report::{FindingReport, Report};
use winseal_verify::request::Seen;
use winseal_verify::sink::{Extent, RunIdentity};
use winseal_verify::source::{Location, Source, Stretch, USUAL_HEADER_BYTES, read_header};

use crate::events::index::terms::Part;
use crate::events::read::unboxed;
use crate::places::Places;

/// By the digests of their openings, in hex.
pub type Runs = BTreeMap<String, Run>;

#[derive(Default, Serialize, Deserialize)]
pub struct Run {
    pub chain: String,
    number: u64,
    earlier_runs: usize,
    /// Whether its last events are not in the index yet.
    pub lacks_its_end: bool,
    pub segments: BTreeMap<u64, Segment>,
    /// The size of its files, if it had stopped growing.
    bytes: Option<u64>,
    pub findings: Vec<FindingReport>,
    /// The segment that was read last, and by lane a number above the events that were taken.
    pub taken: Option<(u64, Vec<u64>)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Segment {
    /// Names its parts in the store. Each writing takes a new one, so that no older part can stand in.
    pub stamp: Option<u64>,
    pub span: Option<(i64, i64)>,
    pub copies: Vec<Copy>,
    pub is_whole: bool,
}

/// Nobody can change a file without changing this, short of setting the clock back.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copy {
    inode: u64,
    changed: (i64, i64),
    pub bytes: u64,
    is_ended: bool,
}

/// The files as they are now, by run.
pub struct Survey(BTreeMap<String, Surveyed>);

#[derive(Default)]
struct Surveyed {
    chain: String,
    number: u64,
    /// How many runs of its chain, or openings of such, have a lower number.
    earlier_runs: usize,
    segments: BTreeMap<u64, Vec<Copy>>,
}

impl Survey {
    pub fn take(places: &Places, paths: &[Location]) -> Result<Self> {
        let (mut runs, folders) = (BTreeMap::<String, Surveyed>::new(), places.folders(paths).map_err(unboxed)?);
        let files = folders.iter().flat_map(|folder| folder.segments.iter().chain(&folder.openings));
        places.expect(&mut files.map(|file| Stretch::start_of(file, USUAL_HEADER_BYTES)));
        for folder in &folders {
            for (position, path) in folder.segments.iter().chain(&folder.openings).enumerate() {
                let (is_ended, (inode, seconds, nanoseconds)) = (places.is_ended(path), places.version(path));
                let header = read_header(|most| places.read_start(path, most));
                let (Some(bytes), Ok(Ok(header))) = (places.size(path), header) else { continue };
                let run = runs.entry(hex::encode(header.opening.digest())).or_default();
                (run.chain, run.number) = (hex::encode(header.opening.chain_id()), header.opening.run);
                if position < folder.segments.len() {
                    let changed = (seconds, nanoseconds);
                    run.segments.entry(header.index).or_default().push(Copy { inode, changed, bytes, is_ended });
                }
            }
        }
        let mut places: Vec<(String, u64)> = runs.values().map(|run| (run.chain.clone(), run.number)).collect();
        places.sort_unstable();
        let below = |chain: &String, number| places.partition_point(|place| (&place.0, place.1) < (chain, number));
        runs.values_mut().for_each(|run| run.earlier_runs = below(&run.chain, run.number) - below(&run.chain, 0));
        Ok(Self(runs))
    }

    fn copies(&self, run: &str, index: u64) -> &[Copy] {
        self.0.get(run).and_then(|run| run.segments.get(&index)).map_or(&[], Vec::as_slice)
    }

    /// The chains in which a file has changed other than by growing, or an earlier run has come or gone.
    pub fn changed_chains(&self, runs: &Runs) -> BTreeSet<String> {
        let has_grown =
            |(old, new): (&Copy, &Copy)| old == new || !old.is_ended && old.inode == new.inode && old.bytes < new.bytes;
        let has_changed = |name: &str, (index, known): (&u64, &Segment)| {
            let now = self.copies(name, *index);
            !now.is_empty()
                && !known.copies.is_empty()
                && (now.len() != known.copies.len() || !known.copies.iter().zip(now).all(has_grown))
        };
        let changed = runs.iter().filter(|(name, run)| {
            self.0.get(*name).is_some_and(|now| now.earlier_runs != run.earlier_runs)
                || run.segments.iter().any(|segment| has_changed(name, segment))
        });
        changed.map(|(_, run)| run.chain.clone()).collect()
    }

    /// Takes out the segments that a signed prune has removed. Returns them, and the chains that lack others.
    pub fn take_absent(&self, runs: &mut Runs, report: &Report) -> (Vec<Segment>, BTreeSet<String>) {
        let (mut pruned, mut chains) = (Vec::new(), BTreeSet::new());
        for (name, run) in runs.iter_mut() {
            let host = report.hosts.iter().find(|host| host.chain == run.chain);
            let kept_from = host.and_then(|host| host.pruned.as_ref()).map(|it| (it.before_run, it.before_segment));
            let absent = run
                .segments
                .extract_if(.., |index, known| !known.copies.is_empty() && self.copies(name, *index).is_empty());
            for (index, segment) in absent {
                chains.extend((kept_from <= Some((run.number, index))).then(|| run.chain.clone()));
                run.bytes = None;
                pruned.push(segment);
            }
        }
        runs.retain(|_, run| !run.segments.is_empty());
        (pruned, chains)
    }
}

impl Segment {
    pub fn name_of(&self, part: Part) -> Option<Vec<u8>> {
        Some([&self.stamp?.to_be_bytes()[..], &[part as u8]].concat())
    }
}

impl Run {
    /// `None` if it must be checked from its start, since what it lacked may have come.
    pub fn seen(&self) -> Option<Seen> {
        let may_clear = |finding: &FindingReport| matches!(finding.kind, Kind::Backlog | Kind::Fork);
        let has_hole = self.findings.iter().any(|finding| finding.kind == Kind::Missing);
        let whole = || self.segments.iter().filter(|(_, segment)| segment.is_whole && !has_hole);
        (!self.findings.iter().any(may_clear)).then(|| Seen {
            whole_segments: whole().filter_map(|(index, _)| Some(*index..index.checked_add(1)?)).collect(),
            copies: whole().map(|(index, segment)| (*index, segment.copies.len())).collect(),
            bytes: self.bytes,
        })
    }

    /// Takes what a check has read of it, from the segment on whose lanes began at `start`.
    pub fn update(&mut self, (run, extent, start): &(RunIdentity, Extent, Vec<u64>), survey: &Survey, report: &Report) {
        let name = hex::encode(run.digest);
        let Some(Surveyed { chain, earlier_runs, segments, .. }) = survey.0.get(&name) else { return };
        // In a stale copy, records that are still on their way have left holes.
        let is_stale = !extent.goes_on && !extent.is_closed;
        self.taken.take_if(|_| is_stale);
        let (was_seen, is_from_start) = (self.seen().is_some(), start.iter().all(|number| *number == 0));
        let is_last = |index: &u64| segments.keys().next_back() == Some(index);
        for (index, copies) in segments {
            let is_whole =
                extent.whole_segments.iter().any(|whole| (whole.index, whole.copies) == (*index, copies.len()));
            let known = self.segments.entry(*index).or_default();
            // One that ended after the survey is read once more.
            known.is_whole |= is_whole && copies.iter().all(|copy| copy.is_ended) && !(is_stale && is_last(index));
            known.copies.clone_from(copies);
        }
        let surveyed: u64 = segments.values().flatten().map(|copy| copy.bytes).sum();
        (self.chain, self.number, self.earlier_runs) = (chain.clone(), run.run, *earlier_runs);
        self.lacks_its_end = extent.keeps_some_back;
        self.bytes = (!extent.goes_on && extent.bytes == surveyed).then_some(surveyed);

        let is_before = |finding: &FindingReport| {
            let start = start.get(usize::from(finding.lane.unwrap_or(0)));
            finding.first_seq.zip(start).map_or(finding.kind == Kind::Damaged, |(first, start)| first < *start)
        };
        let stands = |finding: &FindingReport| {
            finding.verdict == Verdict::Tampered || is_before(finding) && finding.kind != Kind::Unclosed
        };
        let is_own = |finding: &&FindingReport| {
            (finding.host.as_ref(), finding.run) == (Some(&run.host), Some(run.run)) && !finding.kind.needs_no_records()
        };
        let found: Vec<FindingReport> = report.findings.iter().filter(is_own).cloned().collect();
        let is_found_again = |old: &FindingReport| found.iter().any(|new| new.id == old.id);
        self.findings.retain(|old| was_seen && !is_from_start && stands(old) && !is_found_again(old));
        self.findings.extend(found);
    }
}

pub fn digest_of(name: &str) -> Option<Digest> {
    hex::decode(name).ok()?.try_into().ok()
}
