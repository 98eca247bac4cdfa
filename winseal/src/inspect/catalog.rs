//! Sorts the files of a log into chains, runs and segments, by their headers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::proto::Digest;
use crate::proto::finding::{Finding, Kind, Verdict};
use crate::proto::opening::Opening;
use crate::proto::segment::{HeaderError, MAX_SEGMENT_BYTES, Milestone, SegmentHeader, ends_with_end_mark};
use crate::proto::text::printable;
use crate::store::folders::{self, Folder, read_start};
use crate::store::segment_file::read_header;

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
}

pub struct SegmentCopy {
    pub path: PathBuf,
    /// A position in [`Catalog::folders`].
    pub folder: usize,
    pub on_server: bool,
    pub bytes: u64,
    pub has_frames: bool,
    pub milestone: Option<Milestone>,
}

impl RunFiles {
    pub fn bytes(&self) -> u64 {
        self.segments.values().flatten().map(|copy| copy.bytes).sum()
    }
}

impl Catalog {
    /// With `may_be_growing`, an empty file is one that was created a moment ago.
    pub fn build(paths: &[PathBuf], may_be_growing: bool) -> Result<Self> {
        let mut catalog = Self::default();
        let found = folders::find(paths)?;
        for (position, folder) in found.iter().enumerate() {
            let on_server = folder.keeper == folders::Keeper::Server;
            let segments = folder.segments.iter().map(|path| (path, true));
            for (path, is_segment) in segments.chain(folder.openings.iter().map(|path| (path, false))) {
                let copy = |header: &SegmentHeader| {
                    let bytes = path.metadata().map_or(0, |file| file.len());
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
                match read_header(path) {
                    // It has just expired or been pruned.
                    Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => {}
                    header => match header? {
                        Ok(header) => catalog.add(copy(&header), header, position),
                        Err(error) => {
                            catalog.strays.extend(stray(path, error, may_be_growing)?.map(|stray| (position, stray)))
                        }
                    },
                }
            }
        }
        catalog.folders = found;
        Ok(catalog)
    }

    fn add(&mut self, copy: Option<SegmentCopy>, header: SegmentHeader, folder: usize) {
        let SegmentHeader { opening, index, .. } = header;
        let digest = opening.digest();
        let runs = self.chains.entry(opening.chain_id()).or_default();
        let run = runs.entry((opening.run, digest));
        let run =
            run.or_insert_with(|| RunFiles { opening, digest, segments: BTreeMap::new(), folders: BTreeSet::new() });
        copy.into_iter().for_each(|copy| run.segments.entry(index).or_default().push(copy));
        run.folders.insert(folder);
    }
}

/// A path as a message shows it. File names come from the recorded host.
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

fn stray(path: &Path, error: HeaderError, may_be_growing: bool) -> Result<Option<Finding>> {
    let message = format!("{}: {error}", shown(path));
    if let HeaderError::OtherVersion(_) = error {
        return Ok(Some(Finding::new(
            Verdict::Incomplete,
            Kind::Unreadable,
            format!("{message}; use a later winseal"),
        )));
    }
    let bytes = read_start(path, MAX_SEGMENT_BYTES)?;
    if may_be_growing && (bytes.is_empty() || SegmentHeader::parse(&bytes).is_ok()) {
        return Ok(None);
    }
    Ok(Some(Finding::new(Verdict::tampered_if(ends_with_end_mark(&bytes)), Kind::Damaged, message)))
}
