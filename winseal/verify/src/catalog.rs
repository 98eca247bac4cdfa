//! Sorts the files of a log into chains, runs and segments, by their headers.

use alloc::collections::{BTreeMap, BTreeSet};

use winseal_format::frame::ends_with_end_mark;
use winseal_format::opening::Opening;
use winseal_format::prelude::*;
use winseal_format::ratchet::RunKey;
use winseal_format::segment::{HeaderError, MAX_SEGMENT_BYTES, Milestone, SegmentHeader};
use winseal_format::{Digest, Version};

use crate::finding::{Finding, Kind, Verdict};
use crate::links::{Chain, Link};
use crate::request::Request;
use crate::source::{Failure, Folder, FolderKind, Location, Source, Stretch, USUAL_HEADER_BYTES, read_header};
use crate::wording::{self, Words};

#[derive(Default)]
pub struct Catalog {
    pub folders: Vec<Folder>,
    /// By chain id, each chain's runs by number and digest.
    pub chains: BTreeMap<Digest, BTreeMap<(u64, Digest), RunFiles>>,
    /// Files that belong to no run that can be named, with the position of their folder.
    pub strays: Vec<(usize, Finding)>,
}

pub struct RunFiles {
    pub opening: Opening,
    pub digest: Digest,
    /// By index, every copy of each segment. Empty if only the opening is left.
    pub segments: BTreeMap<u64, Vec<SegmentCopy>>,
    /// Positions in [`Catalog::folders`].
    pub folders: BTreeSet<usize>,
    pub is_in_bundle: bool,
}

#[derive(Clone)]
pub struct SegmentCopy {
    pub path: Location,
    /// A position in [`Catalog::folders`].
    pub folder: usize,
    pub on_server: bool,
    pub bytes: u64,
    pub has_frames: bool,
    pub milestone: Option<Milestone>,
}

impl RunFiles {
    #[must_use]
    pub fn with_segments(&self, segments: BTreeMap<u64, Vec<SegmentCopy>>) -> Self {
        Self { opening: self.opening.clone(), segments, folders: self.folders.clone(), ..*self }
    }

    pub fn bytes(&self) -> u64 {
        self.segments.values().flatten().map(|copy| copy.bytes).sum()
    }
}

impl Catalog {
    /// With `may_be_growing`, an empty file is one that was created a moment ago.
    pub fn build(source: &dyn Source, request: &Request, may_be_growing: bool) -> Result<Self, Failure> {
        Self::of(source.folders_of(&request.paths, &request.hosts)?, source, request, may_be_growing)
    }

    /// Its folders list the segments, but none is read.
    pub fn without_segments(source: &dyn Source, request: &Request, with_openings: bool) -> Result<Self, Failure> {
        let folders = source.folders_of(&request.paths, &request.hosts)?;
        let openings = |folder: &Folder| Folder { openings: folder.openings.clone(), ..Folder::default() };
        let to_read = folders.iter().filter(|_| with_openings).map(openings).collect();
        Ok(Self { folders, ..Self::of(to_read, source, request, true)? })
    }

    fn of(found: Vec<Folder>, source: &dyn Source, request: &Request, may_be_growing: bool) -> Result<Self, Failure> {
        let (mut catalog, paths) = (Self::default(), &request.paths);
        let files = found.iter().flat_map(|folder| folder.segments.iter().chain(&folder.openings));
        source.expect(&mut files.map(|file| Stretch::start_of(file, USUAL_HEADER_BYTES)));
        for (position, folder) in found.iter().enumerate() {
            let on_server = folder.kind == FolderKind::Server;
            let segments = folder.segments.iter().map(|path| (path, true));
            for (path, is_segment) in segments.chain(folder.openings.iter().map(|path| (path, false))) {
                let copy = |header: &SegmentHeader| {
                    let bytes = source.size(path).unwrap_or(0);
                    let (has_frames, milestone) = (bytes > header.encode().len() as u64, header.milestone.clone());
                    is_segment.then(|| SegmentCopy {
                        path: path.clone(),
                        folder: position,
                        on_server,
                        bytes,
                        has_frames,
                        milestone,
                    })
                };
                match read_header(|most| source.read_start(path, most)) {
                    // It has just expired or been pruned.
                    Err(_) if source.size(path).is_none() && !paths.contains(path) => {}
                    header => match header? {
                        Ok(header) => catalog.add(copy(&header), header, position, request.disclosure.is_some()),
                        Err(error) => catalog
                            .strays
                            .extend(stray(source, path, error, may_be_growing)?.map(|stray| (position, stray))),
                    },
                }
            }
        }
        catalog.folders = found;
        Ok(catalog)
    }

    fn add(&mut self, copy: Option<SegmentCopy>, header: SegmentHeader, folder: usize, is_in_bundle: bool) {
        let SegmentHeader { opening, index, .. } = header;
        let digest = opening.digest();
        let runs = self.chains.entry(opening.chain_id()).or_default();
        let run = runs.entry((opening.run, digest));
        let run = run.or_insert_with(|| RunFiles {
            opening,
            digest,
            segments: BTreeMap::new(),
            folders: BTreeSet::new(),
            is_in_bundle,
        });
        copy.into_iter().for_each(|copy| run.segments.entry(index).or_default().push(copy));
        run.folders.insert(folder);
    }
}

fn stray(
    source: &dyn Source,
    path: &Location,
    error: HeaderError,
    may_be_growing: bool,
) -> Result<Option<Finding>, Failure> {
    if let HeaderError::OtherVersion(version) = error {
        // The id stays the one that the first release gave it.
        let known = Words { first: 1.to_string(), ..Words::from(Version::LATEST as u16) };
        let message = wording::later_format(path, version, known);
        return Ok(Some(Finding::new(Verdict::Incomplete, Kind::Unreadable, message)));
    }
    let bytes = source.read_start(path, MAX_SEGMENT_BYTES)?;
    if may_be_growing && (bytes.is_empty() || SegmentHeader::parse(&bytes).is_ok()) {
        return Ok(None);
    }
    Ok(Some(Finding::new(
        Verdict::tampered_if(ends_with_end_mark(&bytes)),
        Kind::Damaged,
        wording::damaged_header(path),
    )))
}

pub fn chain_of<'a>(
    runs: &[&'a RunFiles],
    keys: &'a [Option<RunKey>],
    has_records: impl Fn(usize) -> bool,
) -> Chain<'a> {
    let links = runs.iter().zip(keys).enumerate().map(|(position, (run, key))| Link {
        opening: &run.opening,
        digest: run.digest,
        run_key: key.as_ref(),
        has_records: has_records(position),
        is_in_bundle: run.is_in_bundle,
    });
    Chain::new(links.collect())
}
