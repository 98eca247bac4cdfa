//! A bundle's members, as the files of a store.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use winseal_format::bundle::{Contents, ENCLOSURE, EXTENSION, HEADER, TIMESTAMPS, TRAILER_BYTES, find_contents};
use winseal_verify::source::{Failure, Location, Stretch};
use winseal_verify::timestamps::Timestamp;

use crate::files::folders::location_of;
use crate::files::{Doing, Error, read_start, timestamps};
use crate::places::tree::{Pending, Snapshot, Tree, relative};
use crate::wire::reading::FileState;

/// Of the members that are read whole. The keys of a million segments fit.
const MAX_MEMBER_BYTES: u64 = 256 << 20;
const MAX_TIMESTAMP_BYTES: u64 = 1 << 30;

pub struct Bundle {
    pub root: Location,
    pub contents: Contents,
    path: PathBuf,
    file: Arc<File>,
    /// By name, each one's offset and length.
    members: BTreeMap<String, (u64, u64)>,
}

pub fn is_bundle(path: &Path) -> bool {
    path.is_file()
        && (path.extension().is_some_and(|extension| extension == EXTENSION)
            || read_start(path, 8).is_ok_and(|start| start == HEADER[..8]))
}

impl Bundle {
    /// Checks every byte but the segments', which the verifier holds against their manifests.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).doing("read", path)?;
        let len = file.metadata().doing("examine", path)?.len();
        let (root, contents, members) = (location_of(path), Contents::default(), BTreeMap::new());
        let mut bundle = Self { root, contents, path: path.to_owned(), file: file.into(), members };

        let trailer_bytes = len.min(TRAILER_BYTES as u64);
        let (start, trailer) =
            (bundle.bytes(0, len.min(HEADER.len() as u64))?, bundle.bytes(len - trailer_bytes, trailer_bytes)?);
        let invalid = |error: winseal_format::bundle::Error| Error::invalid(path, error.to_string());
        let place = find_contents(&start, &trailer, len).map_err(invalid)?;
        let listed = bundle.bytes(place.start, place.end - place.start)?;
        bundle.contents = Contents::parse(&listed, &trailer, place.start).map_err(invalid)?;
        for (offset, member) in bundle.contents.placed() {
            if !member.is_segment() && member.sha256 != Some(bundle.digest(offset, member.bytes)?) {
                return Err(Error::invalid(
                    path,
                    format!("{} is damaged or was changed; ask for another copy", member.name),
                ));
            }
            bundle.members.insert(member.name.clone(), (offset, member.bytes));
        }
        Ok(bundle)
    }

    pub fn enclosure(&self) -> Result<Vec<u8>, Error> {
        self.member(ENCLOSURE)
    }

    pub fn timestamps(&self) -> Result<Vec<Timestamp>, Error> {
        let names = self.members.keys().filter_map(|name| name.strip_prefix(TIMESTAMPS)?.strip_prefix('/'));
        let members = self.contents.members.iter().filter(|member| member.name.starts_with(TIMESTAMPS));
        if members.map(|member| member.bytes).sum::<u64>() > MAX_TIMESTAMP_BYTES {
            return Err(Error::invalid(&self.path, "its timestamps take more than 1 GiB"));
        }
        timestamps::read_chosen(names, Default::default(), |name| self.member(&format!("{TIMESTAMPS}/{name}")))
    }

    fn member(&self, name: &str) -> Result<Vec<u8>, Error> {
        let place = self.members.get(name).filter(|(_, len)| *len <= MAX_MEMBER_BYTES);
        let (offset, len) =
            place.ok_or_else(|| Error::invalid(&self.path, format!("it lacks {name}; ask for another copy")))?;
        self.bytes(*offset, *len)
    }

    fn digest(&self, offset: u64, len: u64) -> Result<String, Error> {
        const STEP: u64 = 1 << 20;
        let mut hash = Context::new(&SHA256);
        for done in (0..len).step_by(STEP as usize) {
            hash.update(&self.bytes(offset + done, STEP.min(len - done))?);
        }
        Ok(hex::encode(hash.finish()))
    }

    fn bytes(&self, offset: u64, len: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, offset).doing("read", &self.path).map(|()| bytes)
    }
}

impl Tree for Bundle {
    fn list(&self, _hosts: &[String]) -> Result<Snapshot, Failure> {
        let mut snapshot = Snapshot::new();
        for (name, (offset, len)) in &self.members {
            if let Some((folder, name)) = name.rsplit_once('/').filter(|(folder, _)| *folder != TIMESTAMPS) {
                let state = FileState { len: *len, version: (*offset, 0, 0), is_whole: true };
                snapshot.entry(self.root.join(folder)).or_default().insert(name.to_owned(), state);
            }
        }
        Ok(snapshot)
    }

    fn start_read(&self, Stretch { file, offset, most }: &Stretch) -> Pending {
        let (start, len) = self.members.get(&relative(&self.root, file)).copied().unwrap_or_default();
        let read = self.bytes(start + len.min(*offset), len.saturating_sub(*offset).min(*most as u64));
        Box::new(|| Ok(read?))
    }
}
