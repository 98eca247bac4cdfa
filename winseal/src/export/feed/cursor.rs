//! What a feed has printed. It remembers numbers and not a position, since a backlog arrives after later records.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use winseal_common::record::part_count;
use winseal_format::Digest;
use winseal_verify::request::Seen;
use winseal_verify::sink::{Extent, Whole};

use crate::events::Event;
use crate::wire::reading::StoredRun;

const VERSION: u32 = 1;

pub struct Cursor {
    /// As at the first start, since an age would move on while the feed is down.
    pub since: Option<i64>,
    runs: HashMap<Digest, RunCursor>,
    /// The keys of the findings that are not kept with a run.
    pub findings: BTreeSet<String>,
    /// As in [`Stored::finished`], until the store has the last of them.
    unplaced: BTreeMap<String, u64>,
    pub is_saved: bool,
}

/// What `--cursor-file` holds. Runs go by the digests of their openings, in hex.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    winseal_cursor: u32,
    since: Option<i64>,
    runs: BTreeMap<String, RunCursor>,
    findings: BTreeSet<String>,
    /// By the last of them, how many runs in a row were closed and printed to their end.
    #[serde(default)]
    finished: BTreeMap<String, u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunCursor {
    /// By lane, the numbers that were printed or filtered out.
    numbers: BTreeMap<u8, RangeSet<u64>>,
    whole_segments: RangeSet<u64>,
    /// Of those that had several.
    copies: BTreeMap<u64, usize>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub findings: BTreeSet<String>,
    #[serde(skip)]
    bytes: Option<u64>,
    #[serde(skip)]
    is_finished: bool,
    /// By this feed, since it was started.
    #[serde(skip)]
    was_read: bool,
}

impl Cursor {
    /// `since` counts only if the file has no cursor yet.
    pub fn read(path: Option<&Path>, since: Option<i64>) -> Result<Self> {
        let stored = path.map(read_stored).transpose()?.flatten().unwrap_or(Stored { since, ..Stored::default() });
        let runs = stored.runs.into_iter().filter_map(|(name, run)| Some((digest_of(&name)?, run))).collect();
        Ok(Self { since: stored.since, runs, findings: stored.findings, unplaced: stored.finished, is_saved: false })
    }

    /// For the next check, which leaves that out.
    pub fn seen(&mut self, stored: &BTreeMap<Digest, StoredRun>) -> BTreeMap<Digest, Seen> {
        for (last, count) in
            self.unplaced.extract_if(.., |last, _| digest_of(last).is_some_and(|last| stored.contains_key(&last)))
        {
            let line = std::iter::successors(digest_of(&last), |run| Some(stored.get(run)?.predecessor));
            for (digest, run) in line.take(count as usize).map_while(|digest| Some((digest, stored.get(&digest)?))) {
                let whole_segments = (run.segments > 0).then_some(0..run.segments).into_iter().collect();
                self.runs.insert(digest, RunCursor { whole_segments, is_finished: true, ..RunCursor::default() });
            }
        }
        let seen = |run: &RunCursor| Seen {
            whole_segments: run.whole_segments.clone(),
            copies: run.copies.clone(),
            bytes: run.bytes,
        };
        self.runs.iter().map(|(digest, run)| (*digest, seen(run))).collect()
    }

    pub fn run(&mut self, digest: &Digest) -> &mut RunCursor {
        self.runs.entry(*digest).or_default()
    }

    /// A run that had finished is read again only if it has gained a rival. Then repeats are better than a gap.
    pub fn begin_reading(&mut self, digest: &Digest) {
        let run = self.run(digest);
        (run.is_finished, run.was_read) = (false, true);
    }

    #[inline]
    pub fn has(&self, run: &Digest, event: &Event) -> bool {
        let numbers = self.runs.get(run).and_then(|run| run.numbers.get(&event.header.lane));
        numbers.is_some_and(|numbers| numbers.contains(&{ event.header.seq }))
    }

    pub fn add(&mut self, run: &Digest, Event { header, body_bytes, .. }: &Event) {
        let numbers = header.seq..header.seq + part_count(*body_bytes) as u64;
        self.run(run).numbers.entry(header.lane).or_default().insert(numbers);
        self.is_saved = false;
    }

    /// Call it once the findings about that much of the run are out.
    pub fn settle(&mut self, run: &Digest, extent: &Extent) {
        let known = self.run(run);
        for Whole { index, copies, .. } in &extent.whole_segments {
            known.whole_segments.extend(index.checked_add(1).map(|end| *index..end));
            known.copies.extend((*copies > 1).then_some((*index, *copies)));
        }
        known.bytes = (!extent.goes_on).then_some(extent.bytes);
        let is_unbroken = |set: &RangeSet<u64>| set.len() == 1 && set.contains(&0);
        known.is_finished = extent.is_closed
            && known.copies.is_empty()
            && known.numbers.values().chain([&known.whole_segments]).all(is_unbroken);
        self.is_saved = false;
    }

    /// Finished runs are only counted, and those whose segments are gone are left out, so it follows the live ones.
    pub fn encode(&self, stored: &BTreeMap<Digest, StoredRun>) -> serde_json::Result<Vec<u8>> {
        let is_finished = |digest: &Digest| {
            let whole = |run: &RunCursor, count: u64| count == 0 || run.whole_segments.contains(&(count - 1));
            self.runs
                .get(digest)
                .zip(stored.get(digest))
                .is_some_and(|(run, it)| run.is_finished && whole(run, it.segments))
        };
        let finished: BTreeSet<Digest> = stored.keys().copied().filter(is_finished).collect();
        let followed: BTreeSet<Digest> = finished.iter().map(|digest| stored[digest].predecessor).collect();
        let length = |last: Digest| {
            let line = std::iter::successors(Some(last), |run| Some(stored.get(run)?.predecessor));
            line.take_while(|run| finished.contains(run)).count() as u64
        };
        let lasts = finished.difference(&followed).map(|last| (hex::encode(last), length(*last)));
        let is_kept = |digest: &Digest| stored.is_empty() || stored.get(digest).is_some_and(|run| run.segments > 0);
        let runs =
            self.runs.iter().filter(|(digest, run)| (run.was_read || is_kept(digest)) && !finished.contains(*digest));
        serde_json::to_vec(&Stored {
            winseal_cursor: VERSION,
            since: self.since,
            runs: runs.map(|(digest, run)| (hex::encode(digest), run.clone())).collect(),
            findings: self.findings.clone(),
            finished: lasts.chain(self.unplaced.clone()).collect(),
        })
    }
}

fn digest_of(name: &str) -> Option<Digest> {
    hex::decode(name).ok()?.try_into().ok()
}

fn read_stored(path: &Path) -> Result<Option<Stored>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if bytes.trim_ascii().is_empty() {
        return Ok(None);
    }
    let wrong =
        || format!("{} is not a cursor of this winseal, and would be overwritten; choose another path", path.display());
    let stored: Stored = serde_json::from_slice(&bytes).ok().with_context(wrong)?;
    ensure!(stored.winseal_cursor == VERSION, wrong());
    Ok(Some(stored))
}
