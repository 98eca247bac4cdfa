//! A bundle taken apart, so that it can be changed as a dishonest exporter would: with a sound envelope.

use std::path::Path;

use winseal::files::age_keys::{encrypt, parse_recipient};
use winseal_format::bundle::{Contents, ENCLOSURE, HEADER, Member, TRAILER_BYTES, find_contents};
use winseal_format::sha256;
use winseal_verify::bundle::Enclosure;
use winseal_verify::identities::Identities;

#[derive(Clone)]
pub struct Unbundled {
    pub contents: Contents,
    /// By name, in the bundle's order.
    pub members: Vec<(String, Vec<u8>)>,
}

impl Unbundled {
    pub fn read(path: &Path) -> Self {
        Self::parse(&std::fs::read(path).unwrap()).unwrap()
    }

    pub fn parse(file: &[u8]) -> Option<Self> {
        let trailer = &file[file.len().saturating_sub(TRAILER_BYTES)..];
        let place = find_contents(file, trailer, file.len() as u64).ok()?;
        let contents = Contents::parse(&file[place.start as usize..place.end as usize], trailer, place.start).ok()?;
        let member =
            |(offset, it): (u64, &Member)| (it.name.clone(), file[offset as usize..][..it.bytes as usize].to_vec());
        Some(Self { members: contents.placed().map(member).collect(), contents })
    }

    pub fn encode(&self) -> Vec<u8> {
        let describe = |(name, bytes): &(String, Vec<u8>)| {
            let sha256 = (!name.ends_with(".wseg")).then(|| hex::encode(sha256(bytes)));
            Member { name: name.clone(), bytes: bytes.len() as u64, sha256 }
        };
        let contents = Contents { members: self.members.iter().map(describe).collect(), ..self.contents.clone() };
        let members = self.members.iter().flat_map(|(_, bytes)| bytes);
        HEADER.iter().chain(members).chain(&contents.encode()).copied().collect()
    }

    /// The positions of the members that have all of these in their names.
    pub fn find(&self, words: &[&str]) -> Vec<usize> {
        (0..self.members.len()).filter(|at| words.iter().all(|word| self.members[*at].0.contains(word))).collect()
    }

    /// The first such member's bytes.
    pub fn bytes(&mut self, words: &[&str]) -> &mut Vec<u8> {
        let position = self.find(words)[0];
        &mut self.members[position].1
    }

    pub fn remove(&mut self, words: &[&str]) {
        let positions = self.find(words);
        assert!(!positions.is_empty(), "no member has {words:?} in its name");
        positions.into_iter().rev().for_each(|position| drop(self.members.remove(position)));
    }

    pub fn enclosure(&mut self, recipient: &Identities) -> Enclosure {
        serde_json::from_slice(&recipient.decrypt(self.bytes(&[ENCLOSURE])).unwrap()).unwrap()
    }

    pub fn enclose(&mut self, enclosure: &Enclosure) {
        let recipient = parse_recipient(&self.contents.recipient).unwrap();
        *self.bytes(&[ENCLOSURE]) = encrypt(&serde_json::to_vec(enclosure).unwrap(), &[recipient]);
    }
}
