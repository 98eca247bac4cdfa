//! `--index`: says which segments can hold an answer. The events themselves always come from the log.

mod builder;
mod contents;
mod keys;
mod query;
mod store;
mod terms;

use std::collections::BTreeSet;
use std::path::Path;

use age::secrecy::ExposeSecret;
use anyhow::Result;
use tracing::{info, warn};
use winseal_format::text::counted;
use winseal_verify::Chosen;
use winseal_verify::report::Report;
use winseal_verify::request::Request;
use zeroize::Zeroizing;

pub use keys::{Key, Keys};
pub use query::{Query, SegmentId, Wanted};
pub use terms::Part;

use crate::events::index::builder::Builder;
use crate::events::index::contents::{Run, Runs, Segment, Survey, digest_of};
use crate::events::index::store::{Damaged, Store};
use crate::events::mask::Secrets;
use crate::events::read::Inquiry;
use crate::events::stream::{EventSink, EventStream, View};
use crate::files::folders::path_of;

/// Raise it with any change to what is stored. A reader then starts a new file.
const VERSION: u32 = 1;
const CONTENTS: &[u8] = b"contents";

pub struct Index {
    store: Store,
    runs: Runs,
    inquiry: Inquiry,
    /// What the last check found, and the earlier ones.
    report: Report,
    /// By run and index, the segments that this reader has checked.
    checked: BTreeSet<(String, u64)>,
}

impl Index {
    /// Brings it up to date for the hosts of the request, whatever its period. If they have no log, the request
    /// comes back, for a plain check to say why.
    pub fn open(folder: &Path, inquiry: Inquiry) -> Result<Result<Self, Inquiry>> {
        let store = Store::open(folder, &secret_of(&inquiry.request))?;
        let mut index = Self { store, runs: Runs::new(), inquiry, report: Report::default(), checked: BTreeSet::new() };
        index.mending(|index| {
            let stored = index.store.get(CONTENTS)?.map(|bytes| serde_json::from_slice(&bytes).map_err(|_| Damaged));
            index.runs = stored.transpose()?.unwrap_or_default();
            index.update()
        })?;
        Ok(if index.report.hosts.is_empty() { Err(index.inquiry) } else { Ok(index) })
    }

    pub fn choose(&mut self, query: &Query) -> Result<Chosen> {
        self.mending(|index| {
            let mut chosen = Chosen::new();
            for (name, run) in index.selected() {
                for (number, segment) in &run.segments {
                    if let Some((digest, end)) = digest_of(name).zip(number.checked_add(1))
                        && (run.lacks_its_end && !segment.is_whole
                            || index.may_answer((digest, *number), segment, query)?)
                    {
                        chosen.entry(digest).or_default().insert(*number..end);
                    }
                }
            }
            Ok(chosen)
        })
    }

    /// Of the bytes of the hosts' segments, from 0 to 1.
    pub fn share_of(&self, chosen: &Chosen) -> f64 {
        let (mut part, mut all) = (0, 1);
        for (name, run) in self.selected() {
            let indices = digest_of(name).and_then(|digest| chosen.get(&digest));
            for (index, bytes) in run.segments.iter().filter_map(|(index, it)| Some((index, it.copies.first()?.bytes)))
            {
                part += if indices.is_some_and(|indices| indices.contains(index)) { bytes } else { 0 };
                all += bytes;
            }
        }
        part as f64 / all as f64
    }

    pub fn read(&mut self, chosen: &Chosen, view: &View, reader: impl EventSink) -> Result<()> {
        let found = self.inquiry.read_again(chosen, &mut EventStream::new(reader, view))?;
        for (digest, indices) in chosen {
            self.checked.extend(indices.iter().cloned().flatten().map(|index| (hex::encode(digest), index)));
        }
        let count = self.report.findings.len();
        self.report.has_unverified_runs |= found.has_unverified_runs;
        self.report.add_known(found.findings);
        if self.report.findings.len() > count {
            warn!("the log is no longer what was indexed, so the index is dropped and this answer may lack events");
            self.store.clear()?;
        }
        Ok(())
    }

    /// Says what was not checked again.
    pub fn finish(self) -> Report {
        let segments =
            || self.selected().flat_map(|(name, run)| run.segments.keys().map(|index| (name.clone(), *index)));
        if let unchecked @ 1.. = segments().filter(|segment| !self.checked.contains(segment)).count() {
            let all = counted(segments().count() as u64, "segment");
            info!(
                "not checked again: {unchecked} of {all}, whose files look as they did when they were indexed (verify)"
            );
        }
        self.report
    }

    /// If `work` finds the index damaged, that is built anew and `work` gets another try.
    fn mending<T>(&mut self, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        match work(self) {
            Err(error) if error.is::<Damaged>() => {
                warn!("the index is built anew: {error}");
                self.store.clear()?;
                self.runs.clear();
                self.update().and_then(|()| work(self))
            }
            outcome => outcome,
        }
    }

    fn update(&mut self) -> Result<()> {
        let survey = Survey::take(&self.inquiry.places, &self.inquiry.request.paths)?;
        self.forget(&survey.changed_chains(&self.runs))?;
        self.check(&survey)?;
        let (absent, chains) = survey.take_absent(&mut self.runs, &self.report);
        self.remove(absent.iter())?;
        if !chains.is_empty() {
            self.forget(&chains)?;
            self.check(&survey)?;
        }
        let known: Vec<_> = self.selected().flat_map(|(_, run)| run.findings.clone()).collect();
        self.report.add_known(known);
        let contents = serde_json::to_vec(&self.runs)?;
        match self.store.get(CONTENTS)?.as_ref() == Some(&contents) {
            true => Ok(()),
            false => self.store.write(&[(CONTENTS.to_vec(), Some(contents))], true),
        }
    }

    /// Reads what is new.
    fn check(&mut self, survey: &Survey) -> Result<()> {
        let seen = self.runs.iter().filter_map(|(name, run)| digest_of(name).zip(run.seen())).collect();
        let period = std::mem::take(&mut self.inquiry.request.period);
        let (mut builder, view) =
            (Builder::new(&self.store, &mut self.runs), View { secrets: Secrets::Shown, kube_audit: None });
        self.inquiry.request.seen = Some(seen);
        let report = self.inquiry.verify(Some(&mut EventStream::new(&mut builder, &view)));
        (self.inquiry.request.seen, self.inquiry.request.period) = (None, period);
        let Builder { read, failure, .. } = builder;
        self.report = failure.map_or(report, Err)?;
        // Only the events that are printed matter for that.
        self.report.has_unverified_runs = false;
        for read @ (run, extent, _) in &read {
            let name = hex::encode(run.digest);
            let known = self.runs.entry(name.clone()).or_default();
            let first =
                extent.whole_segments.first().map(|whole| whole.index).or(known.taken.as_ref().map(|(last, _)| *last));
            known.update(read, survey, &self.report);
            self.checked.extend(known.segments.range(first.unwrap_or(0)..).map(|(index, _)| (name.clone(), *index)));
        }
        Ok(())
    }

    fn forget(&mut self, chains: &BTreeSet<String>) -> Result<()> {
        let runs: Runs = self.runs.extract_if(.., |_, run| chains.contains(&run.chain)).collect();
        if !runs.is_empty() {
            warn!("files of the log have changed or gone since they were indexed, so their hosts are checked anew");
        }
        self.remove(runs.values().flat_map(|run| run.segments.values()))
    }

    fn remove<'a>(&self, segments: impl Iterator<Item = &'a Segment>) -> Result<()> {
        let names = segments.flat_map(|segment| Part::ALL.map(|part| segment.name_of(part))).flatten();
        let names: Vec<_> = names.map(|name| (name, None)).collect();
        if names.is_empty() { Ok(()) } else { self.store.write(&names, false) }
    }

    fn selected(&self) -> impl Iterator<Item = (&String, &Run)> {
        let chains: BTreeSet<&String> = self.report.hosts.iter().map(|host| &host.chain).collect();
        self.runs.iter().filter(move |(_, run)| chains.contains(&run.chain))
    }

    fn may_answer(&self, id: SegmentId, segment: &Segment, Query { period, conditions }: &Query) -> Result<bool> {
        if !segment.span.is_some_and(|(from, to)| period.starts_by(to) && !period.ends_before(from)) {
            return Ok(false);
        }
        'lists: for list in conditions {
            for (part, wanted) in list {
                let stored = segment.name_of(*part).map(|name| self.store.get(&name)).transpose()?;
                if wanted.is_in(&stored.flatten().ok_or(Damaged)?, id) {
                    continue 'lists;
                }
            }
            return Ok(false);
        }
        Ok(true)
    }
}

/// The reader's private keys, and all else that an index depends on.
fn secret_of(request: &Request) -> Zeroizing<Vec<u8>> {
    let paths = request
        .paths
        .iter()
        .map(|path| Some(path_of(path).canonicalize().unwrap_or_else(|_| path_of(path).to_owned())));
    let keys = request.server_keys.0.iter().map(|key| key.to_openssh().ok());
    let judged_by = (&request.pinned_chains, BTreeSet::from_iter(keys), request.max_heartbeat_age);
    // The keys of terms come from a hash that another build may compute otherwise.
    let options = (VERSION, keys::key("winseal"), BTreeSet::from_iter(paths), judged_by);
    let mut secret = Zeroizing::new(Vec::with_capacity(1 << 16));
    request
        .identities
        .private_keys
        .iter()
        .for_each(|identity| secret.extend(identity.to_string().expose_secret().bytes()));
    secret.extend(format!("{options:?}").bytes());
    secret
}
