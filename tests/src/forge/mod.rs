//! Takes logs apart and writes well-formed ones, for the test intruder and the test vectors.

mod author;
mod bundle;
mod store;

use std::collections::BTreeMap;
use std::path::Path;

use winseal::files::age_keys::{Recipient, wrap};
use winseal::files::folders::path_of;
use winseal::kernel::secret::random;
use winseal_common::record::{Header, kind};
use winseal_format::bytes::ByteReader;
use winseal_format::cipher::BlockCipher;
use winseal_format::epoch::{Epoch, OneTimeKey, epoch_keys};
use winseal_format::frame::{Frame, FrameHeader, end_mark, ends_with_end_mark, frame_kind, scan_frames};
use winseal_format::note::Note;
use winseal_format::opening::{Announcement, Head, Opening};
use winseal_format::pack::{Packer, Tagging, Unpacker};
use winseal_format::secret::{EpochSeed, SegmentKey};
use winseal_format::segment::{Milestone, SegmentHeader};
use winseal_verify::identities::Identities;

pub use author::Author;
pub use bundle::Unbundled;
pub use store::MadeStore;

/// An agent's folder, decrypted.
#[derive(Clone, Default)]
pub struct Folder {
    pub runs: Vec<Run>,
    pub head: Option<Head>,
}

/// With no segments, it is written as a `.wopen` file.
#[derive(Clone)]
pub struct Run {
    pub opening: Opening,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Default)]
pub struct Segment {
    pub index: u64,
    pub milestone: Option<Milestone>,
    pub blocks: Vec<Block>,
    pub is_ended: bool,
}

#[derive(Clone)]
pub enum Block {
    Records(Vec<Record>),
    /// Records that are packed without regard to those before.
    NewSpan(Vec<Record>),
    Announcements(Vec<Announcement>),
    /// A frame's kind and plaintext.
    Raw(u8, Vec<u8>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub header: Header,
    pub body: Vec<u8>,
    pub tag: u64,
}

impl Record {
    /// Not sealed yet.
    pub fn new(seq: u64, time: u64, kind: u16, body: Vec<u8>) -> Self {
        Self { header: Header { kind, seq, time, pid: 100, tid: 100, ..Header::default() }, body, tag: 0 }
    }

    pub fn seq(&self) -> u64 {
        self.header.seq
    }

    /// Its lane and its number.
    pub fn place(&self) -> (u8, u64) {
        (self.header.lane, self.header.seq)
    }

    pub fn seal(&mut self, key: OneTimeKey) {
        let padded = [bytemuck::bytes_of(&self.header), &self.body, &[0; 8]].concat();
        self.tag = key.tag(&padded, padded.len() - 8);
    }

    pub fn note(&self) -> Option<Note> {
        (self.header.kind == kind::NOTE).then(|| Note::parse(&self.body))
    }
}

impl Folder {
    pub fn read(path: &Path, identities: &Identities) -> Self {
        let found = crate::folders_in(path).remove(0);
        let mut folder = Self { runs: Vec::new(), head: found.heads.first().copied() };
        for file in found.segments.iter().map(|path| std::fs::read(path_of(path)).unwrap()) {
            let (header, blocks) = read_blocks(&file, identities);
            let (blocks, is_ended) = (blocks.map(|(_, block)| block).collect(), ends_with_end_mark(&file));
            let segment = Segment { index: header.index, milestone: header.milestone, blocks, is_ended };
            match folder.runs.last_mut().filter(|run| run.opening == header.opening) {
                Some(run) => run.segments.push(segment),
                None => folder.runs.push(Run { opening: header.opening, segments: vec![segment] }),
            }
        }
        folder
            .runs
            .iter_mut()
            .filter(|run| run.opening.tagging() == Some(Tagging::Block))
            .for_each(|run| run.recover_tags(identities));
        folder
    }

    /// Replaces what is at `path`. Anybody can encrypt to an auditor.
    pub fn write(&self, path: &Path, auditor: &Recipient) {
        std::fs::remove_dir_all(path).ok();
        std::fs::create_dir_all(path).unwrap();
        self.head.iter().for_each(|head| std::fs::write(path.join("head"), head.encode()).unwrap());
        for run in &self.runs {
            for segment in &run.segments {
                let key = SegmentKey(random());
                let header = segment.header(&run.opening, wrap(&key, std::slice::from_ref(auditor)));
                std::fs::write(path.join(header.file_name()), segment.encode(&header, &key)).unwrap();
            }
            if run.segments.is_empty() {
                let header = Segment::default().header(&run.opening, Vec::new());
                std::fs::write(path.join(format!("{}.wopen", run.opening.name())), header.encode()).unwrap();
            }
        }
    }
}

impl Run {
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.segments.iter().flat_map(|segment| &segment.blocks).flat_map(|block| match block {
            Block::Records(records) => &records[..],
            _ => &[],
        })
    }

    pub fn record_lists(&mut self) -> impl Iterator<Item = &mut Vec<Record>> {
        self.segments.iter_mut().flat_map(|segment| &mut segment.blocks).filter_map(|block| match block {
            Block::Records(records) => Some(records),
            _ => None,
        })
    }

    pub fn announcements(&mut self) -> impl Iterator<Item = &mut Announcement> {
        self.segments.iter_mut().flat_map(|segment| &mut segment.blocks).flat_map(|block| match block {
            Block::Announcements(announcements) => &mut announcements[..],
            _ => &mut [],
        })
    }

    pub fn record(&mut self, seq: u64) -> &mut Record {
        self.record_at((0, seq))
    }

    pub fn record_at(&mut self, place: (u8, u64)) -> &mut Record {
        self.record_lists().flatten().find(|record| record.place() == place).unwrap()
    }

    pub fn keys_of(&self, seed: &EpochSeed, lane: u8, number: u64) -> Vec<OneTimeKey> {
        epoch_keys(seed, Epoch { opening: self.opening.digest(), lane, number }, self.opening.epoch_bits)
    }

    /// Where only sums are stored, root can still find the single tags in the kernel's ring.
    fn recover_tags(&mut self, identities: &Identities) {
        let (bits, mut epochs) = (self.opening.epoch_bits, BTreeMap::new());
        let seeds: BTreeMap<_, _> =
            self.announcements().map(|it| ((it.lane, it.epoch), it.wrapped_seed.clone())).collect();
        for epoch in self.records().map(|record| (record.header.lane, record.seq() >> bits)) {
            let keys = || self.keys_of(&identities.unwrap(&seeds[&epoch]).unwrap(), epoch.0, epoch.1);
            epochs.entry(epoch).or_insert_with(keys);
        }
        for record in self.record_lists().flatten() {
            record.seal(epochs[&(record.header.lane, record.seq() >> bits)][record.seq() as usize % (1 << bits)]);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&Record) -> bool) {
        self.record_lists().for_each(|records| records.retain(&keep));
        let is_empty = |block: &Block| matches!(block, Block::Records(records) if records.is_empty());
        self.segments.iter_mut().for_each(|segment| segment.blocks.retain(|block| !is_empty(block)));
    }

    /// Removes this record and all later ones, as if the agent had died there.
    pub fn cut(&mut self, seq: u64) {
        self.cut_to(|record| record.seq() < seq);
    }

    pub fn cut_to(&mut self, keep: impl Fn(&Record) -> bool) {
        self.retain(keep);
        while self.segments.len() > 1
            && !self.segments.last().unwrap().blocks.iter().any(|block| matches!(block, Block::Records(_)))
        {
            self.segments.pop();
        }
        self.segments.last_mut().unwrap().is_ended = false;
    }

    pub fn push(&mut self, block: Block) {
        self.segments.last_mut().unwrap().blocks.push(block);
    }
}

impl Segment {
    pub fn header(&self, opening: &Opening, wrapped_key: Vec<u8>) -> SegmentHeader {
        SegmentHeader { opening: opening.clone(), index: self.index, milestone: self.milestone.clone(), wrapped_key }
    }

    pub fn encode(&self, header: &SegmentHeader, key: &SegmentKey) -> Vec<u8> {
        let (mut cipher, mut file) = (BlockCipher::new(key, header), header.encode());
        let mut packer = packer_for(&header.opening);
        for (index, block) in (0..).zip(&self.blocks) {
            let mut plaintext = Vec::new();
            let (kind, is_short) = match block {
                Block::Records(records) => (frame_kind::RECORDS, pack(&mut packer, records, &mut plaintext)),
                Block::Announcements(announcements) => {
                    announcements.iter().for_each(|announcement| announcement.write(&mut plaintext));
                    (frame_kind::ANNOUNCEMENTS, false)
                }
                Block::Raw(kind, raw) => {
                    (packer, plaintext) = (packer_for(&header.opening), raw.clone());
                    (*kind, false)
                }
                Block::NewSpan(records) => {
                    packer = packer_for(&header.opening);
                    (frame_kind::RECORDS, pack(&mut packer, records, &mut plaintext))
                }
            };
            let unique = || [&u32::to_le_bytes(index)[..], &plaintext].concat();
            cipher.seal(FrameHeader { kind, index, is_short }, &plaintext, unique, &mut file);
        }
        if self.is_ended {
            file.extend(end_mark(self.blocks.len() as u32));
        }
        file
    }
}

/// A sound segment's header and blocks.
pub fn read_blocks<'a>(
    file: &'a [u8],
    identities: &Identities,
) -> (SegmentHeader, impl Iterator<Item = (Frame, Block)> + use<'a>) {
    let (header, start) = SegmentHeader::parse(file).unwrap();
    let cipher = BlockCipher::new(&identities.unwrap(&header.wrapped_key).unwrap(), &header);
    let (version, tagging, mut span) = (header.opening.version, header.opening.tagging().unwrap(), None);
    let blocks = scan_frames(file, start, version).filter_map(move |frame| {
        let plaintext = cipher.open(file, &frame)?;
        if frame.header.kind == frame_kind::ANNOUNCEMENTS {
            let mut reader = ByteReader(&plaintext);
            let announcements = std::iter::from_fn(|| Announcement::read(&mut reader).ok());
            return Some((frame, Block::Announcements(announcements.collect())));
        }
        span.take_if(|_| !frame.header.is_short);
        let unpacked = span.get_or_insert_with(|| Unpacker::new(version, tagging)).unpack(&plaintext).unwrap();
        let records =
            unpacked.records().map(|it| Record { header: it.header(), body: it.body().to_vec(), tag: it.tag });
        Some((frame, Block::Records(records.collect())))
    });
    (header, blocks)
}

pub fn packer_for(opening: &Opening) -> Packer {
    Packer::new(opening.version, opening.tagging().unwrap_or_default())
}

/// Returns whether the block continues a span.
pub fn pack(packer: &mut Packer, records: &[Record], plaintext: &mut Vec<u8>) -> bool {
    records.iter().for_each(|record| packer.push(record.header, &record.body, record.tag));
    packer.finish(plaintext)
}
