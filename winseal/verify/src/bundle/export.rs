//! Verifies a period, and says meanwhile which files a bundle of it needs.

use alloc::collections::{BTreeMap, BTreeSet};

use winseal_format::manifest::{STORE_SUBJECT, part_number};
use winseal_format::names::NODE_FILE;
use winseal_format::prelude::*;
use winseal_format::segment::{OPENING_EXTENSION, SegmentHeader};
use winseal_format::{Digest, sha256};

use crate::bundle::Enclosure;
use crate::bundle::extent::{Extents, had_ended, scopes};
use crate::catalog::{Catalog, RunFiles, SegmentCopy};
use crate::ledger::{RunEnd, RunSummary};
use crate::manifests::Manifests;
use crate::period::Period;
use crate::request::Inputs;
use crate::segment::Segment;
use crate::source::{Failure, Location};

/// A file for the bundle.
pub struct Exhibit {
    pub folder: Location,
    /// Whether the folder is the top of a store.
    pub is_store: bool,
    pub name: String,
    pub bytes: Bytes,
}

pub enum Bytes {
    /// So many of the first bytes of the folder's file of that name.
    Start(u64),
    Made(Vec<u8>),
}

/// What the recipient will be able to read of a host.
#[derive(Default)]
pub struct Disclosed {
    pub span: Option<(i64, i64)>,
    pub segments: u64,
    pub records: u64,
    /// Whether one of the segments is unfinished. Its key will also open what is added to it.
    pub may_grow: bool,
}

pub struct Selection<'a> {
    put: &'a mut dyn FnMut(Exhibit) -> Result<(), Failure>,
    pub enclosure: Enclosure,
    /// By name.
    pub hosts: BTreeMap<String, Disclosed>,
    /// The files that the manifests list for the period, and that the recipient gets no key for.
    pub unreadable: Vec<Location>,
    /// Those that the store lacks, or has less of.
    pub lacking: Vec<Location>,
    /// Whether the run at hand, and all before it, had arrived before the period.
    had_ended: bool,
    /// By run, the segments that were put, and whether the run goes on after the period.
    runs: BTreeMap<Digest, (BTreeMap<u64, Vec<SegmentCopy>>, bool)>,
    /// The segments of a run that may turn out to have ended before the period, with their wrapped keys.
    held: Vec<(u64, Vec<Vec<u8>>)>,
}

impl<'a> Selection<'a> {
    pub fn new(put: &'a mut dyn FnMut(Exhibit) -> Result<(), Failure>) -> Self {
        let (enclosure, hosts, unreadable, lacking, runs, held) = Default::default();
        Self { put, enclosure, hosts, unreadable, lacking, had_ended: false, runs, held }
    }

    /// Call it for each run of a chain, in order.
    pub(crate) fn begin_run(&mut self, run: &RunFiles, chain: &[&RunFiles], manifests: &Manifests, period: Period) {
        self.had_ended |= run.digest == chain[0].digest;
        self.had_ended &= run.segments.is_empty() || had_ended(run, manifests, period);
    }

    /// Takes each segment that the verifier reads.
    pub(crate) fn take_segment(
        &mut self,
        (run, index): (&RunFiles, u64),
        segment: &Segment,
        manifests: &Manifests,
        inputs: Inputs,
    ) -> Result<(), Failure> {
        // Anybody can add a run of a matching name to another host's chain.
        if inputs.request.selects(&run.opening.host) {
            self.held.push((index, segment.working_keys.clone()));
        }
        match segment.has_records && self.had_ended {
            true => Ok(()),
            false => self.put_held(run, manifests, inputs),
        }
    }

    pub(crate) fn end_run(
        &mut self,
        run: &RunFiles,
        summary: &RunSummary,
        manifests: &Manifests,
        inputs: Inputs,
    ) -> Result<(), Failure> {
        let is_before = summary.span.is_some_and(|(_, last)| !inputs.request.period.starts_by(last));
        if is_before && !self.runs.contains_key(&run.digest) {
            self.held.clear();
        }
        self.put_held(run, manifests, inputs)?;
        if let Some((segments, goes_on)) = self.runs.get_mut(&run.digest) {
            *goes_on = matches!(summary.end, RunEnd::Later(_));
            let host = self.hosts.entry(run.opening.host.clone()).or_default();
            (host.segments, host.records) = (host.segments + segments.len() as u64, host.records + summary.records);
            host.may_grow |=
                segments.values().flatten().any(|copy| manifests.listed(copy).is_some_and(|it| it.is_pending()));
            host.span = host.span.into_iter().chain(summary.span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        }
        Ok(())
    }

    /// Adds the openings and the manifests, and whatever else the recipient would miss.
    pub(crate) fn finish(
        &mut self,
        chains: &[&[&RunFiles]],
        (catalog, manifests): (&Catalog, &Manifests),
        Inputs { request, source, .. }: Inputs,
    ) -> Result<(), Failure> {
        let (mut extents, mut put_paths) = (Extents::default(), BTreeSet::new());
        for runs in chains {
            let (mut parts, mut go_on) = (Vec::new(), Vec::new());
            for run in *runs {
                let (segments, goes_on) = self.runs.remove(&run.digest).unwrap_or_default();
                put_paths.extend(segments.values().flatten().map(|copy| copy.path.clone()));
                let opening = SegmentHeader::of_opening(&run.opening).encode();
                for folder in &run.folders {
                    let name = format!("{}.{OPENING_EXTENSION}", run.opening.name());
                    self.put_file(&catalog.folders[*folder].path, false, name, Bytes::Made(opening.clone()))?;
                }
                parts.push(run.with_segments(segments));
                go_on.push(goes_on);
            }
            let parts: Vec<&RunFiles> = parts.iter().collect();
            for ((run, scope), goes_on) in parts.iter().zip(scopes(&parts, manifests, request.period)).zip(go_on) {
                extents.add(run, scope, goes_on);
            }
        }
        let subjects: BTreeSet<&String> = manifests.all().map(|(_, kept)| &kept.listing.subject).collect();
        for (_, kept) in manifests.all() {
            let (folder, listing, files) = (&kept.path, &kept.listing, source.files_in(&kept.path)?);
            let is_store = listing.subject == STORE_SUBJECT;
            for (name, listed) in listing.segments.iter().filter(|(name, it)| extents.needs(name, it, request.period)) {
                self.lacking.extend((files.get(name) < Some(&listed.len)).then(|| folder.join(name)));
                if let Some(len) = files.get(name).filter(|_| !put_paths.contains(&folder.join(name))) {
                    self.unreadable.push(folder.join(name));
                    self.put_file(folder, is_store, name.clone(), Bytes::Start(listed.len.min(*len)))?;
                }
            }
            for (name, len) in files.into_iter().filter(|(name, _)| part_number(name).is_some() || name == NODE_FILE) {
                self.put_file(folder, is_store, name, Bytes::Start(len))?;
            }
            // A crash can leave a folder without a manifest. Left out, it would look like a host that was withheld.
            for name in listing.nodes.keys().filter(|name| request.asks_for(name) && !subjects.contains(name)) {
                if source.files_in(&folder.join(name)).is_ok_and(|files| files.len() <= 1) {
                    self.put_file(&folder.join(name), false, NODE_FILE.to_owned(), Bytes::Made(Vec::new()))?;
                }
            }
        }
        Ok(())
    }

    fn put_held(&mut self, run: &RunFiles, manifests: &Manifests, inputs: Inputs) -> Result<(), Failure> {
        for (index, wrapped_keys) in core::mem::take(&mut self.held) {
            for copy in &run.segments[&index] {
                if let len @ 1.. = manifests.signed_len(copy).map_or(copy.bytes, |len| len.min(copy.bytes)) {
                    self.runs.entry(run.digest).or_default().0.entry(index).or_default().push(copy.clone());
                    self.put_file(&copy.path.parent(), false, copy.path.name(), Bytes::Start(len))?;
                }
            }
            for wrapped in wrapped_keys {
                let key = inputs.request.identities.key_of(&wrapped).expect("it has opened a block");
                self.enclosure.keys.insert(hex::encode(sha256(&wrapped)), hex::encode(key));
            }
        }
        Ok(())
    }

    fn put_file(&mut self, folder: &Location, is_store: bool, name: String, bytes: Bytes) -> Result<(), Failure> {
        (self.put)(Exhibit { folder: folder.clone(), is_store, name, bytes })
    }
}
