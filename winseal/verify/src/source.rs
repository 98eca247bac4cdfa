//! Where the bytes of a log come from.

use alloc::collections::BTreeMap;
use core::fmt;

use winseal_format::manifest::part_number;
use winseal_format::names::{HEAD_FILE, LINK_KEY_FILE, NODE_FILE, NODE_KEY_FILE};
use winseal_format::opening::Head;
use winseal_format::prelude::*;
use winseal_format::segment::{EXTENSION, HeaderError, MAX_HEADER_BYTES, OPENING_EXTENSION, SegmentHeader};
use winseal_format::text::printable;

/// An error of the caller's, from a [`Source`] or a sink.
pub type Failure = Box<dyn core::error::Error + Send + Sync>;

/// Enough for the header of a log with a few auditors.
pub const USUAL_HEADER_BYTES: usize = 4096;
const MAX_HEAD_BYTES: usize = 512;

pub trait Source {
    /// The folders at or below these paths that hold any part of a log. A file stands for a folder of its own.
    fn folders(&self, paths: &[Location]) -> Result<Vec<Folder>, Failure>;

    /// The same, but it may leave out the folders that have nothing of these hosts.
    fn folders_of(&self, paths: &[Location], _hosts: &[String]) -> Result<Vec<Folder>, Failure> {
        self.folders(paths)
    }

    /// The names and sizes of the files that are directly in a folder now.
    fn files_in(&self, folder: &Location) -> Result<BTreeMap<String, u64>, Failure>;

    fn size(&self, file: &Location) -> Option<u64>;

    fn version(&self, file: &Location) -> Version;

    fn read(&self, stretch: &Stretch) -> Result<Vec<u8>, Failure>;

    fn read_start(&self, file: &Location, most: usize) -> Result<Vec<u8>, Failure> {
        self.read(&Stretch::start_of(file, most))
    }

    /// Says what will probably be read next, and in which order.
    fn expect(&self, _stretches: &mut dyn Iterator<Item = Stretch>) {}

    /// Nanoseconds since 1970.
    fn now(&self) -> i64;
}

/// The path of a file or folder, as bytes. It displays as text that is safe to print.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Location(pub Vec<u8>);

/// It changes with any change to a file: its inode, and the seconds and nanoseconds of its last change.
pub type Version = (u64, i64, i64);

/// Some bytes of a file. There are fewer if it ends before them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub file: Location,
    pub offset: u64,
    pub most: usize,
}

impl Stretch {
    pub fn start_of(file: &Location, most: usize) -> Self {
        Self { file: file.clone(), offset: 0, most }
    }
}

/// A folder that directly holds segments, an agent's state or a manifest.
#[derive(Default)]
pub struct Folder {
    pub path: Location,
    pub kind: FolderKind,
    pub heads: Vec<Head>,
    pub segments: Vec<Location>,
    /// Those of runs whose segments were removed.
    pub openings: Vec<Location>,
    pub has_manifest: bool,
}

/// Who seems to have written a folder, going by the other files in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FolderKind {
    Agent,
    Server,
    #[default]
    Unknown,
}

impl Folder {
    /// Takes one of its files. Give them in the order of their names.
    pub fn add(&mut self, file: Location, source: &dyn Source) -> Result<(), Failure> {
        let name = file.name();
        let extension = name.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).map(|(_, extension)| extension);
        if extension == Some(EXTENSION) {
            self.segments.push(file);
        } else if extension == Some(OPENING_EXTENSION) {
            self.openings.push(file);
        } else if part_number(&name).is_some() {
            self.has_manifest = true;
        } else if name.split('.').next() == Some(HEAD_FILE) {
            self.kind = FolderKind::Agent;
            self.heads.extend(Head::parse(&source.read_start(&file, MAX_HEAD_BYTES)?));
        } else if name == LINK_KEY_FILE || name == NODE_KEY_FILE {
            self.kind = FolderKind::Agent;
        } else if name == NODE_FILE && self.kind == FolderKind::Unknown {
            self.kind = FolderKind::Server;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.heads.is_empty() && self.openings.is_empty() && !self.has_manifest
    }
}

impl Location {
    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self([self.0.strip_suffix(b"/").unwrap_or(&self.0), b"/", name.as_bytes()].concat())
    }

    pub fn name(&self) -> String {
        let mut parts = self.0.rsplit(|byte| *byte == b'/');
        String::from_utf8_lossy(parts.find(|part| !matches!(part, [] | [b'.'])).unwrap_or_default()).into_owned()
    }

    /// The folder of a file that [`Self::join`] named.
    #[must_use]
    pub fn parent(&self) -> Self {
        Self(self.folder().join(&b'/'))
    }

    /// The names before a file's own.
    pub fn folder(&self) -> Vec<&[u8]> {
        let mut names: Vec<&[u8]> = self.0.split(|byte| *byte == b'/').collect();
        names.pop();
        names
    }
}

impl fmt::Display for Location {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&printable(&String::from_utf8_lossy(&self.0)))
    }
}

/// Reads no more of a file than its header needs.
pub fn read_header<E>(
    read_start: impl Fn(usize) -> Result<Vec<u8>, E>,
) -> Result<Result<SegmentHeader, HeaderError>, E> {
    let parsed = match SegmentHeader::parse(&read_start(USUAL_HEADER_BYTES)?) {
        Err(HeaderError::Damaged) => SegmentHeader::parse(&read_start(MAX_HEADER_BYTES)?),
        parsed => parsed,
    };
    Ok(parsed.map(|(header, _)| header))
}
