//! Writes a run as an agent would, with a clock of its own and no kernel.

use std::collections::BTreeMap;

use winseal::files::age_keys::{Recipient, wrap};
use winseal::kernel::secret::random;
use winseal_common::calls::CALLS;
use winseal_common::record::{OUTCOME_BYTES, kind};
use winseal_format::Version;
use winseal_format::epoch::OneTimeKey;
use winseal_format::note::{Close, Note, RunInfo};
use winseal_format::opening::{Announcement, Head, Opening};
use winseal_format::ratchet::{LinkRatchet, RunKey, Tick, nanoseconds_of};
use winseal_format::secret::{EpochSeed, RunSecret};
use winseal_format::segment::Milestone;

use crate::forge::{Block, Record, Run, Segment};

const EPOCH_BITS: u8 = 8;

/// Its records' times are since 1970, so the clock's offset is zero.
#[derive(Clone)]
pub struct Author {
    pub run: Run,
    pub run_key: RunKey,
    /// Of the lane at hand.
    pub next: u64,
    lane: u8,
    next_by_lane: Vec<u64>,
    pub now: Tick,
    auditor: Recipient,
    epochs: BTreeMap<(u8, u64), (Announcement, Vec<OneTimeKey>)>,
}

impl Author {
    pub fn first_opening(host: &str, time: Tick) -> Opening {
        let (chain, predecessor, link, wrapped_secret) = Default::default();
        let host = host.to_owned();
        Opening {
            version: Version::One,
            run: 1,
            chain,
            predecessor,
            time,
            link_time: 0,
            host,
            lanes: 1,
            epoch_bits: EPOCH_BITS,
            tags: 0,
            wrapped_secret,
            link,
        }
    }

    pub fn opening_after(before: &Opening, time: Tick) -> Opening {
        Opening {
            version: before.version,
            run: before.run + 1,
            chain: before.chain_id(),
            predecessor: before.digest(),
            ..Self::first_opening(&before.host, time)
        }
    }

    /// Gives the opening a secret, and a link if there is a key for that.
    pub fn open(mut opening: Opening, link: Option<&LinkRatchet>, auditor: &Recipient) -> Self {
        let secret = RunSecret(random());
        opening.wrapped_secret = wrap(&secret, std::slice::from_ref(auditor));
        if let Some(link) = link {
            opening.link_time = link.time();
            opening.link = opening.link_under(link.key());
        }
        let (run_key, now) = (RunKey::new(&secret, &opening.digest()), opening.time);
        let (next_by_lane, run) = (vec![0; opening.lanes.into()], Run { opening, segments: Vec::new() });
        let mut author = Self {
            run,
            run_key,
            next: 0,
            lane: 0,
            next_by_lane,
            now,
            auditor: auditor.clone(),
            epochs: BTreeMap::new(),
        };
        author.begin_segment(None);
        author
    }

    pub fn successor(&self, time: Tick) -> Self {
        Self::open(Self::opening_after(&self.run.opening, time), Some(&self.run_key.link_ratchet(time)), &self.auditor)
    }

    pub fn head(&self) -> Head {
        Head::new(self.run.opening.chain_id(), self.run.opening.digest(), &self.run_key)
    }

    /// What follows is sealed in this lane.
    pub fn in_lane(&mut self, lane: u8) -> &mut Self {
        self.next_by_lane[usize::from(self.lane)] = self.next;
        (self.lane, self.next) = (lane, self.next_by_lane[usize::from(lane)]);
        self
    }

    /// The note is made from its lane and each lane's next number.
    fn note_in_every_lane(&mut self, note: impl Fn(u8, &[u64]) -> Note) -> &mut Self {
        let numbers = self.in_lane(0).next_by_lane.clone();
        (0..numbers.len() as u8).for_each(|lane| _ = self.in_lane(lane).note(&note(lane, &numbers)));
        self.in_lane(0)
    }

    /// Announces the epoch if that is news.
    pub fn key(&mut self, seq: u64) -> OneTimeKey {
        let bits = self.run.opening.epoch_bits;
        let (lane, epoch) = (self.lane, seq >> bits);
        if !self.epochs.contains_key(&(lane, epoch)) {
            let seed = EpochSeed(random());
            let wrapped_seed = wrap(&seed, std::slice::from_ref(&self.auditor));
            let mut announcement = Announcement { lane, epoch, wrapped_seed, proof: [0; 32] };
            announcement.proof =
                announcement.proof_under(&self.run_key.announcement_key(lane, epoch), &self.run.opening.digest());
            self.run.push(Block::Announcements(vec![announcement.clone()]));
            self.epochs.insert((lane, epoch), (announcement, self.run.keys_of(&seed, lane, epoch)));
        }
        self.epochs[&(lane, epoch)].1[seq as usize % (1 << bits)]
    }

    /// Numbers and seals a record, and does not store it. Each takes a second.
    pub fn seal(&mut self, kind: u16, flags: u8, body: Vec<u8>) -> Record {
        let mut record = Record::new(self.next, nanoseconds_of(self.now) as u64, kind, body);
        (record.header.lane, record.header.flags) = (self.lane, flags);
        record.seal(self.key(self.next));
        (self.next, self.now) = (self.next + 1, self.now + 1000);
        record
    }

    /// A block of calls.
    pub fn events(&mut self, count: usize) -> &mut Self {
        let records = (0..count).map(|_| self.seal(CALLS[0].kind, 0, vec![0; OUTCOME_BYTES])).collect();
        self.run.push(Block::Records(records));
        self
    }

    pub fn note(&mut self, note: &Note) -> &mut Self {
        let record = self.seal(kind::NOTE, 0, note.encode());
        self.run.push(Block::Records(vec![record]));
        self
    }

    pub fn heartbeat(&mut self) -> &mut Self {
        self.note_in_every_lane(|lane, numbers| Note::heartbeat(lane, numbers, 0))
    }

    pub fn rotate(&mut self) -> &mut Self {
        self.run.segments.last_mut().unwrap().is_ended = true;
        let numbers = self.in_lane(0).next_by_lane.clone();
        let milestone = Milestone::new(&self.run_key.link_ratchet(self.now), self.run.segments.len() as u64, numbers);
        self.begin_segment(Some(milestone));
        self
    }

    pub fn close(&mut self) -> &mut Self {
        let close = Close { reason: "stopped by SIGTERM".to_owned(), ..Close::default() };
        self.note_in_every_lane(|lane, numbers| Note::close(lane, numbers, &close));
        self.run.segments.last_mut().unwrap().is_ended = true;
        self
    }

    fn begin_segment(&mut self, milestone: Option<Milestone>) {
        let announcements = self.epochs.values().map(|(announcement, _)| announcement.clone()).collect::<Vec<_>>();
        let blocks = Vec::from_iter((!announcements.is_empty()).then_some(Block::Announcements(announcements)));
        self.run.segments.push(Segment { index: self.run.segments.len() as u64, milestone, blocks, is_ended: false });
        let info = RunInfo { policy: [("scope".to_owned(), "host".into())].into(), ..RunInfo::default() };
        self.note_in_every_lane(|lane, _| if lane == 0 { Note::Run(Box::new(info.clone())) } else { Note::Segment });
    }
}
