//! Holds a store against its signed manifests and a checkpoint, with no key that reads it.
//!
//! It says nothing of the records, so it gives no verdict.

use alloc::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use winseal_format::checkpoint::Checkpoint;
use winseal_format::manifest::{Cursor, Rest, STORE_SUBJECT, part_name, part_number};
use winseal_format::names::host_of;
use winseal_format::prelude::*;
use winseal_format::segment::MAX_SEGMENT_BYTES;
use winseal_format::sha256;
use winseal_format::text::rfc3339;

use crate::catalog::Catalog;
use crate::finding::{Finding, Kind, Verdict};
use crate::logs::Error;
use crate::manifests::{Manifest, Manifests};
use crate::report::{FindingReport, Pruning, Report};
use crate::request::{Inputs, Request};
use crate::source::{Failure, Location, Source, Stretch, Version};
use crate::wording;
use crate::workers::OneThread;

/// Keeps what it has read, so that the next look reads only what is new.
#[derive(Default)]
pub struct Witness {
    /// Whether it also reads the segments that the checkpoint covers.
    pub is_thorough: bool,
    /// By folder, those that were sound.
    manifests: BTreeMap<Location, Known>,
    /// How each segment's file was when its digest was right. `None` while it grows.
    segments: BTreeMap<Location, Option<Version>>,
}

struct Known {
    manifest: Manifest,
    parts: Parts,
    /// Whether its last part was read in pieces, so that a change to an earlier piece would not have shown.
    was_read_in_pieces: bool,
}

/// By number, each one's length and version.
type Parts = BTreeMap<u64, (u64, Version)>;

/// The field names are those of `witness --json`.
#[derive(Serialize)]
pub struct Testimony {
    pub result: Outcome,
    pub manifests: u64,
    pub segments: u64,
    /// Of segments, to check their digests.
    pub bytes_read: u64,
    pub findings: Vec<FindingReport>,
    /// Those that the checkpoint had not seen.
    pub prunes: Vec<Prune>,
    /// The one to keep. It has the old line for each manifest that is in doubt.
    #[serde(skip)]
    pub checkpoint: Checkpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Agrees,
    Disagrees,
    Undecided,
}

#[derive(Serialize)]
pub struct Prune {
    pub host: String,
    pub time: String,
    /// How far each of its chains is pruned now.
    pub chains: Vec<Pruning>,
}

impl Witness {
    /// The files of `source` must be at least as new as its manifests.
    pub fn look(&mut self, request: &Request, source: &dyn Source) -> Result<Testimony, Error> {
        let inputs = Inputs { request, source, workers: &OneThread };
        match self.look_once(inputs, false) {
            Ok(testimony) if testimony.findings.is_empty() => Ok(testimony),
            // Only a manifest that is read from its start shows what is wrong, and a prune may have been under way.
            first => {
                let second = self.look_once(inputs, true)?;
                Ok(Testimony { bytes_read: second.bytes_read + first.map_or(0, |it| it.bytes_read), ..second })
            }
        }
    }

    fn look_once(&mut self, inputs: Inputs, with_openings: bool) -> Result<Testimony, Error> {
        let Inputs { request, source, .. } = inputs;
        let catalog = Catalog::without_segments(source, request, with_openings)?;
        let mut parts = BTreeMap::new();
        for folder in catalog.folders.iter().filter(|folder| folder.has_manifest) {
            parts.insert(&folder.path, parts_of(source, &folder.path)?);
        }
        let (mut earlier, mut in_pieces) = (BTreeMap::new(), BTreeSet::new());
        for (path, known) in core::mem::take(&mut self.manifests) {
            let Some(now) = parts.get(&path).filter(|now| has_only_grown(&known.parts, now)) else { continue };
            // Once a part has ended or stands still, it is read again whole.
            let (has_ended, has_grown) = (now.len() > known.parts.len(), *now != known.parts);
            if (has_ended || known.was_read_in_pieces && !has_grown) && !still_has_its_end(source, &known.manifest)? {
                continue;
            }
            in_pieces.extend((has_grown && !has_ended).then(|| path.clone()));
            earlier.insert(path, known.manifest);
        }
        let is_selected = |folder: usize| request.asks_for(&catalog.folders[folder].path.name());
        let mut manifests = Manifests::examine_after(earlier, &catalog, inputs, None, is_selected)?;

        let mut findings = core::mem::take(&mut manifests.findings);
        findings.retain(|(_, finding)| finding.kind != Kind::Backlog);
        // `verify` lets its user name only some hosts' folders. Here the store's layout must not choose that.
        let has_store = manifests.all().any(|(_, kept)| kept.listing.subject == STORE_SUBJECT);
        if !has_store
            && request.checkpoint.of(STORE_SUBJECT).count() > 0
            && findings.iter().all(|(_, it)| it.kind != Kind::RolledBack)
        {
            let message = wording::rolled_back(wording::the_store());
            findings.push((None, Finding::new(Verdict::Tampered, Kind::RolledBack, message)));
        }
        let bytes_read = self.check_digests(&manifests, source, &mut findings)?;
        let mut report = Report::default();
        for (folder, finding) in &findings {
            report.add_to_host(folder.and_then(|folder| host_of(manifests.subject(folder)?)), finding.clone());
        }
        let trusted = || manifests.all().map(|(_, kept)| kept).filter(|kept| kept.is_trusted);
        let result = match report.verdict {
            Verdict::Tampered => Outcome::Disagrees,
            _ if trusted().count() == 0 => return Err(Error::NothingChecked(why_nothing_was_checked(&report))),
            Verdict::Incomplete => Outcome::Undecided,
            _ => Outcome::Agrees,
        };
        let prunes = trusted().filter_map(|Manifest { listing, checked_to, .. }| {
            let time = rfc3339(listing.last_pruned.filter(|moment| moment.mark > *checked_to)?.time);
            let chains = listing.retention.values().map(Pruning::from).collect();
            Some(Prune { host: host_of(&listing.subject)?.to_owned(), time, chains })
        });
        let segments = trusted().flat_map(|kept| kept.listing.segments.values());
        let testimony = Testimony {
            result,
            manifests: trusted().count() as u64,
            segments: segments.filter(|listed| listed.len > 0 && !listed.is_pruned).count() as u64,
            bytes_read,
            prunes: prunes.collect(),
            checkpoint: next_checkpoint(&manifests, &findings, &request.checkpoint),
            findings: report.findings,
        };
        let doubted: BTreeSet<usize> = findings.iter().filter_map(|(folder, _)| *folder).collect();
        for (_, manifest) in manifests.into_all().filter(|(position, _)| !doubted.contains(position)) {
            let (parts, was_read_in_pieces) =
                (parts.remove(&manifest.path).unwrap_or_default(), in_pieces.contains(&manifest.path));
            self.manifests.insert(manifest.path.clone(), Known { manifest, parts, was_read_in_pieces });
        }
        Ok(testimony)
    }

    /// Returns how many bytes that took.
    fn check_digests(
        &mut self,
        manifests: &Manifests,
        source: &dyn Source,
        findings: &mut Vec<(Option<usize>, Finding)>,
    ) -> Result<u64, Failure> {
        let (before, mut due) = (core::mem::take(&mut self.segments), Vec::new());
        for (folder, kept) in manifests.all().filter(|(_, kept)| kept.is_trusted) {
            for (name, listed) in kept.listing.segments.iter().filter(|(_, listed)| !listed.is_pruned) {
                let file = kept.path.join(name);
                let Some(digest) = listed.signed_digest().filter(|_| source.size(&file) >= Some(listed.len)) else {
                    self.segments.insert(file, None);
                    continue;
                };
                let (version, is_covered) = (source.version(&file), listed.last.mark <= kept.checked_to);
                // An earlier process has read it, unless the file has changed since the server signed for it.
                let changed = version.1.saturating_mul(1_000_000_000).saturating_add(version.2);
                let is_as_it_was = is_covered && changed <= listed.last.time;
                let was_checked = before.get(&file).map_or(is_as_it_was, |known| *known == Some(version));
                self.segments.insert(file.clone(), was_checked.then_some(version));
                if self.is_thorough || !was_checked && (is_covered || listed.digest.is_some()) {
                    due.push((folder, Stretch::start_of(&file, MAX_SEGMENT_BYTES.min(listed.len as usize)), digest));
                }
            }
        }
        source.expect(&mut due.iter().map(|(_, stretch, _)| stretch.clone()));
        let mut bytes_read = 0;
        for (folder, stretch, digest) in due {
            let bytes = source.read(&stretch)?;
            let is_right = sha256(&bytes) == digest || bytes.len() == MAX_SEGMENT_BYTES;
            bytes_read += bytes.len() as u64;
            if !is_right {
                let message = wording::not_as_received(&stretch.file);
                findings.push((Some(folder), Finding::new(Verdict::Tampered, Kind::Altered, message)));
            }
            self.segments.insert(stretch.file.clone(), is_right.then(|| source.version(&stretch.file)));
        }
        Ok(bytes_read)
    }
}

fn parts_of(source: &dyn Source, folder: &Location) -> Result<Parts, Failure> {
    let part = |(name, len): (String, u64)| Some((part_number(&name)?, (len, source.version(&folder.join(&name)))));
    Ok(source.files_in(folder)?.into_iter().filter_map(part).collect())
}

fn still_has_its_end(source: &dyn Source, Manifest { path, listing, .. }: &Manifest) -> Result<bool, Failure> {
    let Cursor { mark, hash, .. } = listing.end;
    let start = Stretch::start_of(&path.join(&part_name(mark.part)), mark.offset as usize);
    let mut cursor = Cursor::start_of(mark.part);
    Ok(cursor.read(&source.read(&start)?, |_, _, _| {}) == Rest::Nothing && (cursor.mark, cursor.hash) == (mark, hash))
}

fn has_only_grown(before: &Parts, now: &Parts) -> bool {
    let last = before.keys().next_back();
    before.keys().next() == now.keys().next()
        && before
            .iter()
            .all(|(number, old)| now.get(number).is_some_and(|new| new == old || Some(number) == last && new.0 > old.0))
}

/// A line that covered a file which is absent would make a copy that is merely old look tampered with.
fn next_checkpoint(manifests: &Manifests, findings: &[(Option<usize>, Finding)], old: &Checkpoint) -> Checkpoint {
    let absences = findings.iter().filter(|(_, finding)| finding.kind == Kind::Vanished);
    let held: BTreeSet<&str> = absences
        .map(|(folder, _)| folder.and_then(|folder| manifests.subject(folder)).unwrap_or(STORE_SUBJECT))
        .collect();
    let mut next = manifests.checkpoint.clone();
    next.0.retain(|point| !held.contains(&*point.subject));
    let untrusted = manifests.all().filter(|(_, kept)| !kept.is_trusted).map(|(_, kept)| &*kept.listing.subject);
    let kept: Vec<_> = held.into_iter().chain(untrusted).flat_map(|subject| old.of(subject)).cloned().collect();
    next.0.extend(kept);
    next
}

fn why_nothing_was_checked(report: &Report) -> String {
    match report.findings.first() {
        Some(finding) => format!("no manifest is signed by --server-key: {}", finding.message),
        None => "there is no manifest; name the --dir of `winseal serve` or `winseal receive`".to_owned(),
    }
}
