//! Writes a bundle while the verifier reads its period. The files are copied on a thread of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{self, SHA256};
use winseal_format::bundle::{Contents, ENCLOSURE, HEADER, MAX_CONTENTS_BYTES, Member, TIMESTAMPS};
use winseal_format::text::is_plain_name;
use winseal_verify::bundle::export::{Bytes, Disclosed, Exhibit, Selection};
use winseal_verify::finding::Verdict;
use winseal_verify::report::Report;
use winseal_verify::source::{Location, Stretch};
use winseal_verify::timestamps::Timestamp;

use crate::events::read::{Inquiry, unboxed};
use crate::files::age_keys::{Recipient, encrypt};
use crate::files::direct::DirectWriter;
use crate::files::folders::path_of;
use crate::files::{Doing, Draft, now, timestamps};
use crate::places::Places;

const BYTES_A_READ: usize = 8 << 20;
/// How far the verifier may be ahead of the copying.
const WAITING_FILES: usize = 1024;

pub struct Exported {
    pub report: Report,
    pub hosts: BTreeMap<String, Disclosed>,
    /// What it has without a key.
    pub unreadable: Vec<Location>,
    pub has_store: bool,
    pub bytes: u64,
}

struct Writer<'a> {
    file: DirectWriter<'a>,
    path: &'a Path,
    places: &'a Places,
    members: Vec<Member>,
    /// The stores' own folders, in the order of their numbers.
    stores: Vec<Location>,
    /// The names in the bundle of folders whose own will not do.
    renamed: BTreeMap<Location, String>,
    has_store: bool,
}

/// The file appears whole or not at all, and never over another.
pub fn export(inquiry: &Inquiry, stamps: &[Timestamp], recipient: &Recipient, path: &Path) -> Result<Exported> {
    let (draft, request) = (Draft::create(path)?, &inquiry.request);
    let (members, stores, renamed) = Default::default();
    let file = DirectWriter::new(&draft.file).doing("write", path)?;
    let mut writer = Writer { file, path, places: &inquiry.places, members, stores, renamed, has_store: false };
    writer.file.append(&HEADER[..]).doing("write", path)?;

    let (report, mut enclosure, hosts, unreadable, lacking) = std::thread::scope(|scope| {
        let (sender, exhibits) = mpsc::sync_channel(WAITING_FILES);
        let copying = scope.spawn(|| exhibits.into_iter().try_for_each(|exhibit| writer.add_exhibit(exhibit)));
        let selected = {
            let mut put = move |exhibit| sender.send(exhibit).map_err(|_| "the bundle cannot be written".into());
            let mut selection = Selection::new(&mut put);
            let report = inquiry.export(&mut selection);
            report.map(|report| (report, selection.enclosure, selection.hosts, selection.unreadable, selection.lacking))
        };
        copying.join().expect("copying does not panic").and(selected)
    })?;
    // The recipient would take it for one that was withheld.
    if let Some(file) = lacking.first().filter(|_| report.verdict != Verdict::Tampered) {
        bail!(
            "this copy lacks some of {file}, which the period needs; export from the server, or give an earlier --until"
        );
    }
    ensure!(!hosts.is_empty(), "these hosts have no records in that period, so no bundle was written");

    for (name, bytes) in stamps.iter().flat_map(timestamps::files_of) {
        writer.add_bytes(format!("{TIMESTAMPS}/{name}"), bytes)?;
    }
    enclosure.findings.clone_from(&report.findings);
    writer
        .add_bytes(ENCLOSURE.to_owned(), &encrypt(&serde_json::to_vec(&enclosure)?, std::slice::from_ref(recipient)))?;
    let Writer { file, members, has_store, .. } = writer;
    file.finish().doing("write", path)?;
    let mut names = BTreeSet::new();
    if let Some(Member { name, .. }) = members.iter().find(|member| !member.is_valid() || !names.insert(&member.name)) {
        bail!("a bundle cannot hold {name}; give each folder once, and its files the names that they had");
    }
    let (recipient, since, until) = (recipient.to_string(), request.period.since, request.period.until);
    let contents =
        Contents { recipient, hosts: request.hosts.clone(), since, until, exported: now(), members }.encode();
    ensure!(contents.len() as u64 <= MAX_CONTENTS_BYTES, "that is too many files for one bundle; export fewer hosts");
    (&draft.file).write_all(&contents).doing("write", path)?;
    let bytes = draft.file.metadata().doing("examine", path)?.len();
    draft.finish()?;
    Ok(Exported { report, hosts, unreadable, has_store, bytes })
}

impl Writer<'_> {
    fn add_exhibit(&mut self, Exhibit { folder, is_store, name, bytes }: Exhibit) -> Result<()> {
        self.has_store |= is_store;
        let (file, name) = (folder.join(&name), format!("{}/{name}", self.name_of(&folder, is_store)));
        let len = match bytes {
            Bytes::Made(bytes) => return self.add_bytes(name, &bytes),
            Bytes::Start(len) => len,
        };
        let mut member = Member { name, bytes: len, sha256: None };
        let mut hash = (!member.is_segment()).then(|| digest::Context::new(&SHA256));
        let mut copied = 0;
        if hash.is_none() && self.places.is_on_disk(&file) {
            let start = File::open(path_of(&file)).doing("read", path_of(&file))?.take(len);
            copied = self.file.append(start).doing("write", self.path)?;
        }
        while copied < len {
            let most = BYTES_A_READ.min((len - copied) as usize);
            let read = self.places.read_now(&[Stretch { file: file.clone(), offset: copied, most }]).pop();
            let bytes = read.context("it was asked for")?.map_err(unboxed)?;
            ensure!(!bytes.is_empty(), "{file} has become shorter since it was verified; export again");
            hash.iter_mut().for_each(|hash| hash.update(&bytes));
            self.file.append(&bytes[..]).doing("write", self.path)?;
            copied += bytes.len() as u64;
        }
        member.sha256 = hash.map(|hash| hex::encode(hash.finish()));
        self.members.push(member);
        Ok(())
    }

    fn add_bytes(&mut self, name: String, bytes: &[u8]) -> Result<()> {
        self.members.push(Member {
            name,
            bytes: bytes.len() as u64,
            sha256: Some(hex::encode(winseal_format::sha256(bytes))),
        });
        Ok(self.file.append(bytes).map(drop).doing("write", self.path)?)
    }

    /// A store gets a number, so that the bundle says nothing of where it was.
    fn name_of(&mut self, folder: &Location, is_store: bool) -> String {
        // This drops a slash at its end.
        let folder = folder.join("").parent();
        let store = if is_store { folder.clone() } else { folder.parent() };
        let number = self.stores.iter().position(|known| *known == store).unwrap_or_else(|| {
            self.stores.push(store);
            self.stores.len() - 1
        });
        let count = self.renamed.len();
        match folder.name() {
            _ if is_store => number.to_string(),
            name if is_plain_name(&name) => format!("{number}/{name}"),
            _ => format!("{number}/{}", self.renamed.entry(folder).or_insert_with(|| format!("folder-{count}"))),
        }
    }
}
