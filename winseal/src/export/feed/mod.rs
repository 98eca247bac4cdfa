//! `--follow`: prints a growing log, each event and finding once.
//!
//! A *check* is the verifier's usual work, less the segments that are done. It alone gives findings, and it runs on a
//! thread of its own. Each run that it finds growing gets a *tail*, which keeps its place and hands on the new
//! events. A host is checked again when its tail or its folder gives a cause, and now and then without one.

mod cursor;
mod follower;
mod outlet;
mod schedule;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use winseal_format::Digest;
use winseal_format::names::host_of;
use winseal_format::text::matches_any;
use winseal_verify::finding::Verdict;
use winseal_verify::identities::Identities;
use winseal_verify::report::Report;
use winseal_verify::source::{Location, Stretch};

pub use outlet::Fed;

use crate::events::read::{Inquiry, io_kind};
use crate::events::{EventStream, View};
use crate::export::feed::cursor::Cursor;
use crate::export::feed::follower::{Follower, News};
use crate::export::feed::outlet::{Outlet, Shared};
use crate::export::feed::schedule::Schedule;
use crate::files::folders::{location_of, path_of};
use crate::files::{self, replace_file};
use crate::places::Places;
use crate::places::watcher::Watcher;
use crate::wire::reading::StoredRun;

const TURN: Duration = Duration::from_millis(100);
/// Over SSH they share a round trip.
const READS_AT_ONCE: usize = 256;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

struct Feed<'a, S> {
    shared: &'a Shared<'a, S>,
    view: &'a View,
    identities: &'a Identities,
    cursor_file: Option<&'a Path>,
    /// The user's patterns.
    hosts: Vec<String>,
    max_heartbeat_age: Duration,
    places: &'a Places,
    watch: Watcher<'a>,
    /// As of the last time that the watch answered.
    runs: BTreeMap<Digest, StoredRun>,
    schedule: Schedule,
    followers: BTreeMap<Digest, Follower<'a>>,
    /// The file of each run on which its tail has ended.
    given_up: BTreeMap<Digest, Location>,
    saved_at: Instant,
}

/// A check gives its inquiry back, with how long it took.
type Checked = (Inquiry, Result<Report>, Duration);

/// Returns the worst verdict that it printed, and the sink, once `is_stopping` is set.
pub fn follow<S: Fed>(
    mut sink: S,
    inquiry: Inquiry,
    view: &View,
    cursor_file: Option<&Path>,
    is_stopping: &'static AtomicBool,
) -> Result<(Verdict, S)> {
    let (request, places) = (&inquiry.request, inquiry.places.clone());
    let (cursor, identities) = (Cursor::read(cursor_file, request.period.since)?, request.identities.clone());
    sink.start_from(cursor.since);
    let outlet = Outlet { sink, cursor, extents: Vec::new(), doubts: BTreeMap::new(), verdict: Verdict::Intact };
    let shared = Shared { outlet: outlet.into(), is_stopping };
    let watch = Watcher::new(&places, &request.paths, is_stopping)?;
    let mut feed = Feed {
        shared: &shared,
        view,
        identities: &identities,
        cursor_file,
        hosts: request.hosts.clone(),
        max_heartbeat_age: request.max_heartbeat_age.unwrap_or_default(),
        places: &places,
        runs: watch.runs()?,
        watch,
        schedule: Schedule::default(),
        followers: BTreeMap::new(),
        given_up: BTreeMap::new(),
        saved_at: Instant::now(),
    };
    feed.save()?;
    let outcome = std::thread::scope(|scope| {
        let outcome = feed.run(scope, inquiry);
        // Which ends a check that is under way.
        is_stopping.store(true, std::sync::atomic::Ordering::Relaxed);
        outcome
    });
    outcome
        .or_else(|error| if io_kind(&error) == Some(ErrorKind::Interrupted) { Ok(()) } else { Err(error) })
        .and(feed.save())?;
    drop(feed);
    let Outlet { verdict, sink, .. } = shared.outlet.into_inner().expect("no holder panics");
    Ok((verdict, sink))
}

impl<'a, S: Fed> Feed<'a, S> {
    fn run<'scope>(&mut self, scope: &'scope Scope<'scope, 'a>, inquiry: Inquiry) -> Result<()> {
        let (mut idle, mut checking) = (Some(inquiry), None::<ScopedJoinHandle<Checked>>);
        while !self.shared.is_stopping() {
            if let Some(check) = checking.take_if(|check| check.is_finished()) {
                idle = Some(self.end_check(check.join().expect("a check does not panic"))?);
            }
            self.view.read_on()?;
            self.read_tails()?;
            if idle.is_some()
                && let Some(hosts) = self.schedule.next()
            {
                self.runs = self.watch.runs()?;
                checking = idle.take().map(|inquiry| self.start_check(scope, inquiry, hosts));
            }
            if self.saved_at.elapsed() > SAVE_INTERVAL {
                self.save()?
            } else {
                self.shared.lock().sink.flush()?
            }
            if !self.followers.values().any(|follower| follower.is_behind) {
                std::thread::sleep(TURN);
            }
        }
        Ok(())
    }

    fn read_tails(&mut self) -> Result<()> {
        let (changes, mut ended, mut news) = (self.watch.changes()?, Vec::new(), BTreeMap::new());
        let mut changed = changes.files;
        if changes.had_outage {
            self.schedule.add(None);
            changed.extend(self.followers.values().map(|follower| follower.file.clone()));
        }
        let wanted = self.followers.iter_mut().filter_map(|(digest, it)| Some((*digest, it.wanted(&mut changed)?)));
        for some in Vec::from_iter(wanted).chunks(READS_AT_ONCE) {
            let (digests, stretches): (Vec<Digest>, Vec<Stretch>) = some.iter().cloned().unzip();
            for (digest, bytes) in digests.into_iter().zip(self.places.read_now(&stretches)) {
                news.insert(digest, self.followers.get_mut(&digest).expect("it was there").take(bytes.ok())?);
            }
        }
        let oldest = files::now().saturating_sub(self.max_heartbeat_age.as_nanos() as i64);
        for (digest, follower) in &self.followers {
            let (news, is_silent) =
                (news.remove(digest).unwrap_or(News::Nothing), follower.has_been_silent_since(oldest));
            if news != News::Nothing || is_silent {
                self.schedule.add(Some(follower.run.host.clone()));
            }
            self.given_up.extend((news == News::Ended).then(|| (*digest, follower.file.clone())));
            ended.extend((news == News::Ended || is_silent).then_some(*digest));
        }
        ended.iter().for_each(|digest| drop(self.followers.remove(digest)));
        for folder in changed.iter().map(|file| location_of(path_of(file).with_file_name("")).name()) {
            match host_of(&folder) {
                Some(host) if !self.hosts.is_empty() && !matches_any(&self.hosts, host) => {}
                host => self.schedule.add(host.map(str::to_owned)),
            }
        }
        Ok(())
    }

    fn start_check<'scope>(
        &self,
        scope: &'scope Scope<'scope, 'a>,
        mut inquiry: Inquiry,
        hosts: Vec<String>,
    ) -> ScopedJoinHandle<'scope, Checked> {
        let (shared, view, outlet) = (self.shared, self.view, &mut *self.shared.lock());
        let request = &mut inquiry.request;
        request.hosts = if hosts.is_empty() { self.hosts.clone() } else { hosts };
        (request.seen, request.period.since) = (Some(outlet.cursor.seen(&self.runs)), outlet.cursor.since);
        outlet.extents.clear();
        scope.spawn(move || {
            let began = Instant::now();
            let report = inquiry.verify(Some(&mut EventStream::new(shared, view)));
            (inquiry, report, began.elapsed())
        })
    }

    fn end_check(&mut self, (inquiry, report, took): Checked) -> Result<Inquiry> {
        let request = &inquiry.request;
        let is_of_all = request.hosts == self.hosts;
        self.schedule.done(took, is_of_all);
        let has_folders = || request.paths.iter().all(|path| !self.places.is_on_disk(path) || path_of(path).exists());
        let report = match report {
            // A segment was pruned in the meantime.
            Err(error) if io_kind(&error) == Some(ErrorKind::NotFound) && has_folders() => {
                self.schedule.add(None);
                return Ok(inquiry);
            }
            report => report?,
        };
        let extents = self.shared.lock().take_report(&report, is_of_all);
        self.shared.lock().doubts.values().for_each(|(host, _)| self.schedule.add_later(host.clone()));
        let unfollowed = extents
            .iter()
            .filter(|(run, _)| self.followers.get(&run.digest).is_none_or(|it| it.run.is_verified != run.is_verified));
        let files: Vec<&Location> = unfollowed.filter_map(|(_, extent)| Some(&extent.growing.as_ref()?.path)).collect();
        let mut headers = follower::read_headers(self.places, &files);
        for (run, extent) in extents {
            let (digest, host) = (run.digest, run.host.clone());
            // A predecessor that has arrived since can show that the run is not the host's.
            if self.followers.get(&digest).is_some_and(|it| extent.is_forged || it.run.is_verified != run.is_verified) {
                self.followers.remove(&digest);
            }
            let is_new = |file: &Location| self.given_up.get(&digest) != Some(file);
            match extent.growing.filter(|growing| is_new(&growing.path)) {
                _ if extent.is_closed => drop((self.followers.remove(&digest), self.given_up.remove(&digest))),
                Some(growing) if !self.followers.contains_key(&digest) => {
                    let sink = Box::new(EventStream::new(self.shared, self.view));
                    let start = |header| Follower::start(self.identities, run, (growing.clone(), header), sink);
                    self.followers.extend(headers.remove(&growing.path).and_then(start).map(|it| (digest, it)));
                }
                _ => {}
            }
            // Nothing else would notice that it has fallen silent.
            if extent.goes_on && !self.followers.contains_key(&digest) {
                self.schedule.add_later(Some(host));
            }
        }
        self.save().map(|()| inquiry)
    }

    /// The cursor moves only past what has been written out.
    fn save(&mut self) -> Result<()> {
        if self.cursor_file.is_some() && !self.shared.lock().cursor.is_saved {
            // A server that has gone must not keep the cursor from being saved.
            self.runs = self.watch.runs().unwrap_or_else(|_| std::mem::take(&mut self.runs));
        }
        let mut outlet = self.shared.lock();
        outlet.sink.flush()?;
        if let Some(path) = self.cursor_file.filter(|_| !std::mem::replace(&mut outlet.cursor.is_saved, true)) {
            let bytes = outlet.cursor.encode(&self.runs)?;
            drop(outlet);
            replace_file(path, &bytes)?;
        }
        self.saved_at = Instant::now();
        Ok(())
    }
}
