//! Finds the segments under the paths that a reader was given. It never writes.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::proto::opening::Head;
use crate::proto::segment::EXTENSION;
use crate::store::state::{HEAD_FILE, LINK_KEY_FILE, NODE_KEY_FILE};
use crate::store::vault::NODE_FILE;
use crate::store::{Doing, Error};

const MAX_DEPTH: usize = 32;

/// A folder that directly holds segments, or an agent's state.
pub struct Folder {
    pub path: PathBuf,
    pub keeper: Keeper,
    pub heads: Vec<Head>,
    pub segments: Vec<PathBuf>,
}

/// Who seems to have written a folder, going by the other files in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    Agent,
    Server,
    Unknown,
}

pub fn find(paths: &[PathBuf]) -> Result<Vec<Folder>, Error> {
    let mut search = Search::default();
    for path in paths {
        if path.metadata().doing("read", path)?.is_dir() {
            search.visit(path, 0)?;
        } else {
            search.found.push(Folder {
                path: path.clone(),
                keeper: Keeper::Unknown,
                heads: Vec::new(),
                segments: vec![path.clone()],
            });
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

        let mut folder =
            Folder { path: path.to_owned(), keeper: Keeper::Unknown, heads: Vec::new(), segments: Vec::new() };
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
            } else if name.split('.').next() == Some(HEAD_FILE) {
                folder.keeper = Keeper::Agent;
                folder.heads.extend(Head::parse(&read_start(&path, 512)?));
            } else if name == LINK_KEY_FILE || name == NODE_KEY_FILE {
                folder.keeper = Keeper::Agent;
            } else if name == NODE_FILE && folder.keeper == Keeper::Unknown {
                folder.keeper = Keeper::Server;
            }
        }
        if !folder.segments.is_empty() || !folder.heads.is_empty() {
            self.found.push(folder);
        }
        Ok(())
    }
}
