//! What a manifest adds up to, once its parts have been read in order.

use alloc::collections::{BTreeMap, BTreeSet};

use crate::Digest;
use crate::manifest::{Cursor, Entry, Mark, Rest};
use crate::prelude::*;

#[derive(Debug, Default)]
pub struct Listing {
    pub subject: String,
    /// Each key that it names, with a certificate that was given for it.
    pub signers: BTreeSet<([u8; 32], String)>,
    /// How far each key has really signed.
    pub signed_up_to: BTreeMap<[u8; 32], Mark>,
    /// After the last sound record.
    pub end: Cursor,
    /// That record's time.
    pub end_time: i64,
    /// After the last record of a kind that a power cut does not undo.
    pub synced: Cursor,
    pub first_part: u64,
    pub trimmed_to: u64,
    flaws: Vec<Flaw>,
    has_parts: bool,

    pub nodes: BTreeMap<String, NodeEntry>,
    pub holds: BTreeMap<String, Hold>,

    pub segments: BTreeMap<String, Listed>,
    pub retention: BTreeMap<Digest, Retention>,
    pub last_pruned: Option<Moment>,
    pub contact: Option<Contact>,
    pub last_arrival: Option<i64>,
}

/// When something was recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    pub mark: Mark,
    pub time: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// This part does not follow the one before it.
    Break(u64),
    Forged(u64),
    Damaged(u64),
}

#[derive(Debug)]
pub struct NodeEntry {
    pub login: String,
    pub added: Moment,
}

#[derive(Clone, Debug)]
pub struct Hold {
    pub hosts: Vec<String>,
    pub since: i64,
    pub reason: String,
    pub placed: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Listed {
    pub first: Moment,
    /// When the server was about to create the file.
    pub begun: Option<Mark>,
    /// When the last of `len` was recorded.
    pub last: Moment,
    pub len: u64,
    /// The times of its first and last arrivals.
    pub span: Option<(i64, i64)>,
    /// How long the agent said that its own copy is.
    pub owed: u64,
    /// Once it is whole.
    pub digest: Option<Digest>,
    /// Of its first `len` bytes, until then.
    start_digest: Option<Digest>,
    pub is_pruned: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Retention {
    /// The run and index of the first segment that was not pruned.
    pub kept_from: (u64, u64),
    pub time: i64,
    pub policy: String,
}

#[derive(Clone, Debug)]
pub struct Contact {
    pub time: i64,
    pub is_connected: bool,
    /// The agent's address, or why it left.
    pub detail: String,
}

impl Listing {
    /// `visit` also gets each entry.
    pub fn take_part<'a>(&mut self, number: u64, bytes: &'a [u8], visit: impl FnMut(&Cursor, i64, Entry<'a>)) {
        self.take_from(Cursor::start_of(number), bytes, visit);
    }

    /// Takes what the last part has after [`Self::end`].
    pub fn take_more<'a>(&mut self, bytes: &'a [u8], visit: impl FnMut(&Cursor, i64, Entry<'a>)) {
        self.take_from(self.end.clone(), bytes, visit);
    }

    fn take_from<'a>(&mut self, mut cursor: Cursor, bytes: &'a [u8], mut visit: impl FnMut(&Cursor, i64, Entry<'a>)) {
        let (number, is_first) = (cursor.mark.part, !core::mem::replace(&mut self.has_parts, true));
        let expected = if is_first { (0, Digest::default()) } else { (self.end.mark.part + 1, self.end.hash) };
        if is_first {
            self.first_part = number;
        }
        let rest = cursor.read(bytes, |cursor, time, entry| {
            if let Entry::Part { subject, previous, .. } = entry {
                if !is_first && subject != self.subject {
                    self.flaws.push(Flaw::Forged(number));
                } else if (number, previous) != expected {
                    self.flaws.push(Flaw::Break(number));
                }
                self.subject = subject.to_owned();
            }
            if !matches!(entry, Entry::Connected { .. } | Entry::Begun { .. }) {
                self.synced = cursor.clone();
            }
            self.signed_up_to.extend(cursor.signer.map(|key| (key, cursor.mark)));
            self.take(Moment { mark: cursor.mark, time }, entry);
            visit(cursor, time, entry);
        });
        self.end = cursor;
        match rest {
            Rest::Nothing | Rest::Torn => {}
            Rest::Damaged => self.flaws.push(Flaw::Damaged(number)),
            Rest::Forged => self.flaws.push(Flaw::Forged(number)),
        }
    }

    /// Trimming explains the breaks before the first part that it kept.
    pub fn flaws(&self) -> impl Iterator<Item = Flaw> {
        self.flaws.iter().copied().filter(|flaw| !matches!(flaw, Flaw::Break(part @ 1..) if *part <= self.trimmed_to))
    }

    fn take(&mut self, moment: Moment, entry: Entry) {
        let time = moment.time;
        self.end_time = time;
        match entry {
            Entry::Signer { key, certificate } => drop(self.signers.insert((key, certificate.to_owned()))),
            Entry::Node { folder, login } => {
                self.nodes.entry(folder.to_owned()).or_insert(NodeEntry { login: login.to_owned(), added: moment });
            }
            Entry::Hold { name, hosts, since, reason } => {
                let hosts = hosts.lines().map(str::to_owned).collect();
                self.holds.insert(name.to_owned(), Hold { hosts, since, reason: reason.to_owned(), placed: time });
            }
            Entry::Release { name } => drop(self.holds.remove(name)),
            Entry::Connected { peer } => {
                self.contact = Some(Contact { time, is_connected: true, detail: peer.to_owned() })
            }
            Entry::Disconnected { reason } => {
                self.contact = Some(Contact { time, is_connected: false, detail: reason.to_owned() });
            }
            Entry::Owed { name, len } => self.segment(name, moment).owed = len,
            Entry::Begun { name } => {
                // What the server had of it, if anything, is not forgotten unless it was pruned.
                self.segments
                    .extract_if(name.to_owned()..=name.to_owned(), |_, listed| listed.is_pruned)
                    .for_each(drop);
                self.segment(name, moment).begun.get_or_insert(moment.mark);
            }
            Entry::Arrived { name, len, at, digest } => {
                self.segment(name, moment).grow(len, digest, at, moment);
                self.last_arrival = Some(at);
            }
            Entry::Whole { name, len, digest } => {
                let listed = self.segment(name, moment);
                if listed.digest.is_none() {
                    listed.grow(len, None, time, moment);
                    (listed.len, listed.digest, listed.last) = (len, Some(digest), moment);
                }
            }
            Entry::Pruned { name } => (self.segment(name, moment).is_pruned, self.last_pruned) = (true, Some(moment)),
            Entry::Retention { chain, run, index, policy } => {
                let retention = Retention { kept_from: (run, index), time, policy: policy.to_owned() };
                if self.retention.get(&chain).is_none_or(|known| known.kept_from < retention.kept_from) {
                    self.retention.insert(chain, retention);
                }
            }
            Entry::Trimmed { first_part } => self.trimmed_to = self.trimmed_to.max(first_part),
            Entry::Part { .. } | Entry::Unknown => {}
        }
    }

    fn segment(&mut self, name: &str, moment: Moment) -> &mut Listed {
        if !self.segments.contains_key(name) {
            self.segments.insert(name.to_owned(), Listed { first: moment, last: moment, ..Listed::default() });
        }
        self.segments.get_mut(name).expect("it is there now")
    }
}

impl Listed {
    /// The server expects more of it.
    pub fn is_pending(&self) -> bool {
        self.digest.is_none() && !self.is_pruned
    }

    /// When the server last had news of it.
    pub fn last_time(&self) -> i64 {
        self.span.map_or(self.first.time, |(_, last)| last)
    }

    /// Of its first `len` bytes.
    pub fn signed_digest(&self) -> Option<Digest> {
        self.digest.or(self.start_digest)
    }

    fn grow(&mut self, len: u64, digest: Option<Digest>, at: i64, moment: Moment) {
        if len > self.len && self.digest.is_none() {
            (self.len, self.start_digest, self.last) = (len, digest, moment);
            self.span = Some((self.span.map_or(at, |(first, _)| first), at));
        }
    }
}
