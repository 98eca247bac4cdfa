//! Reads every copy of one segment into a single list of sound blocks, and says what was damaged.

use alloc::collections::BTreeSet;
use core::ops::Range;

use winseal_format::cipher::BlockCipher;
use winseal_format::frame::{Frame, FrameHeader, end_mark, frame_kind, is_torn_write, scan_frames};
use winseal_format::prelude::*;
use winseal_format::segment::{MAX_SEGMENT_BYTES, SegmentHeader};
use winseal_format::{Version, sha256};

use crate::catalog::SegmentCopy;
use crate::manifests::Receipt;
use crate::request::Inputs;
use crate::source::{Failure, Location, Stretch};
use crate::wording::{self, Words};
use crate::workers;

/// With a limit on their size together, this bounds what a host can make a verifier hold.
const MAX_DISTINCT_COPIES: usize = 32;
const FRAMES_A_TASK: usize = 64;

#[derive(Default)]
pub struct Segment {
    pub spans: Vec<Span>,
    pub damage: Vec<Damage>,
    /// Two copies hold different sound blocks at one place.
    pub divergence: Option<Words>,
    /// The copies that are not what their server's manifest lists.
    pub altered: Vec<String>,
    pub left_unread: Option<String>,
    pub has_end_mark: bool,
    /// Whether it has blocks of records, sound or not.
    pub has_records: bool,
    /// Whether any key at hand opens it.
    pub is_readable: bool,
    /// The wrapped keys that opened a block. A header could hold any other age file, such as a run's secret.
    pub working_keys: Vec<Vec<u8>>,
    /// Whether any copy was left to read.
    pub has_copy: bool,
    /// The bytes by which the longest copy that is not on a server exceeds those that are.
    pub unshipped_bytes: u64,
}

/// Sound blocks that can only be unpacked in order. Only those of records, in format 2, come more than one at a time.
pub struct Span {
    pub kind: u8,
    pub blocks: Vec<Block>,
    /// How many of its first blocks another copy has already given.
    pub known: usize,
}

pub struct Block {
    pub index: u32,
    pub plaintext: Vec<u8>,
    pub received: Option<i64>,
}

impl Span {
    pub fn new_blocks(&self) -> &[Block] {
        &self.blocks[self.known..]
    }

    fn blocks_in_common(&self, other: &Self) -> usize {
        let is_same = |(one, other): &(&Block, &Block)| (one.index, &one.plaintext) == (other.index, &other.plaintext);
        if self.kind == other.kind { self.blocks.iter().zip(&other.blocks).take_while(is_same).count() } else { 0 }
    }
}

pub struct Damage {
    /// The index of the frame that was due where it starts.
    pub index: u32,
    pub cause: Cause,
    pub message: Words,
}

/// What could have done the damage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A write that is in progress or was interrupted.
    TornTail,
    /// A power cut on the server, after which the agent sent the segment again.
    Replaced,
    /// A power cut, unless the run was closed.
    PowerCut,
    /// Nothing innocent: it was on disk before an end mark was written, or sound blocks were moved.
    Deliberate,
}

struct Loaded<'a> {
    path: &'a Location,
    on_server: bool,
    bytes: Vec<u8>,
    /// For each file that it stands for.
    arrivals: Vec<Vec<(u64, i64)>>,
}

impl Loaded<'_> {
    fn received(&self, end: usize) -> Option<i64> {
        let time =
            |arrivals: &Vec<(u64, i64)>| Some(arrivals.get(arrivals.partition_point(|(len, _)| *len < end as u64))?.1);
        self.arrivals.iter().filter_map(time).min()
    }
}

/// One byte more shows a file that is too long as damaged.
pub fn stretch_of(copy: &SegmentCopy) -> Stretch {
    Stretch::start_of(&copy.path, MAX_SEGMENT_BYTES + 1)
}

impl Segment {
    pub fn read(
        copies: &[SegmentCopy],
        inputs: Inputs,
        receipt_of: impl Fn(&SegmentCopy) -> Result<Receipt, Failure>,
    ) -> Result<Self, Failure> {
        let mut segment = Self::default();
        let mut distinct: Vec<Loaded> = Vec::new();
        let mut longest = [0; 2];
        let mut copies: Vec<&SegmentCopy> = copies.iter().collect();
        copies.sort_by_key(|copy| copy.path.name().len());
        for copy in copies {
            if distinct.len() == MAX_DISTINCT_COPIES
                || distinct.iter().map(|known| known.bytes.len()).sum::<usize>() > MAX_SEGMENT_BYTES
            {
                segment.left_unread = Some(copy.path.to_string());
                break;
            }
            let mut bytes = inputs.source.read(&stretch_of(copy))?;
            longest[usize::from(copy.on_server)] = longest[usize::from(copy.on_server)].max(bytes.len() as u64);
            let Receipt { mut whole, exactly, most, mut arrivals } = receipt_of(copy)?;
            if let Some(signed) = exactly {
                whole = None;
                if signed != (bytes.len() as u64, sha256(&bytes)) {
                    segment.altered.push(copy.path.to_string());
                    continue;
                }
            }
            match most {
                Some(0) => continue,
                most => bytes.truncate(most.map_or(usize::MAX, |most| most as usize)),
            }
            if whole.is_some_and(|(len, digest)| len == bytes.len() as u64 && digest != sha256(&bytes)) {
                segment.altered.push(copy.path.to_string());
            }
            // A copy that is the start of another adds nothing but when it arrived.
            arrivals.truncate(arrivals.partition_point(|(len, _)| *len < bytes.len() as u64) + 1);
            match distinct.iter_mut().find(|known| known.bytes.starts_with(&bytes)) {
                Some(known) => known.arrivals.push(arrivals),
                None => {
                    let starts = distinct.extract_if(.., |known| bytes.starts_with(&known.bytes));
                    let arrivals = starts.flat_map(|known| known.arrivals).chain([arrivals]).collect();
                    distinct.push(Loaded { path: &copy.path, on_server: copy.on_server, bytes, arrivals });
                }
            }
        }
        segment.has_copy = !distinct.is_empty();
        segment.unshipped_bytes = longest[0].saturating_sub(longest[1]);

        // A copy that was sent again has a longer name, and comes after the one that it replaces.
        distinct.sort_by_key(|copy| (copy.path.folder(), copy.path.0.len(), copy.path));
        let mut damage_in_folder = 0;
        for (position, copy) in distinct.iter().enumerate() {
            let known_damage = segment.damage.len();
            if position == 0 || distinct[position - 1].path.folder() != copy.path.folder() {
                damage_in_folder = known_damage;
            }
            let spans = segment.read_copy(copy, inputs);
            if copy.on_server && segment.damage.len() == known_damage && !spans.is_empty() {
                segment.damage[damage_in_folder..].iter_mut().for_each(|damage| damage.cause = Cause::Replaced);
            }
            if position == 0 {
                segment.spans = spans;
            } else if segment.merge(spans) {
                segment.divergence = Some(wording::copies_differ(distinct[0].path, copy.path));
            }
        }
        segment.damage.sort_by_key(|damage| damage.index);
        Ok(segment)
    }

    /// Adds the blocks that no earlier copy had, and returns whether any of them rivals a known one.
    fn merge(&mut self, mut spans: Vec<Span>) -> bool {
        self.spans.sort_by_key(|span| span.blocks[0].index);
        for span in &mut spans {
            let first = span.blocks[0].index;
            let later = &self.spans[self.spans.partition_point(|known| known.blocks[0].index < first)..];
            let rivals = later.iter().take_while(|known| known.blocks[0].index == first);
            span.known = rivals.map(|known| known.blocks_in_common(span)).max().unwrap_or(0);
        }
        let taken: BTreeSet<u32> = self.spans.iter().flat_map(Span::new_blocks).map(|block| block.index).collect();
        let diverges = spans.iter().flat_map(Span::new_blocks).any(|block| taken.contains(&block.index));
        self.spans.extend(spans.into_iter().filter(|span| !span.new_blocks().is_empty()));
        self.spans.sort_by_key(|span| span.new_blocks()[0].index);
        diverges
    }

    fn read_copy(&mut self, copy: &Loaded, inputs: Inputs) -> Vec<Span> {
        let file = &copy.bytes[..];
        let (header, start) = SegmentHeader::parse(file).ok().unzip();
        let version = header.as_ref().map_or(Version::One, |header| header.opening.version);
        let cipher = header
            .as_ref()
            .and_then(|header| Some(BlockCipher::new(&inputs.request.identities.unwrap(&header.wrapped_key)?, header)));
        self.is_readable |= cipher.is_some();

        let frames: Vec<Frame> = scan_frames(file, start.unwrap_or(0), version).collect();
        self.has_records |= frames.iter().any(|frame| frame.header.kind == frame_kind::RECORDS);
        let is_end = |frame: &Frame| {
            frame.header.kind == frame_kind::END && file[frame.range.clone()] == end_mark(frame.header.index)
        };
        let end = frames.iter().position(is_end);
        self.has_end_mark |= end.is_some();
        let open = |frame: &Frame| cipher.as_ref()?.open(file, frame);
        let batches: Vec<&[Frame]> = frames.chunks(FRAMES_A_TASK).collect();
        let plaintexts =
            workers::map(inputs.workers, &batches, |batch| batch.iter().map(open).collect::<Vec<_>>(), || {});

        let mut walk =
            Walk { copy, damage: &mut self.damage, position: start.unwrap_or(0), due: 0, is_ended: end.is_some() };
        // With the position of the span that a short frame would continue.
        let (mut spans, mut open_span) = (Vec::<Span>::new(), None);
        for (position, (frame, plaintext)) in frames.iter().zip(plaintexts.into_iter().flatten()).enumerate() {
            if Some(position) == end {
                walk.step(frame);
                break;
            }
            let FrameHeader { kind, index, is_short } = frame.header;
            open_span = open_span.filter(|_| (frame.range.start, index) == (walk.position, walk.due));
            let Some(plaintext) = plaintext.filter(|_| !is_short || open_span.is_some()) else { continue };
            walk.step(frame);
            let block = Block { index, plaintext, received: copy.received(frame.range.end) };
            match open_span.and_then(|open: usize| spans.get_mut(open)).filter(|_| is_short) {
                Some(span) => span.blocks.push(block),
                None => {
                    open_span = (kind == frame_kind::RECORDS).then_some(spans.len()).or(open_span);
                    spans.push(Span { kind, blocks: vec![block], known: 0 });
                }
            }
        }
        walk.finish(version);
        self.working_keys.extend(header.filter(|_| !spans.is_empty()).map(|header| header.wrapped_key));
        spans
    }
}

/// Goes through the sound frames of one file, noting what lies between them.
struct Walk<'a> {
    copy: &'a Loaded<'a>,
    damage: &'a mut Vec<Damage>,
    position: usize,
    due: u32,
    is_ended: bool,
}

impl Walk<'_> {
    const MOST_DAMAGE: usize = 1000;

    fn step(&mut self, frame: &Frame) {
        let cause = if self.is_ended { Cause::Deliberate } else { Cause::PowerCut };
        if frame.header.index < self.due {
            self.note(Cause::Deliberate, frame.range.clone(), wording::block_repeated());
        } else if frame.range.start > self.position {
            self.note(cause, self.position..frame.range.start, wording::bytes_damaged());
        } else if frame.header.index > self.due {
            self.note(Cause::Deliberate, frame.range.clone(), wording::block_removed());
        }
        self.position = frame.range.end;
        self.due = self.due.max(frame.header.index.saturating_add(1));
    }

    fn finish(&mut self, version: Version) {
        let (tail, range) = (&self.copy.bytes[self.position..], self.position..self.copy.bytes.len());
        if tail.is_empty() {
            return;
        }
        if self.is_ended && tail.iter().any(|byte| *byte != 0) {
            self.note(Cause::Deliberate, range, wording::bytes_added());
        } else if is_torn_write(tail, version) {
            self.note(Cause::TornTail, range, wording::block_torn());
        } else {
            self.note(Cause::PowerCut, range, wording::bytes_damaged());
        }
    }

    fn note(&mut self, cause: Cause, range: Range<usize>, what: Words) {
        // Past the limit, only what could make the verdict worse is kept.
        if self.damage.len() < Self::MOST_DAMAGE
            || self.damage[Self::MOST_DAMAGE - 1..].iter().all(|known| known.cause != cause)
        {
            let message = wording::in_bytes(range.start, range.end - 1, self.copy.path, what);
            self.damage.push(Damage { index: self.due, cause, message });
        }
    }
}
