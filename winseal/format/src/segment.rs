//! A segment file's header and name. [Frames](crate::frame) follow the header.

use crate::bytes::{ByteReader, Malformed, Put};
use crate::opening::Opening;
use crate::prelude::*;
use crate::ratchet::{LinkRatchet, RunKey, Tick, authenticate};
use crate::{Digest, Version};

pub const EXTENSION: &str = "wseg";
/// A file with only a segment's header, which keeps a run's opening once its segments are removed.
pub const OPENING_EXTENSION: &str = "wopen";
pub const MAX_SEGMENT_BYTES: usize = 256 << 20;
pub const MAX_HEADER_BYTES: usize = 64 << 10;

const FILE_MAGIC: &[u8; 8] = b"WINSEAL\n";

/// A segment's place in its run, and its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentHeader {
    pub opening: Opening,
    /// From 0.
    pub index: u64,
    /// `None` in a run's first segment, and in one that a successor has added.
    pub milestone: Option<Milestone>,
    /// The key of the blocks, as an age file for the auditors and readers.
    pub wrapped_key: Vec<u8>,
}

/// Shows that earlier segments hold nothing from after a time, so that a reader can do without them.
/// The times in records cannot show that, since an intruder can seal any time under a later key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Milestone {
    pub time: Tick,
    /// By lane, the next number at that time. None from there on is in an earlier segment.
    pub numbers: Vec<u64>,
    pub proof: Digest,
}

impl Milestone {
    pub fn new(link: &LinkRatchet, index: u64, numbers: Vec<u64>) -> Self {
        let message: Vec<u8> = [index].iter().chain(&numbers).flat_map(|number| number.to_le_bytes()).collect();
        Self { time: link.time(), numbers, proof: authenticate(&link.key().0, &[b"winseal milestone", &message]) }
    }

    pub fn is_genuine(&self, run_key: &RunKey, index: u64) -> bool {
        *self == Self::new(&run_key.link_ratchet(self.time), index, self.numbers.clone())
    }

    fn parse(bytes: &[u8], lanes: u16) -> Result<Option<Self>, Malformed> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let mut reader = ByteReader(bytes);
        let (time, numbers) = (reader.u64()?, (0..lanes).map(|_| reader.u64()).collect::<Result<_, _>>()?);
        let milestone = Self { time, numbers, proof: reader.array()? };
        reader.finish().map(|()| Some(milestone))
    }

    fn encode(&self) -> Vec<u8> {
        [self.time].iter().chain(&self.numbers).flat_map(|number| number.to_le_bytes()).chain(self.proof).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    #[error("its header is damaged, or it is not a segment")]
    Damaged,
    #[error("it has format version {0}, and this winseal reads up to version {latest}", latest = Version::LATEST as u16)]
    OtherVersion(u16),
}

impl From<Malformed> for HeaderError {
    fn from(_: Malformed) -> Self {
        Self::Damaged
    }
}

impl SegmentHeader {
    /// What a file with only the opening holds.
    pub fn of_opening(opening: &Opening) -> Self {
        Self { opening: opening.clone(), index: 0, milestone: None, wrapped_key: Vec::new() }
    }

    /// Parses the start of a file, and says how long the header is.
    pub fn parse(file: &[u8]) -> Result<(Self, usize), HeaderError> {
        let mut reader = ByteReader(file.strip_prefix(FILE_MAGIC).ok_or(HeaderError::Damaged)?);
        let (version, mut body) = (reader.u16()?, ByteReader(reader.string()?));
        let checked = &file[..file.len() - reader.0.len()];
        // Every version keeps this envelope, so that damage is never taken for a newer format.
        if reader.u32()? != crc32fast::hash(checked) {
            return Err(HeaderError::Damaged);
        }
        let version = Version::from_number(version).ok_or(HeaderError::OtherVersion(version))?;
        let (opening, index) = (Opening::parse(body.string()?)?, body.u64()?);
        if opening.version != version {
            return Err(HeaderError::Damaged);
        }
        let milestone = Milestone::parse(body.string()?, opening.lanes)?;
        let header = Self { opening, index, milestone, wrapped_key: body.string()?.to_vec() };
        body.finish()?;
        Ok((header, checked.len() + 4))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        body.put_string(&self.opening.encode());
        body.extend(self.index.to_le_bytes());
        body.put_string(&self.milestone.as_ref().map(Milestone::encode).unwrap_or_default());
        body.put_string(&self.wrapped_key);
        let mut bytes = [&FILE_MAGIC[..], &(self.opening.version as u16).to_le_bytes()].concat();
        bytes.put_string(&body);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Only a hint: readers go by what is inside.
    pub fn file_name(&self) -> String {
        segment_name(&self.opening.name(), self.index)
    }
}

pub fn segment_name(run_name: &str, index: u64) -> String {
    format!("{run_name}-{index:08}.{EXTENSION}")
}

/// The [`Opening::name`] and index that a segment's name suggests, whichever copy it is.
pub fn split_segment_name(name: &str) -> Option<(&str, u64)> {
    let (run_name, index) = name.split('.').next()?.rsplit_once('-')?;
    Some((run_name, index.parse().ok()?))
}
