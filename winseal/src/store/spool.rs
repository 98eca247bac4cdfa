//! The agent's segments that the server does not durably hold yet.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use tokio::sync::watch;

use crate::proto::wire::is_segment_name;
use crate::store::{Doing, Error, private_file};

/// Lists, as `SERVER NAME` lines, the segments that need not be offered again. Only a hint.
const SHIPPED_FILE: &str = "shipped";

pub struct Spool {
    folder: PathBuf,
    server: String,
    /// Oldest first.
    waiting: watch::Sender<Vec<Spooled>>,
}

#[derive(Clone, Debug)]
pub struct Spooled {
    pub name: String,
    pub len: u64,
    /// It will not grow any more.
    pub is_final: bool,
}

impl Spool {
    /// Starts with what earlier runs left. Call it before the new run creates its first segment.
    pub fn open(folder: &Path, server: &str) -> Result<Self, Error> {
        let shipped = std::fs::read_to_string(folder.join(SHIPPED_FILE)).unwrap_or_default();
        let shipped: HashSet<&str> =
            shipped.lines().filter_map(|line| line.strip_prefix(server)?.strip_prefix(' ')).collect();
        let mut waiting = Vec::new();
        for entry in folder.read_dir().doing("list", folder)? {
            let entry = entry.doing("list", folder)?;
            if let Some(name) =
                entry.file_name().to_str().filter(|name| is_segment_name(name) && !shipped.contains(name))
            {
                waiting.push(Spooled {
                    name: name.to_owned(),
                    len: entry.metadata().doing("examine", &entry.path())?.len(),
                    is_final: true,
                });
            }
        }
        waiting.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { folder: folder.to_owned(), server: server.to_owned(), waiting: watch::Sender::new(waiting) })
    }

    /// Says that a segment of the present run has been created or has grown.
    pub fn update(&self, name: &str, len: u64, is_final: bool) {
        self.waiting.send_modify(|waiting| match waiting.iter_mut().rev().find(|known| known.name == name) {
            Some(known) => (known.len, known.is_final) = (len, is_final),
            None => waiting.push(Spooled { name: name.to_owned(), len, is_final }),
        });
    }

    pub fn watch(&self) -> watch::Receiver<Vec<Spooled>> {
        self.waiting.subscribe()
    }

    pub fn open_segment(&self, name: &str) -> Result<File, Error> {
        let path = self.folder.join(name);
        File::open(&path).doing("read", &path)
    }

    /// Says that the server durably holds all of a final segment.
    pub fn mark_shipped(&self, name: &str) {
        let line = format!("{} {name}\n", self.server);
        let noted = private_file().create(true).append(true).open(self.folder.join(SHIPPED_FILE));
        if let Err(error) = noted.and_then(|mut list| list.write_all(line.as_bytes())) {
            tracing::debug!("cannot note that {name} was shipped, so it will be offered again: {error}");
        }
        self.forget(name);
    }

    pub fn forget(&self, name: &str) {
        self.waiting.send_modify(|waiting| waiting.retain(|known| known.name != name));
    }
}
