//! Shows a tree as it was when it was last listed. Files are read only as far as they went then.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use winseal_format::manifest::part_number;
use winseal_verify::source::{Failure, Location, Stretch, Version};

use crate::places::read_ahead::ReadAhead;
use crate::places::tree::{Snapshot, Tree};
use crate::wire::reading::FileState;

/// A part is read again for the arrival times of each segment that it lists. They have about 1 MiB each.
const PARTS_KEPT: usize = 48;

pub struct Mirror {
    pub tree: Arc<dyn Tree>,
    snapshot: Mutex<Snapshot>,
    ahead: Mutex<ReadAhead>,
    /// The last to be read comes last.
    parts: Mutex<VecDeque<(Stretch, Version, Vec<u8>)>>,
}

impl Mirror {
    pub fn new(tree: Arc<dyn Tree>) -> Self {
        Self { tree, snapshot: Mutex::default(), ahead: Mutex::default(), parts: Mutex::default() }
    }

    /// Each folder, with the names of its files.
    pub fn list(&self, hosts: &[String]) -> Result<Vec<(Location, Vec<String>)>, Failure> {
        let snapshot = self.tree.list(hosts)?;
        let names = snapshot.iter().map(|(path, files)| (path.clone(), files.keys().cloned().collect())).collect();
        (*held(&self.snapshot), *held(&self.ahead)) = (snapshot, ReadAhead::default());
        Ok(names)
    }

    pub fn files_in(&self, folder: &Location) -> Result<BTreeMap<String, u64>, Failure> {
        let snapshot = held(&self.snapshot);
        let files = snapshot.get(folder).ok_or_else(|| absence(folder))?;
        Ok(files.iter().map(|(name, state)| (name.clone(), state.len)).collect())
    }

    pub fn state(&self, file: &Location) -> Option<FileState> {
        let (snapshot, folder) = (held(&self.snapshot), file.parent());
        // A root may have been given with a slash at its end.
        snapshot.get(&folder).or_else(|| snapshot.get(&folder.join("")))?.get(&file.name()).copied()
    }

    pub fn read(&self, stretch: &Stretch) -> Result<Vec<u8>, Failure> {
        let (stretch, version) = self.as_listed(stretch).ok_or_else(|| absence(&stretch.file))?;
        if stretch.most == 0 {
            return Ok(Vec::new());
        } else if !self.tree.is_far() {
            return self.tree.start_read(&stretch)();
        }
        let known = self.position_of(&stretch, version).and_then(|position| held(&self.parts).remove(position));
        let bytes = match known {
            Some((_, _, bytes)) => bytes,
            None => {
                let pending = held(&self.ahead).take(&stretch, &*self.tree);
                pending()?
            }
        };
        if part_number(&stretch.file.name()).is_some() {
            let mut parts = held(&self.parts);
            parts.push_back((stretch, version, bytes.clone()));
            if parts.len() > PARTS_KEPT {
                parts.pop_front();
            }
        }
        Ok(bytes)
    }

    /// It passes over the files that are not its own.
    pub fn expect(&self, stretches: &[Stretch]) {
        let listed = stretches.iter().filter_map(|stretch| self.as_listed(stretch));
        let unknown =
            listed.filter(|(stretch, version)| stretch.most > 0 && self.position_of(stretch, *version).is_none());
        let ahead = ReadAhead::start(unknown.map(|(stretch, _)| stretch).collect(), &*self.tree);
        *held(&self.ahead) = ahead;
    }

    fn position_of(&self, stretch: &Stretch, version: Version) -> Option<usize> {
        held(&self.parts).iter().position(|known| (&known.0, known.1) == (stretch, version))
    }

    fn as_listed(&self, stretch: &Stretch) -> Option<(Stretch, Version)> {
        let state = self.state(&stretch.file)?;
        let most = state.len.saturating_sub(stretch.offset).min(stretch.most as u64) as usize;
        Some((Stretch { most, ..stretch.clone() }, state.version))
    }
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

fn absence(path: &Location) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("there is no {path}"))
}
