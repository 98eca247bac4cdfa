//! What is in some folders, as far as it shows without a key. Nothing here is verified.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use winseal_format::listing::Listing;
use winseal_format::manifest::{Entry, STORE_SUBJECT};
use winseal_format::names::host_of;
use winseal_format::text::{human_size, rfc3339, short_time};
use winseal_verify::listings::{read_listing, unread_parts};
use winseal_verify::source::{Folder, Location, Source, Stretch, USUAL_HEADER_BYTES, read_header};

use crate::events::read::unboxed;
use crate::files::folders::path_of;
use crate::places::Places;

/// The field names are those of `ls --json`.
#[derive(Default, Serialize)]
pub struct Inventory {
    pub hosts: Vec<HostInventory>,
    pub holds: Vec<HoldInventory>,
}

#[derive(Default, Serialize)]
pub struct HostInventory {
    pub host: String,
    pub folder: String,
    pub chains: BTreeSet<String>,
    /// On a server, when bytes arrived. Elsewhere, when the files were written.
    pub from: Option<String>,
    pub to: Option<String>,
    pub runs: usize,
    pub bytes: u64,
    /// What the agent has announced and not delivered.
    pub backlog_bytes: u64,
    pub segments: Vec<SegmentInventory>,
    /// Connections, backlogs and prunes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Happening>,
}

#[derive(Serialize)]
pub struct SegmentInventory {
    pub name: String,
    pub bytes: u64,
    pub from: String,
    pub to: String,
    /// Once the server has it whole.
    pub sha256: Option<String>,
}

#[derive(Serialize)]
pub struct HoldInventory {
    pub name: String,
    pub hosts: Vec<String>,
    pub since: Option<String>,
    pub placed: String,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Happening {
    pub time: String,
    pub what: String,
}

/// With `hosts`, it may leave out the others.
pub fn take(places: &Places, paths: &[Location], hosts: &[String], with_history: bool) -> Result<Inventory> {
    let (mut inventory, folders) = (Inventory::default(), places.folders_of(paths, hosts).map_err(unboxed)?);
    places.expect(&mut folders.iter().flat_map(|folder| {
        let parts = unread_parts(places, &folder.path, None).into_iter().flatten().map(|(_, stretch)| stretch);
        parts.chain(folder.segments.iter().map(|file| Stretch::start_of(file, USUAL_HEADER_BYTES)))
    }));
    for folder in folders {
        let mut history = Vec::new();
        let note = |_: &_, time, entry: Entry| {
            history.extend(
                with_history.then(|| describe(entry)).flatten().map(|what| Happening { time: rfc3339(time), what }),
            );
        };
        let listing =
            if folder.has_manifest { read_listing(places, &folder.path, None, note).map_err(unboxed)? } else { None }
                .unwrap_or_default();
        if listing.subject == STORE_SUBJECT {
            inventory.holds.extend(holds_in(&listing));
            if with_history {
                inventory.hosts.push(HostInventory {
                    folder: shown(path_of(&folder.path)),
                    history,
                    ..HostInventory::default()
                });
            }
        } else {
            inventory.hosts.push(HostInventory { history, ..host_in(places, &folder, &listing) });
        }
    }
    inventory.hosts.sort_by(|a, b| (&a.host, &a.from).cmp(&(&b.host, &b.from)));
    Ok(inventory)
}

pub fn holds_in(listing: &Listing) -> impl Iterator<Item = HoldInventory> {
    listing.holds.iter().map(|(name, hold)| HoldInventory {
        name: name.clone(),
        hosts: hold.hosts.clone(),
        since: (hold.since != i64::MIN).then(|| rfc3339(hold.since)),
        placed: rfc3339(hold.placed),
        reason: hold.reason.clone(),
    })
}

fn host_in(places: &Places, folder: &Folder, listing: &Listing) -> HostInventory {
    let name = host_of(&listing.subject).unwrap_or_default().to_owned();
    let (mut host, mut runs) = (
        HostInventory { host: name, folder: shown(path_of(&folder.path)), ..HostInventory::default() },
        BTreeSet::new(),
    );
    for (path, bytes) in folder.segments.iter().filter_map(|path| Some((path, places.size(path)?))) {
        if let Ok(Ok(header)) = read_header(|most| places.read_start(path, most)) {
            host.chains.insert(hex::encode(header.opening.chain_id()));
            runs.insert(header.opening.digest());
            if listing.subject.is_empty() {
                host.host = header.opening.host;
            }
        }
        let (name, listed) = (path.name(), listing.segments.get(&path.name()));
        let (from, to) = match listed {
            // The first arrival is noted up to a second after the segment was begun.
            Some(listed) => (
                if listed.owed == 0 {
                    listed.first.time
                } else {
                    listed.span.map_or(listed.first.time, |(first, _)| first)
                },
                listed.last_time(),
            ),
            None => times_of(places, path),
        };
        let sha256 = listed.and_then(|listed| listed.digest).map(hex::encode);
        host.segments.push(SegmentInventory { name, bytes, from: rfc3339(from), to: rfc3339(to), sha256 });
    }
    let pending = listing.segments.values().filter(|listed| listed.is_pending());
    HostInventory {
        from: host.segments.iter().map(|segment| segment.from.clone()).min(),
        to: host.segments.iter().map(|segment| segment.to.clone()).max(),
        runs: runs.len(),
        bytes: host.segments.iter().map(|segment| segment.bytes).sum(),
        backlog_bytes: pending.fold(0, |sum, listed| listed.owed.saturating_sub(listed.len).saturating_add(sum)),
        ..host
    }
}

/// When a file was made, and last written.
fn times_of(places: &Places, path: &Location) -> (i64, i64) {
    let file = path_of(path).metadata().ok().filter(|_| places.is_on_disk(path));
    let written =
        file.as_ref().map_or_else(|| places.version(path).1, MetadataExt::mtime).saturating_mul(1_000_000_000);
    let born = file.and_then(|file| jiff::Timestamp::try_from(file.created().ok()?).ok());
    (born.map_or(written, |born| written.min(born.as_nanosecond() as i64)), written)
}

fn describe(entry: Entry) -> Option<String> {
    Some(match entry {
        Entry::Node { folder, login } => format!("new folder {folder} {login}"),
        Entry::Hold { name, hosts, since, reason } => {
            let since = if since == i64::MIN { String::new() } else { format!(" since {}", short_time(since)) };
            format!("hold {name} on {}{since}: {reason}", hosts.replace('\n', ", "))
        }
        Entry::Release { name } => format!("hold {name} released"),
        Entry::Connected { peer } => format!("connected from {peer}"),
        Entry::Disconnected { reason } => format!("disconnected: {reason}"),
        Entry::Owed { name, len } => format!("backlog: {name}, {}", human_size(len)),
        Entry::Pruned { name } => format!("pruned {name}"),
        _ => return None,
    })
}

fn shown(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
