//! Finds and reads the logs under the paths that a reader was given. It never writes.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use winseal_verify::source::{Failure, Folder, Location, Source, Stretch, Version};

use crate::files::snapshot::version_of;
use crate::files::{Doing, Error, files_in, now, read_part};

const MAX_DEPTH: usize = 32;

/// This machine's files and clock.
pub struct Disk;

impl Source for Disk {
    fn folders(&self, paths: &[Location]) -> Result<Vec<Folder>, Failure> {
        let mut search = Search::default();
        for (location, path) in paths.iter().map(|location| (location, path_of(location))) {
            if path.metadata().doing("read", path)?.is_dir() {
                search.visit(path, 0)?;
            } else {
                search.found.push(Folder {
                    path: location.clone(),
                    segments: vec![location.clone()],
                    ..Folder::default()
                });
            }
        }
        search.found.retain(|folder| !folder.is_empty());
        Ok(search.found)
    }

    fn files_in(&self, folder: &Location) -> Result<BTreeMap<String, u64>, Failure> {
        Ok(files_in(path_of(folder))?)
    }

    fn size(&self, file: &Location) -> Option<u64> {
        Some(path_of(file).metadata().ok()?.len())
    }

    fn version(&self, file: &Location) -> Version {
        path_of(file).metadata().as_ref().map(version_of).unwrap_or_default()
    }

    fn read(&self, Stretch { file, offset, most }: &Stretch) -> Result<Vec<u8>, Failure> {
        Ok(read_part(path_of(file), *offset, *most)?)
    }

    fn now(&self) -> i64 {
        now()
    }
}

/// Also those that hold no part of a log. Each comes after those within it.
pub fn all_folders(root: &Location) -> Result<Vec<Folder>, Failure> {
    let mut search = Search::default();
    search.visit(path_of(root), 0).map(|()| search.found)
}

pub fn location_of(path: impl AsRef<Path>) -> Location {
    Location(path.as_ref().as_os_str().as_bytes().to_vec())
}

pub fn path_of(location: &Location) -> &Path {
    Path::new(OsStr::from_bytes(&location.0))
}

#[derive(Default)]
struct Search {
    found: Vec<Folder>,
    visited: HashSet<(u64, u64)>,
}

impl Search {
    fn visit(&mut self, path: &Path, depth: usize) -> Result<(), Failure> {
        let metadata = path.metadata().doing("read", path)?;
        if !self.visited.insert((metadata.dev(), metadata.ino())) {
            return Ok(());
        }
        if depth > MAX_DEPTH {
            return Err(Error::invalid(path, "folders are nested more than 32 deep; name the log's own folder").into());
        }
        let entries = path.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
        let mut entries = entries.doing("list", path)?;
        entries.sort_by_key(|entry| entry.file_name());

        let mut folder = Folder { path: location_of(path), ..Folder::default() };
        for entry in entries {
            let path = entry.path();
            // A link could lead a reader with many rights anywhere, so linked folders must be named.
            if entry.file_type().doing("examine", &path)?.is_dir() {
                if entry.file_name() != "lost+found" {
                    self.visit(&path, depth + 1)?;
                }
            } else if path.is_file() {
                folder.add(location_of(path), &Disk)?;
            }
        }
        self.found.push(folder);
        Ok(())
    }
}
