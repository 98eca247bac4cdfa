//! Notices which files of a log have changed. It polls, since a store may be on NFS.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use foldhash::{HashMap, HashSet};
use winseal_format::Digest;
use winseal_format::manifest::part_number;
use winseal_format::segment::{EXTENSION, OPENING_EXTENSION, split_segment_name};
use winseal_verify::source::Location;

use crate::files::DRAFT_EXTENSION;
use crate::files::folders::{location_of, path_of};
use crate::files::segment_file::{is_ended, read_header};
use crate::wire::reading::StoredRun;

/// A folder can change again without its time moving on, for as long as this on some file systems.
const COARSEST_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Watch {
    folders: HashMap<Location, Listing>,
    /// The sizes of the segments that have no end mark.
    growing: HashMap<Location, u64>,
}

#[derive(Default)]
struct Listing {
    /// The folder's own, once that is old enough to go by.
    time: Option<SystemTime>,
    files: HashSet<Location>,
    /// By the start of their files' names.
    runs: HashMap<String, (Digest, StoredRun)>,
    has_unread_header: bool,
}

impl Watch {
    pub fn new(paths: &[Location]) -> Self {
        let (folders, files): (Vec<_>, Vec<_>) = paths.iter().cloned().partition(|path| path_of(path).is_dir());
        let folders = folders.into_iter().map(|folder| (folder, Listing::default())).collect();
        let mut watch = Self { folders, growing: files.into_iter().map(|file| (file, 0)).collect() };
        watch.changes();
        watch
    }

    /// The files that have come, gone or grown since the last call. Manifests are left out: they grow all the time.
    pub fn changes(&mut self) -> HashSet<Location> {
        let time_of = |folder: &Location| path_of(folder).metadata().and_then(|found| found.modified()).ok();
        let stale = self.folders.iter().filter(|(folder, known)| known.time.is_none() || known.time != time_of(folder));
        let (mut pending, mut changed) = (Vec::from_iter(stale.map(|(folder, _)| folder.clone())), HashSet::default());
        while let Some(folder) = pending.pop() {
            let time = time_of(&folder).filter(|time| time.elapsed().is_ok_and(|age| age > COARSEST_TIME));
            let Ok((files, inner)) = entries_of(path_of(&folder)) else {
                // It is tried again, and the next check says what is wrong.
                changed.extend(self.folders.entry(folder.clone()).or_default().time.take().map(|_| folder));
                continue;
            };
            pending.extend(inner.into_iter().filter(|inner| !self.folders.contains_key(inner)));
            let known = self.folders.entry(folder).or_default();
            known.time = time;
            if files != known.files || known.has_unread_header {
                let is_growing = |file: &&Location| has_extension(file, EXTENSION) && !is_ended(path_of(file));
                self.growing.extend(files.difference(&known.files).filter(is_growing).map(|file| (file.clone(), 0)));
                changed.extend(files.symmetric_difference(&known.files).cloned());
                known.take(files);
            }
        }
        self.growing.retain(|file, known| {
            let len = path_of(file).metadata().map(|found| found.len()).ok();
            if len == Some(*known) {
                return true;
            }
            changed.insert(file.clone());
            *known = len.unwrap_or(0);
            len.is_some() && !is_ended(path_of(file))
        });
        changed
    }

    /// By the digests of their openings, as the files' headers have them.
    pub fn runs(&self) -> BTreeMap<Digest, StoredRun> {
        let mut runs = BTreeMap::new();
        add_runs(&mut runs, self.folders.values().flat_map(|listing| listing.runs.values()).copied());
        runs
    }
}

impl Listing {
    fn take(&mut self, files: HashSet<Location>) {
        let before = std::mem::take(&mut self.runs);
        self.has_unread_header = false;
        for file in files.iter().filter(|file| has_extension(file, EXTENSION) || has_extension(file, OPENING_EXTENSION))
        {
            let name = file.name();
            let (run_name, segments) = match split_segment_name(&name).filter(|_| has_extension(file, EXTENSION)) {
                Some((run_name, index)) => (run_name, index.saturating_add(1)),
                None => (name.split('.').next().unwrap_or_default(), has_extension(file, EXTENSION).into()),
            };
            let from_header = || {
                let opening = read_header(path_of(file)).ok()?.ok()?.opening;
                Some((opening.digest(), StoredRun { predecessor: opening.predecessor, segments }))
            };
            let known = before.get(run_name).map(|(digest, run)| (*digest, StoredRun { segments, ..*run }));
            if let Some((_, run)) = self.runs.get_mut(run_name) {
                run.segments = run.segments.max(segments);
            } else if let Some(run) = known.or_else(from_header) {
                self.runs.insert(run_name.to_owned(), run);
            } else {
                self.has_unread_header = true;
            }
        }
        self.files = files;
    }
}

pub fn add_runs(runs: &mut BTreeMap<Digest, StoredRun>, more: impl IntoIterator<Item = (Digest, StoredRun)>) {
    for (digest, run) in more {
        let known = runs.entry(digest).or_insert(run);
        known.segments = known.segments.max(run.segments);
    }
}

/// Its files and its folders. One that is gone has none.
fn entries_of(folder: &Path) -> io::Result<(HashSet<Location>, Vec<Location>)> {
    let (mut files, mut folders) = (HashSet::default(), Vec::new());
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries?.collect::<io::Result<_>>()?,
    };
    for entry in entries {
        let path = location_of(entry.path());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            folders.push(path);
        } else if part_number(&path.name()).is_none() && !has_extension(&path, DRAFT_EXTENSION) {
            files.insert(path);
        }
    }
    Ok((files, folders))
}

fn has_extension(file: &Location, extension: &str) -> bool {
    path_of(file).extension().is_some_and(|found| found == extension)
}
