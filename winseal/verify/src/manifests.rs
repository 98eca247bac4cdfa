//! Holds a server's folders against their manifests, and the manifests against the auditor's checkpoint.
//!
//! A copy of a busy store is not made in an instant, so its files can be older than its manifest. A
//! difference counts as tampering only where something shows that the copy is not that old.

use alloc::collections::{BTreeMap, BTreeSet};

use winseal_format::Digest;
use winseal_format::checkpoint::{Checkpoint, Point};
use winseal_format::listing::{Flaw, Listed, Listing, Retention};
use winseal_format::manifest::{Cursor, Entry, Mark, STORE_SUBJECT, part_name};
use winseal_format::opening::run_number;
use winseal_format::prelude::*;
use winseal_format::segment::split_segment_name;
use winseal_format::text::{counted, human_size, printable, short_time};

use crate::catalog::{Catalog, RunFiles, SegmentCopy};
use crate::finding::{Finding, Findings, Kind, Verdict};
use crate::from_std::OnceLock;
use crate::listings::{parts_in, read_listing, rest_of_part, unread_parts};
use crate::request::{Inputs, Request};
use crate::server_keys::Certifier;
use crate::source::{Failure, Folder, FolderKind, Location, Source};
use crate::wording::{self, Words};

/// A segment by its run's name and its index.
type SegmentId = (String, u64);

#[derive(Default)]
pub struct Manifests {
    /// By position in the catalog's folders.
    folders: BTreeMap<usize, Manifest>,
    /// With the position of the folder that each is about, if there is one.
    pub findings: Vec<(Option<usize>, Finding)>,
    /// Where the manifests end now.
    pub checkpoint: Checkpoint,
    /// By a run's name. Only bundles need it.
    last_arrivals: OnceLock<BTreeMap<String, i64>>,
}

pub struct Manifest {
    pub path: Location,
    pub listing: Listing,
    /// Signed throughout by a key of `--server-key`.
    pub is_trusted: bool,
    /// How far a checkpoint has seen it. The copy is at least as new as that.
    pub checked_to: Mark,
    /// Where those lines were met.
    met: Vec<Cursor>,
    /// By position among the timestamps, how far each has seen it.
    stamped: BTreeMap<usize, Mark>,
    awaited: BTreeSet<SegmentId>,
}

/// The lines of the checkpoints by subject and mark, each with the position of its timestamp if it has one.
type Expected<'a> = BTreeMap<&'a str, BTreeMap<Mark, Vec<(&'a Point, Option<usize>)>>>;

/// What the manifests say about the segments of a chain that are not there.
#[derive(Default)]
pub struct AbsentSegments<'a> {
    pub retention: Option<&'a Retention>,
    /// The same, from a manifest that nothing vouches for.
    pub claimed_retention: Option<&'a Retention>,
    awaited: BTreeSet<&'a SegmentId>,
    pub last_arrival: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Authorship {
    /// A key of `--server-key`.
    Trusted,
    /// A key that the log sealed. It vouches for no prune, since an intruder can seal a key of his own.
    Sealed,
    /// The log seals no key.
    Unknown,
    /// The log seals only other keys.
    Other,
}

/// What the manifest says about one file.
#[derive(Default)]
pub struct Receipt {
    /// Its length and digest, once it is whole.
    pub whole: Option<(u64, Digest)>,
    /// In a bundle, the length and digest that it must have.
    pub exactly: Option<(u64, Digest)>,
    /// For a bundle, how much of it goes in.
    pub most: Option<u64>,
    /// Rising lengths, and when the server had that much.
    pub arrivals: Vec<(u64, i64)>,
}

impl Manifests {
    /// Call it after the files were listed, so that it knows of them all. Differences since
    /// `recent` are passed over.
    pub fn examine(
        catalog: &Catalog,
        inputs: Inputs,
        recent: Option<i64>,
        is_selected: impl Fn(usize) -> bool,
    ) -> Result<Self, Failure> {
        Self::examine_after(BTreeMap::new(), catalog, inputs, recent, is_selected)
    }

    /// `earlier` has, by folder, the start of manifests that have only grown since they were read.
    pub fn examine_after(
        mut earlier: BTreeMap<Location, Manifest>,
        catalog: &Catalog,
        inputs @ Inputs { request, source, .. }: Inputs,
        recent: Option<i64>,
        is_selected: impl Fn(usize) -> bool,
    ) -> Result<Self, Failure> {
        let (mut manifests, mut unmet, mut expected) = (Self::default(), BTreeSet::new(), Expected::new());
        let stamped =
            request.timestamps.sound.iter().enumerate().map(|(position, it)| (&it.checkpoint, Some(position)));
        for (checkpoint, stamp) in stamped.chain([(&request.checkpoint, None)]) {
            for point in &checkpoint.0 {
                unmet.insert(point);
                expected.entry(&point.subject).or_default().entry(point.mark).or_default().push((point, stamp));
            }
        }
        let selected = || catalog.folders.iter().enumerate().filter(|(position, _)| is_selected(*position));
        let parts = selected().flat_map(|(_, folder)| {
            unread_parts(source, &folder.path, earlier.get(&folder.path).map(|it| &it.listing))
        });
        source.expect(&mut parts.flatten().map(|(_, stretch)| stretch));
        for (position, folder) in selected() {
            manifests.read((position, folder), earlier.remove(&folder.path), inputs, &expected, &mut unmet)?;
        }
        let mut longest: BTreeMap<SegmentId, u64> = BTreeMap::new();
        let files: Vec<_> = catalog.folders.iter().map(|folder| segment_sizes(source, folder)).collect();
        for (id, len) in files.iter().flatten().filter_map(|(name, len)| Some((id_of(name)?, *len))) {
            longest.entry(id).and_modify(|known| *known = len.max(*known)).or_insert(len);
        }
        for (position, kept) in &mut manifests.folders {
            let findings = kept.check_files(&files[*position], &longest, recent, request);
            manifests.findings.extend(findings.into_iter().map(|finding| (Some(*position), finding)));
        }
        manifests.check_names(catalog);
        manifests.check_hosts(recent, inputs);

        let is_store = |kept: &Manifest| kept.listing.subject == STORE_SUBJECT;
        let servers =
            || catalog.folders.iter().filter(|folder| folder.kind == FolderKind::Server || folder.has_manifest);
        let has_store = manifests.folders.values().any(is_store);
        let is_by_host =
            !has_store && servers().count() > 0 && servers().all(|folder| request.paths.contains(&folder.path));
        if !request.server_keys.is_empty() && !has_store && !is_by_host && servers().count() > 0 {
            let message = wording::no_store_manifest();
            manifests.findings.push((None, Finding::new(Verdict::Incomplete, Kind::BadManifest, message)));
        }
        let mut reported = BTreeSet::new();
        for point in unmet {
            let holder = manifests
                .folders
                .iter()
                .find(|(_, kept)| kept.listing.subject == point.subject)
                .map(|(position, _)| *position);
            if holder.is_none() && (is_by_host || !request.asks_for(&point.subject)) {
                manifests.checkpoint.0.extend(request.checkpoint.0.get(point).cloned());
                continue;
            }
            if holder.is_some_and(|holder| manifests.folders[&holder].has_pruned_past(point, catalog))
                || !reported.insert(&point.subject)
            {
                continue;
            }
            let subject =
                if point.subject == STORE_SUBJECT { wording::the_store() } else { printable(&point.subject).into() };
            let message = wording::rolled_back(subject);
            manifests.findings.push((holder, Finding::new(Verdict::Tampered, Kind::RolledBack, message)));
        }
        Ok(manifests)
    }

    pub fn is_empty(&self) -> bool {
        self.folders.is_empty()
    }

    /// With the positions of their folders.
    pub fn all(&self) -> impl Iterator<Item = (usize, &Manifest)> {
        self.folders.iter().map(|(position, kept)| (*position, kept))
    }

    pub fn into_all(self) -> impl Iterator<Item = (usize, Manifest)> {
        self.folders.into_iter()
    }

    pub fn listed(&self, copy: &SegmentCopy) -> Option<&Listed> {
        self.folders.get(&copy.folder)?.listing.segments.get(&copy.path.name())
    }

    /// How much of it the server has signed for. `None` in a folder without a manifest.
    pub fn signed_len(&self, copy: &SegmentCopy) -> Option<u64> {
        self.folders.contains_key(&copy.folder).then(|| self.listed(copy).map_or(0, |listed| listed.len))
    }

    /// When any server last had news of the run.
    pub fn last_arrival_of(&self, run: &RunFiles) -> Option<i64> {
        let arrivals = self.last_arrivals.get_or_init(|| {
            let mut arrivals = BTreeMap::new();
            for (name, listed) in self.folders.values().flat_map(|kept| &kept.listing.segments) {
                if let Some((run, _)) = id_of(name).filter(|_| listed.len > 0 || !listed.is_pruned) {
                    let known = arrivals.entry(run).or_insert(i64::MIN);
                    *known = listed.last_time().max(*known);
                }
            }
            arrivals
        });
        arrivals.get(&run.opening.name()).copied()
    }

    /// Whether the run's agent was still sending it where the manifests end.
    pub fn was_running(&self, run: &RunFiles) -> bool {
        let mut contacts =
            run.folders.iter().filter_map(|folder| self.folders.get(folder)).map(|it| &it.listing.contact);
        contacts.any(|contact| contact.as_ref().is_none_or(|contact| contact.is_connected))
    }

    /// Whether the timestamp at this position has seen all that the manifest says of the copy.
    pub fn is_stamped(&self, copy: &SegmentCopy, timestamp: usize) -> bool {
        let seen =
            self.folders.get(&copy.folder).filter(|kept| kept.is_trusted).and_then(|it| it.stamped.get(&timestamp));
        seen.zip(self.listed(copy))
            .is_some_and(|(seen, listed)| listed.signed_digest().is_some() && listed.last.mark <= *seen)
    }

    pub fn has_trusted_store(&self) -> bool {
        self.folders.values().any(|kept| kept.is_trusted && kept.listing.subject == STORE_SUBJECT)
    }

    /// Who says in a folder's manifest that it was given this run. `None` if no sound manifest there has the run.
    ///
    /// A sealed key need not have signed the rest, since a server's key can change after a run has ended.
    pub fn authorship(&self, folder: usize, run: &RunFiles, sealed_keys: &BTreeSet<String>) -> Option<Authorship> {
        let (Manifest { listing, is_trusted, .. }, name) = (self.folders.get(&folder)?, run.opening.name());
        let of_run = listing.segments.range(name.clone()..).take_while(|(file, _)| file.starts_with(&name));
        let listed_at = of_run.map(|(_, listed)| listed.first.mark).min();
        // Such segments are reported as unlisted.
        let has_segments = run.segments.values().flatten().any(|copy| copy.folder == folder);
        let retention = listing.retention.get(&run.opening.chain_id());
        let is_pruned = *is_trusted && retention.is_some_and(|pruned| pruned.kept_from > (run.opening.run, 0));
        let is_sound = !listing.signers.is_empty() && listing.flaws().all(|flaw| matches!(flaw, Flaw::Damaged(_)));
        let mut signers = listing.signed_up_to.iter().filter(|(_, mark)| Some(**mark) >= listed_at);
        (is_sound && (listed_at.is_some() || has_segments || is_pruned)).then(|| match () {
            () if *is_trusted => Authorship::Trusted,
            () if signers.any(|(key, _)| sealed_keys.contains(&hex::encode(key))) => Authorship::Sealed,
            () if sealed_keys.is_empty() => Authorship::Unknown,
            () => Authorship::Other,
        })
    }

    pub fn is_trusted(&self, folder: usize) -> bool {
        self.folders.get(&folder).is_some_and(|kept| kept.is_trusted)
    }

    pub fn subject(&self, folder: usize) -> Option<&str> {
        self.folders.get(&folder).map(|kept| kept.listing.subject.as_str())
    }

    /// `holders` are the folders that have some of the chain.
    pub fn absent(&self, chain: &Digest, runs: &[&RunFiles], holders: &BTreeSet<usize>) -> AbsentSegments<'_> {
        let (mut absent, holders) =
            (AbsentSegments::default(), || holders.iter().filter_map(|folder| self.folders.get(folder)));
        let numbers: BTreeMap<String, u64> = runs.iter().map(|run| (run.opening.name(), run.opening.run)).collect();
        let oldest_in = |kept: &Manifest| {
            let unpruned = kept.listing.segments.iter().filter(|(_, listed)| !listed.is_pruned && listed.len > 0);
            unpruned
                .filter_map(|(name, _)| {
                    split_segment_name(name).and_then(|(run, index)| Some((*numbers.get(run)?, index)))
                })
                .min()
        };
        for kept in holders() {
            // A host can make a second folder, and have that pruned up to any segment that it names.
            let oldest_elsewhere =
                holders().filter(|other| other.listing.subject != kept.listing.subject).filter_map(oldest_in).min();
            let is_start = oldest_elsewhere
                .is_none_or(|oldest| kept.listing.retention.get(chain).is_none_or(|pruned| pruned.kept_from <= oldest));
            let retention =
                if kept.is_trusted && is_start { &mut absent.retention } else { &mut absent.claimed_retention };
            *retention = kept.listing.retention.get(chain).max(*retention);
            absent.awaited.extend(&kept.awaited);
            absent.last_arrival = absent.last_arrival.max(kept.listing.last_arrival);
        }
        absent
    }

    /// The arrivals are many, so they are read again for each segment that needs them.
    pub fn receipt(&self, source: &dyn Source, copy: &SegmentCopy, with_arrivals: bool) -> Result<Receipt, Failure> {
        let sought = copy.path.name();
        let Some((kept, listed)) =
            self.folders.get(&copy.folder).and_then(|kept| Some((kept, kept.listing.segments.get(&*sought)?)))
        else {
            return Ok(Receipt::default());
        };
        let mut receipt = Receipt { whole: listed.digest.map(|digest| (listed.len, digest)), ..Receipt::default() };
        if with_arrivals {
            let parts = listed.first.mark.part..=listed.last.mark.part;
            for part in parts_in(source, &kept.path)?.into_iter().filter(|part| parts.contains(part)) {
                let bytes = source.read(&rest_of_part(&kept.path, Mark { part, offset: 0 }))?;
                Cursor::start_of(part).read(&bytes, |_, time, entry| {
                    let arrival = match entry {
                        Entry::Arrived { name, len, at, .. } if name == sought => (len, at),
                        Entry::Whole { name, len, .. } if name == sought => (len, time),
                        _ => return,
                    };
                    receipt.arrivals.extend(
                        Some(arrival).filter(|_| receipt.arrivals.last().is_none_or(|last| last.0 < arrival.0)),
                    );
                });
            }
        }
        Ok(receipt)
    }

    fn read(
        &mut self,
        (position, folder): (usize, &Folder),
        earlier: Option<Manifest>,
        Inputs { request, source, .. }: Inputs,
        expected: &Expected,
        unmet: &mut BTreeSet<&Point>,
    ) -> Result<(), Failure> {
        let mut report = |verdict, what: Words| {
            let message = wording::in_folder(&folder.path, what);
            self.findings.push((Some(position), Finding::new(verdict, Kind::BadManifest, message)));
        };
        let (earlier, met_earlier) = earlier.map(|kept| (kept.listing, kept.met)).unzip();
        let mut points = earlier.as_ref().and_then(|listing| expected.get(&*listing.subject));
        let (mut met, mut stamped) = (Vec::<Cursor>::new(), BTreeMap::new());
        let mut visit = |cursor: &Cursor, _: i64, entry: Entry| {
            if let Entry::Part { subject, .. } = entry {
                points = expected.get(subject);
            }
            let here = points.and_then(|points| points.get(&cursor.mark)).into_iter().flatten();
            for (point, timestamp) in here.filter(|(point, _)| point.hash == cursor.hash) {
                unmet.remove(*point);
                met.extend(met.last().is_none_or(|last| last.mark < cursor.mark).then(|| cursor.clone()));
                stamped.extend(timestamp.map(|timestamp| (timestamp, cursor.mark)));
            }
        };
        let passed = met_earlier.iter().flatten().chain(earlier.as_ref().map(|listing| &listing.synced));
        passed.for_each(|cursor| visit(cursor, 0, Entry::Unknown));
        let Some(listing) =
            (if folder.has_manifest { read_listing(source, &folder.path, earlier, visit)? } else { None })
        else {
            if folder.kind == FolderKind::Server && !request.server_keys.is_empty() {
                report(Verdict::Incomplete, wording::no_manifest());
            }
            return Ok(());
        };

        let mut is_trusted = !request.server_keys.is_empty() && !listing.signers.is_empty();
        for flaw in listing.flaws() {
            is_trusted &= matches!(flaw, Flaw::Damaged(_));
            match flaw {
                Flaw::Damaged(part) => report(Verdict::Incomplete, wording::part_damaged(part_name(part))),
                Flaw::Forged(part) => report(Verdict::Tampered, wording::part_forged(part_name(part))),
                Flaw::Break(part) => report(Verdict::Tampered, wording::parts_broken(part_name(part))),
            }
        }
        for certifier in request.server_keys.strangers(&listing.signers) {
            is_trusted = false;
            match certifier {
                Certifier::Other(key) if !request.server_keys.is_empty() => {
                    report(Verdict::Incomplete, wording::other_signer(key))
                }
                Certifier::Nobody => report(Verdict::Tampered, wording::uncertified_signer()),
                _ => {}
            }
        }
        if is_trusted {
            let arrived = listing.segments.iter().filter(|(name, listed)| listed.len > 0 && id_of(name).is_some());
            let newest = arrived.max_by_key(|(_, listed)| listed.first).map_or("-", |(name, _)| name).to_owned();
            let Cursor { mark, hash, .. } = listing.synced;
            self.checkpoint.0.insert(Point { subject: listing.subject.clone(), mark, hash, newest });
        }
        let checked_to = met.last().map(|cursor| cursor.mark).unwrap_or_default();
        self.folders.insert(
            position,
            Manifest {
                path: folder.path.clone(),
                listing,
                is_trusted,
                checked_to,
                met,
                stamped,
                awaited: BTreeSet::new(),
            },
        );
        Ok(())
    }

    /// Only a segment that is whole has a digest. Any other could be swapped for a longer one.
    fn check_names(&mut self, catalog: &Catalog) {
        for run in catalog.chains.values().flat_map(BTreeMap::values) {
            let run_name = run.opening.name();
            for (index, copy) in
                run.segments.iter().flat_map(|(index, copies)| copies.iter().map(move |copy| (*index, copy)))
            {
                let name = copy.path.name();
                let is_listed =
                    self.folders.get(&copy.folder).is_some_and(|kept| kept.listing.segments.contains_key(&*name));
                if is_listed && split_segment_name(&name).is_some_and(|named| named != (&run_name, index)) {
                    let message = wording::misnamed(&copy.path);
                    self.findings.push((Some(copy.folder), Finding::new(Verdict::Tampered, Kind::Altered, message)));
                }
            }
        }
    }

    fn check_hosts(&mut self, recent: Option<i64>, Inputs { request, source, .. }: Inputs) {
        let stores: Vec<&Manifest> =
            self.folders.values().filter(|kept| kept.listing.subject == STORE_SUBJECT).collect();
        for (position, Manifest { listing, path, .. }) in self.folders.iter().filter(|(_, kept)| kept.is_trusted) {
            let is_enrolled = stores.iter().any(|store| store.listing.nodes.contains_key(&listing.subject));
            if !stores.is_empty() && listing.subject != STORE_SUBJECT && !is_enrolled {
                let message = wording::folder_unlisted(path);
                self.findings.push((Some(*position), Finding::new(Verdict::Incomplete, Kind::Unlisted, message)));
            }
        }
        let present: BTreeSet<&str> = self.folders.values().map(|kept| kept.listing.subject.as_str()).collect();
        for store in self.folders.values() {
            let nodes = &store.listing.nodes;
            let newest_present = nodes
                .iter()
                .filter(|(folder, _)| present.contains(folder.as_str()))
                .map(|(_, node)| node.added.mark)
                .max();
            for (folder, node) in
                nodes.iter().filter(|(folder, _)| !present.contains(folder.as_str()) && request.asks_for(folder))
            {
                // A crash can leave a node's folder without a manifest, before anything was stored.
                let is_empty = source.files_in(&store.path.join(folder)).is_ok_and(|files| files.len() <= 1);
                let is_recent_copy = Some(node.added.mark) < newest_present || node.added.mark <= store.checked_to;
                let is_certain = !is_empty && (is_recent_copy || request.disclosure.is_some());
                if is_certain || recent.is_none_or(|recent| node.added.time < recent) {
                    let what = wording::log_begun_at(printable(folder), short_time(node.added.time));
                    self.findings.push((None, vanished(what, wording::is_absent(), is_certain)));
                }
            }
        }
    }
}

impl Manifest {
    /// Whether all that a checkpoint saw has been pruned since, in a way that the verdict shows.
    fn has_pruned_past(&self, point: &Point, catalog: &Catalog) -> bool {
        let Listing { subject, trimmed_to, first_part, retention, .. } = &self.listing;
        let is_pruned = |(run_name, index): (&str, u64)| {
            retention.iter().any(|(chain, pruned)| {
                let mut runs = catalog.chains.get(chain).into_iter().flat_map(BTreeMap::values);
                runs.any(|run| run.opening.name() == run_name && pruned.kept_from > (run.opening.run, index))
            })
        };
        self.is_trusted
            && subject != STORE_SUBJECT
            && point.mark.part < *trimmed_to.min(first_part)
            && split_segment_name(&point.newest).is_none_or(is_pruned)
    }

    fn check_files(
        &mut self,
        files: &BTreeMap<String, u64>,
        longest: &BTreeMap<SegmentId, u64>,
        recent: Option<i64>,
        request: &Request,
    ) -> Vec<Finding> {
        // A bundle has stricter rules for its files.
        let (period, is_bundle) = (request.judged_period(), request.disclosure.is_some());
        let runs_here: BTreeSet<&str> = files.keys().filter_map(|name| Some(split_segment_name(name)?.0)).collect();
        let (segments, mut findings) = (&self.listing.segments, Findings::default());
        let newest_present = files.keys().filter_map(|name| segments.get(name)?.begun).max();
        let horizon = self.checked_to.max(newest_present.unwrap_or_default());
        let is_settled = |listed: &Listed| listed.last.mark <= horizon;
        let delivered = segments
            .iter()
            .filter(|(_, listed)| !listed.is_pending() && (listed.owed == 0 || listed.is_pruned || is_settled(listed)));
        let delivered: BTreeSet<SegmentId> = delivered.filter_map(|(name, _)| id_of(name)).collect();
        let all = segments.keys().chain(files.keys()).filter_map(|name| id_of(name));
        self.awaited = all.filter(|id| !delivered.contains(id)).collect();

        let (mut backlog, mut backlog_bytes) = (Vec::new(), 0);
        for (name, listed) in segments.iter().filter(|(_, listed)| !listed.is_pruned) {
            let (what, found) = (self.path.join(name), files.get(name).copied());
            let is_whole = listed.digest.is_some();
            if self.is_trusted && is_whole && !period.starts_by(listed.last_time()) {
                continue;
            }
            // An archive lacks the segments that still grow. If the period needs one, its run shows that.
            let is_later = !is_whole
                && listed.last.mark > self.checked_to
                && period.ends_before(listed.first.time)
                && split_segment_name(name).is_some_and(|(run, _)| runs_here.contains(run));
            if is_bundle || self.is_trusted && is_later {
            } else if is_whole && found > Some(listed.len) {
                findings.push(Finding::new(Verdict::Tampered, Kind::Altered, wording::too_long(what)));
            } else if found.unwrap_or(0) < listed.len {
                // Segments that are no backlog are created in order.
                let was_created =
                    found.is_none() && listed.owed == 0 && listed.begun.is_some_and(|begun| begun < horizon);
                let is_certain = is_whole && (is_settled(listed) || was_created) || listed.last.mark <= self.checked_to;
                if is_certain || recent.is_none_or(|recent| listed.last.time < recent) {
                    let how = if found.is_none() { wording::is_absent() } else { wording::is_cut() };
                    findings.push(vanished(wording::received_file(what), how, is_certain).at(Some(listed.last_time())));
                }
            }
            let id = id_of(name).filter(|id| listed.is_pending() && self.awaited.contains(id));
            if let Some(lacking @ 1..) =
                id.and_then(|id| listed.owed.checked_sub(longest.get(&id).copied().unwrap_or(0)))
            {
                backlog.push(name);
                backlog_bytes = lacking.saturating_add(backlog_bytes);
            }
        }
        if let Some(first) = backlog.first() {
            let (count, size) = (counted(backlog.len() as u64, "segment"), human_size(backlog_bytes));
            let message = wording::backlog(size, count, printable(first));
            findings.push(Finding::new(Verdict::Incomplete, Kind::Backlog, message));
        }
        if request.archives.contains(&self.path.parent()) {
            for (name, listed) in self.holes(files).filter(|(_, listed)| period.starts_by(listed.last_time())) {
                let message = wording::not_archived(self.path.join(name));
                findings.push(Finding::new(Verdict::Incomplete, Kind::Vanished, message).at(Some(listed.last_time())));
            }
        }
        // The archive keeps segments whose part of the manifest the server has trimmed.
        let pruned_through = self.listing.retention.values().map(|retention| retention.kept_from).max();
        let is_pruned = |name: &str| {
            id_of(name)
                .and_then(|(run, index)| Some((run_number(&run)?, index)))
                .is_some_and(|place| Some(place) < pruned_through)
        };
        for name in files.keys().filter(|name| !is_bundle && !segments.contains_key(*name) && !is_pruned(name)) {
            let message = wording::segment_unlisted(self.path.join(name));
            findings.push(Finding::new(Verdict::Incomplete, Kind::Unlisted, message));
        }
        findings.into_vec()
    }

    /// Pruned segments that an archive lacks some of. Its oldest may expire, so only those from its first on count.
    fn holes(&self, files: &BTreeMap<String, u64>) -> impl Iterator<Item = (&String, &Listed)> {
        let from_first = self.listing.segments.iter().skip_while(|(name, _)| !files.contains_key(*name));
        let began = from_first.clone().next().map_or(0, |(_, first)| first.last_time());
        let is_short = |name: &String, listed: &Listed| files.get(name).copied().unwrap_or(0) < listed.len;
        from_first
            .filter(move |(name, listed)| listed.is_pruned && listed.last_time() >= began && is_short(name, listed))
    }
}

impl AbsentSegments<'_> {
    /// How many of a run's segments in this range the server still expects.
    pub fn awaited(&self, run_name: &str, indices: core::ops::Range<u64>) -> u64 {
        let (first, end) =
            ((run_name.to_owned(), indices.start), (run_name.to_owned(), indices.end.max(indices.start)));
        self.awaited.range::<&SegmentId, _>(&first..&end).count() as u64
    }
}

fn vanished(what: Words, how: Words, is_certain: bool) -> Finding {
    let doubt = if is_certain { Words::default() } else { wording::copy_may_be_old() };
    Finding::new(Verdict::tampered_if(is_certain), Kind::Vanished, wording::vanished(what, how, doubt))
}

fn segment_sizes(source: &dyn Source, folder: &Folder) -> BTreeMap<String, u64> {
    let size = |path: &Location| Some((path.name(), source.size(path)?));
    folder.segments.iter().filter_map(size).collect()
}

fn id_of(name: &str) -> Option<SegmentId> {
    split_segment_name(name).map(|(run_name, index)| (run_name.to_owned(), index))
}
