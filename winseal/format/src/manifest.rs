//! The server's manifests: signed, hash-chained records of what it was given and what it removed.
//!
//! Each record's signature covers all records before it, so a reader need check only the last
//! signature of each signer.

use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::bytes::{ByteReader, Malformed, Put};
use crate::prelude::*;
use crate::secret::SigningSeed;
use crate::{Digest, sha256};

pub const EXTENSION: &str = "wman";
/// A part is ended once it is this long.
pub const FULL_PART_BYTES: u64 = 1 << 20;
pub const MAX_PART_BYTES: usize = 4 << 20;
/// Keeps a record far below the difference of the two above.
pub const MAX_ENTRIES: usize = 1000;
/// The subject of the manifest of a whole store. That of a node is its folder's name.
pub const STORE_SUBJECT: &str = ".";

const MAGIC: &[u8; 8] = b"WSMANI\x01\0";
const SIGNATURE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// The first of each part.
    Part {
        subject: &'a str,
        number: u64,
        previous: Digest,
    },
    /// The key that signs from this record on, and the server's SSH signature of it.
    Signer {
        key: [u8; 32],
        certificate: &'a str,
    },

    /// A new folder, and the SSH key that made it.
    Node {
        folder: &'a str,
        login: &'a str,
    },
    /// Nothing of these hosts that arrived from `since` on may be pruned. They are patterns, a line each.
    Hold {
        name: &'a str,
        hosts: &'a str,
        since: i64,
        reason: &'a str,
    },
    Release {
        name: &'a str,
    },

    Connected {
        peer: &'a str,
    },
    Disconnected {
        reason: &'a str,
    },
    /// The agent has this much of a segment, and will send newer ones first.
    Owed {
        name: &'a str,
        len: u64,
    },
    /// The agent is about to send a segment of which the server has nothing.
    Begun {
        name: &'a str,
    },
    /// This much was there at that time, and is now on disk. The first release gave no digest of it.
    Arrived {
        name: &'a str,
        len: u64,
        at: i64,
        digest: Option<Digest>,
    },
    Whole {
        name: &'a str,
        len: u64,
        digest: Digest,
    },
    Pruned {
        name: &'a str,
    },
    /// All of a chain before this segment of this run has been pruned.
    Retention {
        chain: Digest,
        run: u64,
        index: u64,
        policy: &'a str,
    },
    /// The parts before this one spoke only of what is pruned, and were removed.
    Trimmed {
        first_part: u64,
    },
    /// From a later version.
    Unknown,
}

pub struct Signer {
    pair: Ed25519KeyPair,
    pub certificate: String,
}

/// A place between two records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub part: u64,
    pub offset: u64,
}

/// How far a part has been read or written.
#[derive(Clone, Debug, Default)]
pub struct Cursor {
    pub mark: Mark,
    /// Of every record so far.
    pub hash: Digest,
    /// The key that signed the last record.
    pub(crate) signer: Option<[u8; 32]>,
}

/// What is left of a part after its last sound record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Nothing,
    /// A write is in progress or was interrupted.
    Torn,
    Damaged,
    /// What was read bears a wrong signature.
    Forged,
}

pub fn part_name(number: u64) -> String {
    format!("manifest-{number:08}.{EXTENSION}")
}

pub fn part_number(name: &str) -> Option<u64> {
    let number = name.strip_prefix("manifest-")?.split('.').next()?.parse().ok()?;
    (name == part_name(number) && number < u64::MAX).then_some(number)
}

impl Signer {
    /// `certify` signs the public key with the server's SSH key.
    pub fn new<E>(
        SigningSeed(seed): &SigningSeed,
        certify: impl FnOnce(&[u8]) -> Result<String, E>,
    ) -> Result<Self, E> {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed");
        Ok(Self { certificate: certify(pair.public_key().as_ref())?, pair })
    }

    pub fn key(&self) -> [u8; 32] {
        self.pair.public_key().as_ref().try_into().expect("an Ed25519 key has 32 bytes")
    }
}

impl Cursor {
    pub fn start_of(part: u64) -> Self {
        Self { mark: Mark { part, offset: 0 }, ..Self::default() }
    }

    /// The cursor for writing the part that follows this one.
    #[must_use]
    pub fn next_part(&self) -> Self {
        Self { hash: self.hash, ..Self::start_of(self.mark.part + 1) }
    }

    pub fn is_signed_by(&self, signer: &Signer) -> bool {
        self.signer == Some(signer.key())
    }

    /// The bytes to append to the part for one record. The cursor moves past them.
    pub fn write(&mut self, subject: &str, signer: &Signer, time: i64, entries: &[Entry]) -> Vec<u8> {
        let (is_first, mut body) = (self.mark.offset == 0, time.to_le_bytes().to_vec());
        if is_first {
            Entry::Part { subject, number: self.mark.part, previous: self.hash }.write(&mut body);
        }
        if self.signer.replace(signer.key()) != self.signer {
            Entry::Signer { key: signer.key(), certificate: &signer.certificate }.write(&mut body);
        }
        entries.iter().for_each(|entry| entry.write(&mut body));
        self.hash = chained(&self.hash, &body);

        let mut record = Vec::new();
        record.put_string(&body);
        record.extend(signer.pair.sign(&self.hash).as_ref());
        record.extend(crc32fast::hash(&record).to_le_bytes());
        let bytes = if is_first { [MAGIC, &record[..]].concat() } else { record };
        self.mark.offset += bytes.len() as u64;
        bytes
    }

    /// Reads the bytes that follow the cursor. `visit` gets each entry, with its record's time and the
    /// cursor after that record.
    pub fn read<'a>(&mut self, mut bytes: &'a [u8], mut visit: impl FnMut(&Self, i64, Entry<'a>)) -> Rest {
        let (mut unchecked, mut entries) = (None, Vec::new());
        let rest = loop {
            let start = if self.mark.offset == 0 { bytes.strip_prefix(MAGIC) } else { Some(bytes) };
            let Some(Ok(record)) = start.map(|start| Record::parse(start, &mut entries)) else {
                break describe_rest(bytes, self.mark.offset == 0);
            };
            let signer = entries.iter().take(2).find_map(|entry| match entry {
                Entry::Signer { key, .. } => Some(*key),
                _ => None,
            });
            if signer.is_some() && !self.is_signed(unchecked) {
                return Rest::Forged;
            }
            match (self.mark.offset, entries.first()) {
                (0, Some(Entry::Part { number, previous, .. })) if *number == self.mark.part => self.hash = *previous,
                (0, _) | (_, Some(Entry::Part { .. })) => return Rest::Forged,
                _ => {}
            }
            self.signer = signer.or(self.signer);
            self.hash = chained(&self.hash, record.body);
            self.mark.offset += (bytes.len() - record.rest.len()) as u64;
            (bytes, unchecked) = (record.rest, Some(record.signature));
            entries.iter().for_each(|entry| visit(self, record.time, *entry));
        };
        if self.is_signed(unchecked) { rest } else { Rest::Forged }
    }

    fn is_signed(&self, signature: Option<&[u8]>) -> bool {
        let holds =
            |signature| Some(UnparsedPublicKey::new(&ED25519, self.signer?).verify(&self.hash, signature).is_ok());
        signature.is_none_or(|signature| holds(signature) == Some(true))
    }
}

struct Record<'a> {
    time: i64,
    body: &'a [u8],
    signature: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Record<'a> {
    fn parse(bytes: &'a [u8], entries: &mut Vec<Entry<'a>>) -> Result<Self, Malformed> {
        let mut reader = ByteReader(bytes);
        let (body, signature) = (reader.string()?, reader.take(SIGNATURE_BYTES)?);
        if crc32fast::hash(&bytes[..bytes.len() - reader.0.len()]) != reader.u32()? {
            return Err(Malformed);
        }
        let mut fields = ByteReader(body);
        let time = fields.u64()? as i64;
        entries.clear();
        while !fields.0.is_empty() && entries.len() < MAX_ENTRIES + 2 {
            entries.push(Entry::read(&mut fields)?);
        }
        fields.finish().map(|()| Self { time, body, signature, rest: reader.0 })
    }
}

fn describe_rest(rest: &[u8], is_start: bool) -> Rest {
    let written = &rest[..rest.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
    let record_bytes = ByteReader(written).u32().map_or(usize::MAX, |len| 4 + len as usize + SIGNATURE_BYTES + 4);
    match rest {
        // A part appears with its first record or not at all.
        _ if is_start => Rest::Damaged,
        [] => Rest::Nothing,
        _ if written.len() < record_bytes && (written.len() < 4 || record_bytes < MAX_PART_BYTES) => Rest::Torn,
        _ => Rest::Damaged,
    }
}

fn chained(previous: &Digest, body: &[u8]) -> Digest {
    sha256(&[b"winseal manifest", &previous[..], body].concat())
}

impl<'a> Entry<'a> {
    /// Later versions may add kinds, and fields at the end of a kind.
    fn read(record: &mut ByteReader<'a>) -> Result<Self, Malformed> {
        let (kind, len) = (record.u8()?, record.count(MAX_PART_BYTES)?);
        let fields = &mut ByteReader(record.take(len)?);
        let text = |fields: &mut ByteReader<'a>| {
            let len = fields.count(MAX_PART_BYTES)?;
            str::from_utf8(fields.take(len)?).map_err(|_| Malformed)
        };
        Ok(match kind {
            1 => Self::Part { subject: text(fields)?, number: fields.varint()?, previous: fields.array()? },
            2 => Self::Signer { key: fields.array()?, certificate: text(fields)? },
            3 => Self::Node { folder: text(fields)?, login: text(fields)? },
            4 => Self::Hold {
                name: text(fields)?,
                hosts: text(fields)?,
                since: fields.u64()? as i64,
                reason: text(fields)?,
            },
            5 => Self::Release { name: text(fields)? },
            6 => Self::Connected { peer: text(fields)? },
            7 => Self::Disconnected { reason: text(fields)? },
            8 => Self::Owed { name: text(fields)?, len: fields.varint()? },
            9 => Self::Begun { name: text(fields)? },
            10 => Self::Arrived {
                name: text(fields)?,
                len: fields.varint()?,
                at: fields.u64()? as i64,
                digest: fields.array().ok(),
            },
            11 => Self::Whole { name: text(fields)?, len: fields.varint()?, digest: fields.array()? },
            12 => Self::Pruned { name: text(fields)? },
            13 => Self::Retention {
                chain: fields.array()?,
                run: fields.varint()?,
                index: fields.varint()?,
                policy: text(fields)?,
            },
            14 => Self::Trimmed { first_part: fields.varint()? },
            _ => Self::Unknown,
        })
    }

    fn write(&self, record: &mut Vec<u8>) {
        use Field::{Bytes, Number, Text, Time};
        let (kind, fields): (u8, &[Field]) = match *self {
            Self::Part { subject, number, previous } => (1, &[Text(subject), Number(number), Bytes(previous)]),
            Self::Signer { key, certificate } => (2, &[Bytes(key), Text(certificate)]),
            Self::Node { folder, login } => (3, &[Text(folder), Text(login)]),
            Self::Hold { name, hosts, since, reason } => (4, &[Text(name), Text(hosts), Time(since), Text(reason)]),
            Self::Release { name } => (5, &[Text(name)]),
            Self::Connected { peer } => (6, &[Text(peer)]),
            Self::Disconnected { reason } => (7, &[Text(reason)]),
            Self::Owed { name, len } => (8, &[Text(name), Number(len)]),
            Self::Begun { name } => (9, &[Text(name)]),
            Self::Arrived { name, len, at, digest: None } => (10, &[Text(name), Number(len), Time(at)]),
            Self::Arrived { name, len, at, digest: Some(digest) } => {
                (10, &[Text(name), Number(len), Time(at), Bytes(digest)])
            }
            Self::Whole { name, len, digest } => (11, &[Text(name), Number(len), Bytes(digest)]),
            Self::Pruned { name } => (12, &[Text(name)]),
            Self::Retention { chain, run, index, policy } => {
                (13, &[Bytes(chain), Number(run), Number(index), Text(policy)])
            }
            Self::Trimmed { first_part } => (14, &[Number(first_part)]),
            Self::Unknown => (0, &[]),
        };
        let mut bytes = Vec::new();
        for field in fields {
            match field {
                Text(text) => {
                    bytes.put_varint(text.len() as u64);
                    bytes.extend(text.as_bytes());
                }
                Number(number) => bytes.put_varint(*number),
                Time(time) => bytes.extend(time.to_le_bytes()),
                Bytes(array) => bytes.extend(array),
            }
        }
        record.push(kind);
        record.put_varint(bytes.len() as u64);
        record.extend(bytes);
    }
}

enum Field<'a> {
    Text(&'a str),
    Number(u64),
    Time(i64),
    Bytes([u8; 32]),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signer(seed: u8) -> Signer {
        Signer::new(&SigningSeed([seed; 32]), |_| Ok::<_, ()>("certificate".to_owned())).unwrap()
    }

    fn read(part: &[u8]) -> (Vec<Entry<'_>>, Rest) {
        let mut entries = Vec::new();
        let rest = Cursor::start_of(0).read(part, |_, _, entry| entries.push(entry));
        (entries, rest)
    }

    #[test]
    fn entries_come_back_and_no_cut_or_flipped_bit_goes_unnoticed() {
        let entries = [
            Entry::Node { folder: "a", login: "b" },
            Entry::Hold { name: "a", hosts: "b\nc", since: -1, reason: "d" },
            Entry::Release { name: "a" },
            Entry::Connected { peer: "a" },
            Entry::Disconnected { reason: "a" },
            Entry::Owed { name: "a", len: 1 },
            Entry::Begun { name: "a" },
            Entry::Arrived { name: "a", len: 1 << 40, at: 3, digest: None },
            Entry::Arrived { name: "a", len: 1, at: 3, digest: Some([3; 32]) },
            Entry::Whole { name: "a", len: 2, digest: [4; 32] },
            Entry::Pruned { name: "a" },
            Entry::Retention { chain: [5; 32], run: 6, index: 7, policy: "a" },
            Entry::Trimmed { first_part: 8 },
        ];
        let (mut cursor, signer) = (Cursor::default(), signer(1));
        let first = cursor.write("web", &signer, 1, &entries[..3]);
        let part = [&first[..], &cursor.write("web", &signer, 2, &entries[3..])].concat();
        assert_eq!((&read(&part).0[2..], read(&part).1), (&entries[..], Rest::Nothing));

        for position in first.len() + 1..part.len() {
            assert_eq!((read(&part[..position]).0.len(), read(&part[..position]).1), (5, Rest::Torn));
            let mut flipped = part.clone();
            flipped[position] ^= 1;
            assert!(read(&flipped).0.len() == 5 && read(&flipped).1 != Rest::Nothing);
        }
    }

    #[test]
    fn a_later_signer_does_not_cover_for_a_forged_record() {
        let (mut cursor, genuine) = (Cursor::default(), signer(1));
        let mut part = cursor.write("web", &genuine, 1, &[]);
        // The forger does not announce a key of its own.
        cursor.signer = Some(signer(2).key());
        part.extend(cursor.write("web", &signer(2), 2, &[Entry::Pruned { name: "a" }]));
        assert_eq!(read(&part).1, Rest::Forged);
        part.extend(cursor.write("web", &genuine, 3, &[]));
        assert_eq!(read(&part).1, Rest::Forged);
    }
}
