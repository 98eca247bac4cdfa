//! Notices which files have changed, in folders and on servers alike.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use foldhash::HashSet;
use winseal_format::Digest;
use winseal_verify::source::Location;

use crate::files::watch::{Watch, add_runs};
use crate::places::Places;
use crate::wire::reading::StoredRun;

pub struct Watcher<'a> {
    places: &'a Places,
    on_disk: Watch,
}

#[derive(Default)]
pub struct Changes {
    pub files: HashSet<Location>,
    /// A server was out of reach, so any of its files may have changed.
    pub had_outage: bool,
}

impl<'a> Watcher<'a> {
    pub fn new(places: &'a Places, paths: &[Location], is_stopping: &'static AtomicBool) -> Result<Self> {
        ensure!(
            places.mirrors.len() == places.servers.len(),
            "--follow is for folders and ssh://, since nothing arrives in a bundle or an archive as it happens"
        );
        let on_disk: Vec<Location> = paths.iter().filter(|path| places.is_on_disk(path)).cloned().collect();
        let mut watcher = Self { places, on_disk: Watch::new(&on_disk) };
        watcher.changes()?;
        places.servers.iter().for_each(|server| server.wait_out_outages(is_stopping));
        Ok(watcher)
    }

    pub fn changes(&mut self) -> Result<Changes> {
        let mut changes = Changes { files: self.on_disk.changes(), had_outage: false };
        for server in &self.places.servers {
            match server.changes()? {
                Some(files) => changes.files.extend(files),
                None => changes.had_outage = true,
            }
        }
        Ok(changes)
    }

    /// By the digests of their openings.
    pub fn runs(&self) -> Result<BTreeMap<Digest, StoredRun>> {
        let mut runs = self.on_disk.runs();
        for server in &self.places.servers {
            add_runs(&mut runs, server.runs()?);
        }
        Ok(runs)
    }
}
