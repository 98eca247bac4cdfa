//! A bundle: some of a store's files in one file, for someone outside. This is only its envelope.
//!
//! Nobody signs the envelope. Its digests catch damage, and the server's manifests inside catch forgery.

use alloc::collections::BTreeSet;
use core::ops::Range;

use serde::{Deserialize, Serialize};

use crate::bytes::ByteReader;
use crate::prelude::*;
use crate::segment::EXTENSION as SEGMENT_EXTENSION;
use crate::sha256;
use crate::text::is_plain_name;

pub const EXTENSION: &str = "wsb";
pub const HEADER: &[u8; 10] = b"WSBUNDLE\x01\0";
/// The length and digest of the contents, and a mark.
pub const TRAILER_BYTES: usize = 48;
/// Room for about a million members.
pub const MAX_CONTENTS_BYTES: u64 = 256 << 20;
/// The member that is encrypted to the recipient.
pub const ENCLOSURE: &str = "enclosure.age";
/// The folder of the members that are timestamps.
pub const TIMESTAMPS: &str = "timestamps";

const END_MARK: &[u8; 8] = b"WSB.END\n";
const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// As `age1...`.
    pub recipient: String,
    /// Patterns. With none, every host.
    pub hosts: Vec<String>,
    /// The period that was asked for, in nanoseconds since 1970.
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub exported: i64,
    /// In the order of their bytes.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub bytes: u64,
    /// In hex. A segment has none, since its manifest has one.
    pub sha256: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a bundle; give the file that `winseal export` wrote")]
    NoBundle,
    #[error("it is a bundle of version {0}, and this winseal reads version 1; use a later winseal")]
    OtherVersion(u16),
    #[error("it is cut short, or has bytes after its end; ask for another copy")]
    Cut,
    #[error("its list of contents is damaged or was changed; ask for another copy")]
    Damaged,
}

/// Where the contents are in a file of `len` bytes, with these first and last bytes.
pub fn find_contents(start: &[u8], trailer: &[u8], len: u64) -> Result<Range<u64>, Error> {
    match ByteReader(start.strip_prefix(&HEADER[..8]).ok_or(Error::NoBundle)?).u16() {
        Ok(1) => {}
        version => return Err(version.map_or(Error::Cut, Error::OtherVersion)),
    }
    let end = len.checked_sub(TRAILER_BYTES as u64).filter(|_| trailer.ends_with(END_MARK)).ok_or(Error::Cut)?;
    let bytes = ByteReader(trailer).u64().ok().filter(|bytes| *bytes <= MAX_CONTENTS_BYTES);
    bytes.and_then(|bytes| end.checked_sub(bytes)).map(|start| start..end).ok_or(Error::Damaged)
}

impl Contents {
    /// `bytes` are those that [`find_contents`] found at `start`. Every byte before them must belong to a member.
    pub fn parse(bytes: &[u8], trailer: &[u8], start: u64) -> Result<Self, Error> {
        let parsed = (trailer_of(bytes) == trailer).then(|| serde_json::from_slice::<Self>(bytes).ok());
        let contents = parsed.flatten().ok_or(Error::Damaged)?;
        let mut names = BTreeSet::new();
        let is_sound = contents.members.iter().all(|member| member.is_valid() && names.insert(&member.name));
        let end = contents.members.iter().try_fold(HEADER.len() as u64, |end, member| end.checked_add(member.bytes));
        if is_sound && end == Some(start) { Ok(contents) } else { Err(Error::Damaged) }
    }

    /// With the trailer.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("it has only text and numbers");
        bytes.extend(trailer_of(&bytes));
        bytes
    }

    /// Each with the offset of its bytes.
    pub fn placed(&self) -> impl Iterator<Item = (u64, &Member)> {
        self.members.iter().scan(HEADER.len() as u64, |end, member| {
            Some((core::mem::replace(end, end.saturating_add(member.bytes)), member))
        })
    }
}

impl Member {
    pub fn is_segment(&self) -> bool {
        self.name.rsplit_once('.').is_some_and(|(_, extension)| extension == SEGMENT_EXTENSION)
    }

    pub fn is_valid(&self) -> bool {
        let names: Vec<&str> = self.name.split('/').collect();
        let is_in_place = match names[..] {
            [name] => name == ENCLOSURE,
            [TIMESTAMPS, _] => !self.is_segment(),
            [store, _] | [store, _, _] => store.bytes().all(|digit| digit.is_ascii_digit()),
            _ => false,
        };
        is_in_place
            && self.name.len() <= MAX_NAME_BYTES
            && names.iter().all(|name| is_plain_name(name))
            && self.sha256.is_none() == self.is_segment()
    }
}

fn trailer_of(contents: &[u8]) -> Vec<u8> {
    [&(contents.len() as u64).to_le_bytes()[..], &sha256(contents), END_MARK].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(members: &[(&str, u64)], stored: usize) -> Result<Contents, Error> {
        let member = |(name, bytes): &(&str, u64)| {
            let sha256 = (!name.ends_with(".wseg")).then(String::new);
            Member { name: (*name).to_owned(), bytes: *bytes, sha256 }
        };
        let contents = Contents { members: members.iter().map(member).collect(), ..Contents::default() };
        let file = [&HEADER[..], &vec![0; stored], &contents.encode()].concat();
        let trailer = &file[file.len() - TRAILER_BYTES..];
        let Range { start, end } = find_contents(&file, trailer, file.len() as u64)?;
        Contents::parse(&file[start as usize..end as usize], trailer, start)
    }

    #[test]
    fn members_fill_the_file_and_have_each_a_place_of_their_own() {
        let sound = with(&[("0/web/a.wseg", 5), (ENCLOSURE, 2), ("timestamps/a.tsr", 0)], 7).unwrap();
        assert_eq!(Vec::from_iter(sound.placed().map(|(offset, _)| offset)), [10, 15, 17]);
        for (members, stored) in [
            (&[("0/a.wseg", 5)][..], 6),
            (&[("0/a.wseg", 1), ("0/a.wseg", 1)], 2),
            (&[("0/a.wseg", u64::MAX), ("0/b.wseg", 2)], 1),
            (&[("0/../a.wseg", 1)], 1),
            (&[("/0/a.wseg", 1)], 1),
            (&[("a.wseg", 1)], 1),
            (&[("timestamps/a.wseg", 1)], 1),
        ] {
            assert_eq!(with(members, stored), Err(Error::Damaged), "{members:?}");
        }
    }
}
