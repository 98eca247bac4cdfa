//! Retention: removes the oldest segments of a store, and says so in its manifests.
//!
//! It only ever takes the start of a chain, so what remains has no hole.

use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use winseal_format::Digest;
use winseal_format::listing::{Flaw, Hold, Listed, Listing};
use winseal_format::manifest::{Entry, part_name, part_number};
use winseal_format::names::host_of;
use winseal_format::opening::run_number;
use winseal_format::segment::{SegmentHeader, split_segment_name};
use winseal_format::text::matches_any;
use winseal_verify::server_keys::{Certifier, ServerKeys};

use crate::files::segment_file::{keep_opening, read_header};
use crate::files::{files_in, manifest, now, remove_file};
use crate::server::retention::archived::Archived;
use crate::server::store::root::{Store, node_folders};

/// An agent starts a new segment every hour, so one that is silent for this long is not coming back soon.
const ABANDONED_AFTER_NS: i64 = 24 * 3_600_000_000_000;

#[derive(Default)]
pub struct Policy {
    /// Segments whose last bytes arrived before this go.
    pub older_than: Option<i64>,
    pub max_bytes: Option<u64>,
    pub max_bytes_a_host: Option<u64>,
    /// The sizes remove nothing that arrived after this.
    pub keep_since: Option<i64>,
    /// Patterns. With none, every host.
    pub hosts: Vec<String>,
    /// The keys that the server has had. With none, as in a dry run, nobody asks who signed.
    pub server_keys: ServerKeys,
    pub despite_damage: bool,
    /// If only what an archive holds may go.
    pub archived: Option<Archived>,
    /// The options, for the manifest.
    pub words: String,
}

/// The field names are those of `prune --json`.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub host: String,
    pub folder: String,
    pub segments: Vec<String>,
    pub bytes: u64,
    pub bytes_left: u64,
    /// The holds that kept something which would have gone.
    pub held_by: Vec<String>,
    /// Whether something would have gone if the archive had it.
    pub awaits_archive: bool,
    /// Why the folder was left alone.
    pub problem: Option<String>,
}

pub struct Plan {
    folders: Vec<FolderPlan>,
}

struct FolderPlan {
    outcome: Outcome,
    listing: Listing,
    /// Each is a chain's segments in order, or one file that belongs to none.
    queues: Vec<VecDeque<Candidate>>,
    doomed: Vec<Candidate>,
}

struct Candidate {
    name: String,
    listed: Listed,
    bytes: u64,
    /// Its chain, run and index.
    place: Option<(Digest, u64, u64)>,
}

impl Plan {
    pub fn make(store: &Path, policy: &Policy) -> Result<Self> {
        let listing = store_listing(store, &policy.server_keys)?;
        ensure!(
            policy.despite_damage || listing.flaws().next().is_none(),
            "the store's manifest is damaged, and may have lost holds; check `winseal hold --dir DIR`, place any that are missing, and add --despite-damage"
        );
        let guards = (&listing.holds, policy.archived.as_ref());
        let is_selected = |folder: &String| policy.hosts.is_empty() || is_named(&policy.hosts, folder);
        let mut folders = Vec::new();
        for folder in node_folders(store)?.into_iter().filter(is_selected) {
            folders.push(FolderPlan::read(store, folder, &policy.server_keys)?);
        }
        ensure!(policy.hosts.is_empty() || !folders.is_empty(), "no host matches --host; `winseal ls` lists them");

        let is_old =
            |candidate: &Candidate| policy.older_than.is_some_and(|limit| candidate.listed.last_time() < limit);
        let may_go_for_size = |Candidate { listed, .. }: &Candidate| {
            policy.keep_since.is_none_or(|limit| listed.last_time() < limit)
                && (!listed.is_pending() || listed.last_time() < now() - ABANDONED_AFTER_NS)
        };
        for folder in folders.chunks_mut(1) {
            take_oldest(folder, guards, None, |candidate| candidate.listed.is_pruned || is_old(candidate));
            if policy.max_bytes_a_host.is_some() {
                take_oldest(folder, guards, policy.max_bytes_a_host, may_go_for_size);
            }
        }
        if policy.max_bytes.is_some() {
            take_oldest(&mut folders, guards, policy.max_bytes, may_go_for_size);
        }
        Ok(Self { folders })
    }

    pub fn carry_out(&self, store: &Store, policy: &Policy) -> Result<()> {
        let mut affected = self.folders.iter().filter(|folder| !folder.doomed.is_empty());
        affected.try_for_each(|folder| folder.carry_out(store, policy))
    }

    pub fn outcomes(self) -> Vec<Outcome> {
        self.folders.into_iter().map(|folder| folder.outcome).collect()
    }
}

/// The store's own manifest, which has the holds.
pub fn store_listing(store: &Path, server_keys: &ServerKeys) -> Result<Listing> {
    let listing = manifest::read(store, |_, _, _| {})?.context("the store has no manifest")?;
    match objection_to(&listing, server_keys) {
        Some(objection) => bail!("{}: {objection}", store.display()),
        None => Ok(listing),
    }
}

/// To act on a forged record and then trim it away would put the server's signature under it.
fn objection_to(listing: &Listing, server_keys: &ServerKeys) -> Option<String> {
    let changed = || Some("its manifest was changed; run `winseal verify`".to_owned());
    if listing.flaws().any(|flaw| !matches!(flaw, Flaw::Damaged(_))) {
        return changed();
    }
    server_keys.strangers(&listing.signers).filter(|_| !server_keys.is_empty()).find_map(|certifier| match certifier {
        Certifier::Other(key) => Some(format!(
            "the key {key} signed some of its manifest; if the server had that key, give it with --former-key"
        )),
        _ => changed(),
    })
}

pub fn is_named(patterns: &[String], folder: &str) -> bool {
    matches_any(patterns, host_of(folder).unwrap_or_default()) || matches_any(patterns, folder)
}

/// Dooms segments, oldest first, until the folders together are within `most_bytes` or none may go.
fn take_oldest(
    folders: &mut [FolderPlan],
    (holds, archived): (&BTreeMap<String, Hold>, Option<&Archived>),
    most_bytes: Option<u64>,
    may_go: impl Fn(&Candidate) -> bool,
) {
    let head = |folders: &[FolderPlan], folder: usize, queue: usize| {
        let candidate = folders[folder].queues[queue].front().filter(|candidate| may_go(candidate))?;
        Some((std::cmp::Reverse(candidate.listed.last_time()), folder, queue))
    };
    let queues =
        (0..folders.len()).flat_map(|folder| (0..folders[folder].queues.len()).map(move |queue| (folder, queue)));
    let mut heads: BinaryHeap<_> = queues.filter_map(|(folder, queue)| head(folders, folder, queue)).collect();
    let mut total: u64 = folders.iter().map(|folder| folder.outcome.bytes_left).sum();
    while most_bytes.is_none_or(|most| total > most)
        && let Some((std::cmp::Reverse(time), position, queue)) = heads.pop()
    {
        let FolderPlan { outcome, queues, doomed, .. } = &mut folders[position];
        let applies = |(_, hold): &(&String, &Hold)| time >= hold.since && is_named(&hold.hosts, &outcome.folder);
        if let Some((name, _)) = holds.iter().find(applies) {
            outcome.held_by.extend((!outcome.held_by.contains(name)).then(|| name.clone()));
            continue;
        }
        let Candidate { name, listed, bytes, .. } = &queues[queue][0];
        if archived
            .is_some_and(|archived| !listed.is_pruned && !archived.has_segment(&outcome.folder, name, listed, *bytes))
        {
            outcome.awaits_archive = true;
            continue;
        }
        let candidate = queues[queue].pop_front().expect("it has a head");
        total -= candidate.bytes;
        (outcome.bytes, outcome.bytes_left) = (outcome.bytes + candidate.bytes, outcome.bytes_left - candidate.bytes);
        outcome.segments.extend((candidate.bytes > 0).then(|| candidate.name.clone()));
        doomed.push(candidate);
        heads.extend(head(folders, position, queue));
    }
}

impl FolderPlan {
    fn read(store: &Path, folder: String, server_keys: &ServerKeys) -> Result<Self> {
        let path = store.join(&folder);
        let (mut listing, files) = (manifest::read(&path, |_, _, _| {})?.unwrap_or_default(), files_in(&path)?);
        let host = host_of(&folder).unwrap_or_default().to_owned();
        let mut outcome = Outcome { host, folder, bytes_left: files.values().sum(), ..Outcome::default() };
        let mut segments = std::mem::take(&mut listing.segments);
        segments.retain(|name, listed| !listed.is_pruned || files.contains_key(name));
        outcome.problem = objection_to(&listing, server_keys);
        if outcome.problem.is_some() {
            segments.clear();
        }

        let (mut candidates, mut chains_by_run) = (Vec::new(), BTreeMap::new());
        for (name, listed) in segments {
            let header = files.contains_key(&name).then(|| read_header(&path.join(&name))).transpose()?;
            let place = header.and_then(Result::ok).map(|header| {
                chains_by_run.insert(header.opening.name(), (header.opening.chain_id(), header.opening.run));
                (header.opening.chain_id(), header.opening.run, header.index)
            });
            candidates.push(Candidate { bytes: files.get(&name).copied().unwrap_or(0), name, listed, place });
        }
        let mut queues: BTreeMap<Result<Digest, String>, Vec<Candidate>> = BTreeMap::new();
        for mut candidate in candidates {
            // A segment that is still to come keeps its place, so that nothing after it goes first.
            candidate.place = candidate.place.or_else(|| {
                let (run_name, index) = split_segment_name(&candidate.name)?;
                let of_a_later_run = || chains_by_run.range(run_name.to_owned()..).next().map(|(_, (chain, _))| *chain);
                Some((of_a_later_run()?, run_number(run_name)?, index)).filter(|_| candidate.bytes == 0)
            });
            let chain = candidate.place.map(|(chain, ..)| chain).ok_or_else(|| candidate.name.clone());
            queues.entry(chain).or_default().push(candidate);
        }
        let queues = queues.into_values().map(|mut queue| {
            queue.sort_by_key(|candidate| candidate.place);
            queue.into()
        });
        Ok(Self { outcome, listing, queues: queues.collect(), doomed: Vec::new() })
    }

    /// The openings, then the manifest, then the files: a crash leaves nothing unaccounted for.
    fn carry_out(&self, store: &Store, policy: &Policy) -> Result<()> {
        let folder = store.path.join(&self.outcome.folder);
        let mut kept_from: BTreeMap<Digest, (u64, u64)> =
            self.listing.retention.iter().map(|(chain, retention)| (*chain, retention.kept_from)).collect();
        for candidate in &self.doomed {
            let header: Option<SegmentHeader> = (candidate.bytes > 0)
                .then(|| read_header(&folder.join(&candidate.name)))
                .transpose()?
                .and_then(Result::ok);
            header.iter().try_for_each(|header| keep_opening(&folder, header, store.readers))?;
            if let Some((chain, run, index)) = candidate.place {
                let known = kept_from.entry(chain).or_default();
                *known = (run, index.saturating_add(1)).max(*known);
            }
        }
        let kept = self.queues.iter().flatten().map(|candidate| candidate.listed.first.mark.part);
        let files = files_in(&folder)?;
        let unarchived = files.iter().filter(|(name, len)| {
            policy.archived.as_ref().is_some_and(|archived| archived.len_of(&self.outcome.folder, name) != Some(**len))
        });
        let first_part =
            kept.chain(unarchived.filter_map(|(name, _)| part_number(name))).fold(self.listing.end.mark.part, u64::min);

        // All of the retention is said again, since the parts that said it may be among those to go.
        let pruned = self.doomed.iter().map(|candidate| Entry::Pruned { name: &candidate.name });
        let retention = kept_from.iter().map(|(chain, (run, index))| Entry::Retention {
            chain: *chain,
            run: *run,
            index: *index,
            policy: &policy.words,
        });
        let entries: Vec<Entry> = retention.chain(pruned).chain([Entry::Trimmed { first_part }]).collect();
        store.manifest(Some(&self.outcome.folder))?.lock(|_| {})?.append(&entries)?.sync()?;

        let parts = manifest::parts_in(&folder)?.into_iter().filter(|part| *part < first_part).map(part_name);
        let mut names = self.doomed.iter().map(|candidate| candidate.name.clone()).chain(parts);
        Ok(names.try_for_each(|name| remove_file(&folder.join(name)))?)
    }
}
