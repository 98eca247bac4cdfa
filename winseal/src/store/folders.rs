//! Finds the segments under the paths that a reader was given. It never writes.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::proto::manifest::part_number;
use crate::proto::opening::Head;
use crate::proto::segment::{EXTENSION, OPENING_EXTENSION};
use crate::store::state::{HEAD_FILE, LINK_KEY_FILE, NODE_KEY_FILE};
use crate::store::vault::NODE_FILE;
use crate::store::{Doing, Error};

const MAX_DEPTH: usize = 32;

/// A folder that directly holds segments, an agent's state or a manifest.
#[derive(Default)]
pub struct Folder {
    pub path: PathBuf,
    pub keeper: Keeper,
    pub heads: Vec<Head>,
    pub segments: Vec<PathBuf>,
    /// Those of runs whose segments were removed.
    pub openings: Vec<PathBuf>,
    pub has_manifest: bool,
}

/// Who seems to have written a folder, going by the other files in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keeper {
    Agent,
    Server,
    #[default]
    Unknown,
}

pub fn find(paths: &[PathBuf]) -> Result<Vec<Folder>, Error> {
    let mut search = Search::default();
    for path in paths {
        if path.metadata().doing("read", path)?.is_dir() {
            search.visit(path, 0)?;
        } else {
            search.found.push(Folder { path: path.clone(), segments: vec![path.clone()], ..Folder::default() });
        }
    }
    Ok(search.found)
}

/// Reads at most `most` bytes of a file.
pub fn read_start(path: &Path, most: usize) -> Result<Vec<u8>, Error> {
    // A FIFO in the place of a file must not hang the reader.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).doing("read", path)?;
    let mut bytes = Vec::with_capacity(most.min(file.metadata().doing("examine", path)?.len() as usize + 1));
    file.take(most as u64).read_to_end(&mut bytes).doing("read", path)?;
    Ok(bytes)
}

#[derive(Default)]
struct Search {
    found: Vec<Folder>,
    visited: HashSet<(u64, u64)>,
}

impl Search {
    fn visit(&mut self, path: &Path, depth: usize) -> Result<(), Error> {
        let metadata = path.metadata().doing("read", path)?;
        if !self.visited.insert((metadata.dev(), metadata.ino())) {
            return Ok(());
        }
        if depth > MAX_DEPTH {
            return Err(Error::invalid(path, "folders are nested more than 32 deep; name the log's own folder"));
        }
        let entries = path.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
        let mut entries = entries.doing("list", path)?;
        entries.sort_by_key(|entry| entry.file_name());

        let mut folder = Folder { path: path.to_owned(), ..Folder::default() };
        for entry in entries {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            // A link could lead a reader with many rights anywhere, so linked folders must be named.
            if entry.file_type().doing("examine", &path)?.is_dir() {
                if name != "lost+found" {
                    self.visit(&path, depth + 1)?;
                }
            } else if !path.is_file() {
                continue;
            } else if path.extension().is_some_and(|extension| extension == EXTENSION) {
                folder.segments.push(path);
            } else if path.extension().is_some_and(|extension| extension == OPENING_EXTENSION) {
                folder.openings.push(path);
            } else if part_number(&name).is_some() {
                folder.has_manifest = true;
            } else if name.split('.').next() == Some(HEAD_FILE) {
                folder.keeper = Keeper::Agent;
                folder.heads.extend(Head::parse(&read_start(&path, 512)?));
            } else if name == LINK_KEY_FILE || name == NODE_KEY_FILE {
                folder.keeper = Keeper::Agent;
            } else if name == NODE_FILE && folder.keeper == Keeper::Unknown {
                folder.keeper = Keeper::Server;
            }
        }
        if !folder.segments.is_empty() || !folder.heads.is_empty() || !folder.openings.is_empty() || folder.has_manifest
        {
            self.found.push(folder);
        }
        Ok(())
    }
}
