//! Sorts the files of a log into chains, runs and segments, by their headers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::proto::Digest;
use crate::proto::finding::{Finding, Kind, Verdict};
use crate::proto::opening::Opening;
use crate::proto::segment::{HeaderError, MAX_HEADER_BYTES, MAX_SEGMENT_BYTES, SegmentHeader, ends_with_end_mark};
use crate::proto::text::printable;
use crate::store::folders::{self, Folder, read_start};

/// Enough for the header of a log with a few auditors.
const USUAL_HEADER_BYTES: usize = 4096;

#[derive(Default)]
pub struct Catalog {
    pub folders: Vec<Folder>,
    /// By chain id, each chain's runs by number and digest.
    pub chains: BTreeMap<Digest, BTreeMap<(u64, Digest), RunFiles>>,
    /// Files that belong to no run that can be named.
    pub strays: Vec<Finding>,
}

pub struct RunFiles {
    pub opening: Opening,
    pub digest: Digest,
    /// By index, every copy of each segment.
    pub segments: BTreeMap<u64, Vec<SegmentCopy>>,
    /// Positions in [`Catalog::folders`].
    pub folders: BTreeSet<usize>,
}

pub struct SegmentCopy {
    pub path: PathBuf,
    pub on_server: bool,
}

impl Catalog {
    /// With `may_be_growing`, an empty file is one that was created a moment ago.
    pub fn build(paths: &[PathBuf], may_be_growing: bool) -> Result<Self> {
        let mut catalog = Self::default();
        let found = folders::find(paths)?;
        for (position, folder) in found.iter().enumerate() {
            for path in &folder.segments {
                match read_header(path)? {
                    Ok(header) => catalog.add(
                        header,
                        position,
                        SegmentCopy { path: path.clone(), on_server: folder.keeper == folders::Keeper::Server },
                    ),
                    Err(error) => catalog.strays.extend(stray(path, error, may_be_growing)?),
                }
            }
        }
        catalog.folders = found;
        Ok(catalog)
    }

    fn add(&mut self, header: SegmentHeader, folder: usize, copy: SegmentCopy) {
        let SegmentHeader { opening, index, .. } = header;
        let digest = opening.digest();
        let runs = self.chains.entry(opening.chain_id()).or_default();
        let run = runs.entry((opening.run, digest));
        let run =
            run.or_insert_with(|| RunFiles { opening, digest, segments: BTreeMap::new(), folders: BTreeSet::new() });
        run.segments.entry(index).or_default().push(copy);
        run.folders.insert(folder);
    }
}

/// A path as a message shows it. File names come from the recorded host.
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

fn read_header(path: &Path) -> Result<Result<SegmentHeader, HeaderError>> {
    let parsed = match SegmentHeader::parse(&read_start(path, USUAL_HEADER_BYTES)?) {
        Err(HeaderError::Damaged) => SegmentHeader::parse(&read_start(path, MAX_HEADER_BYTES)?),
        parsed => parsed,
    };
    Ok(parsed.map(|(header, _)| header))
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
