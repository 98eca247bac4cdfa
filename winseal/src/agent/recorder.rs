//! The agent's main loop, from the first key to the close.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tracing::warn;
use winseal_common::maps::{EPOCH_BITS, Priority};
use winseal_common::record::MAX_BODY_BYTES;

use crate::agent::Options;
use crate::agent::containers::Containers;
use crate::agent::flushing::Pacer;
use crate::agent::journal::{Journal, Synced};
use crate::agent::keyring::Keyring;
use crate::agent::loss::LossWatch;
use crate::kernel::clock::{Timer, WallClock};
use crate::kernel::frame::for_each_record;
use crate::kernel::{Probes, Snapshot};
use crate::proto::note::{Close, Note, RunInfo};
use crate::proto::opening::Opening;
use crate::store;
use crate::store::machine::Machine;
use crate::store::spool::Spool;
use crate::store::state::AgentFolder;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const FULL_DISK_RETRY: Duration = Duration::from_millis(100);
const LAST_LOOKUP_TIME: Duration = Duration::from_secs(1);
const CLOSE_TIME: Duration = Duration::from_secs(5);
/// A smaller change in the clocks' distance is noise in measuring it.
const CLOCK_STEP_NS: u64 = 50_000;

pub struct Recorder {
    probes: Probes,
    keyring: Keyring,
    journal: Journal,
    pacer: Pacer,
    loss: LossWatch,
    containers: Containers,
    clock: WallClock,
    info: RunInfo,
    /// Notes that wait for a key.
    unsealed: VecDeque<Note>,
    /// A heartbeat's number and frame, until every lower number is written.
    held_heartbeat: Option<(u64, Vec<u8>)>,
    sync: JoinSet<Result<Synced, store::Error>>,
    _folder: AgentFolder,
}

/// What to wait for after a round of work.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Nothing,
    Nap,
    Event,
    DiskSpace,
}

impl Recorder {
    /// Opens the run, loads its keys and attaches the probes.
    pub fn start(probes: Probes, folder: AgentFolder, spool: Option<Arc<Spool>>, options: &Options) -> Result<Self> {
        let clock = WallClock::open();
        let info = run_info(options, &probes, clock.offset())?;
        let (keyring, journal) = Keyring::open_run(&folder, &options.host, &options.auditors, |opening| {
            Journal::create(opening, options, spool)
        })?;
        let mut recorder = Self {
            probes,
            keyring,
            journal,
            pacer: Pacer::new(options.flushing),
            loss: LossWatch::default(),
            containers: Containers::new(options.host_root.clone()),
            clock,
            info,
            unsealed: VecDeque::new(),
            held_heartbeat: None,
            sync: JoinSet::new(),
            _folder: folder,
        };
        while recorder.keyring.next_epoch_needs() == 0 {
            recorder.keyring.load_next_epoch(&recorder.probes.shared);
        }
        recorder.begin_segment()?;
        recorder.heartbeat(0)?;
        recorder.probes.shared.arm_loss_marker(true);
        ensure!(recorder.round()? != Next::DiskSpace, "the disk is full");
        recorder.probes.attach()?;
        Ok(recorder)
    }

    pub fn opening(&self) -> &Opening {
        self.journal.opening()
    }

    pub fn note(&mut self, note: Note) -> Result<()> {
        self.unsealed.push_back(note);
        self.seal_notes()
    }

    pub fn snapshot(&mut self, pass: Snapshot) -> Result<std::fs::File> {
        Ok(self.probes.snapshot(pass)?)
    }

    pub async fn record_until<T>(&mut self, stop: impl Future<Output = T>) -> Result<T> {
        let (mut stop, timer) = (pin!(stop), Timer::new()?);
        let mut tick = interval(HEARTBEAT_INTERVAL);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        tick.reset();
        loop {
            let next = self.round()?;
            let pause = if next == Next::DiskSpace { FULL_DISK_RETRY } else { self.pacer.nap() };
            // The shipper runs on this thread while we wait.
            tokio::select! {
                biased;
                stopped = &mut stop => return Ok(stopped),
                _ = tick.tick() => {
                    self.probes.unfold()?;
                    self.start_sync();
                }
                Some(note) = self.containers.next_learnt() => self.unsealed.push_back(note),
                Some(synced) = self.sync.join_next() => {
                    let durable = self.journal.synced(synced??);
                    if next != Next::DiskSpace {
                        self.heartbeat(durable)?;
                    }
                }
                () = yield_now(), if next == Next::Nothing => {}
                woken = self.probes.woken(), if matches!(next, Next::Nap | Next::Event) => woken?,
                slept = timer.sleep(pause), if matches!(next, Next::Nap | Next::DiskSpace) => slept?,
            }
        }
    }

    /// Writes every record that was sealed, and then the close.
    pub async fn close(mut self, close: Close) -> Result<()> {
        let deadline = Instant::now() + CLOSE_TIME;
        self.probes.detach();
        while self.probes.unfold()? {
            self.round()?;
            pause_until(deadline).await?;
        }
        // A probe that is still running is past the end of the run, but must not take a number.
        while !self.loss.is_open() && !self.probes.shared.arm_loss_marker(false) {
            self.collect_loss_marker(Instant::now())?;
            pause_until(deadline).await?;
        }
        self.count_loss()?;
        self.loss = LossWatch::default();
        for index in self.probes.shared.cpu_caches() {
            let frames = loop {
                match self.probes.shared.seize_cache(index) {
                    Some(frames) => break frames,
                    None => pause_until(deadline).await?,
                }
            };
            self.journal.add(&frames)?;
            self.journal.write()?;
        }
        self.settle(deadline).await?;
        self.containers.hurry();
        while let Ok(Some(note)) = timeout(LAST_LOOKUP_TIME, self.containers.next_learnt()).await {
            self.unsealed.push_back(note);
        }
        self.settle(deadline).await?;

        // On disk first: the close says that no crash can explain a hole.
        while let Some(synced) = self.sync.join_next().await {
            self.journal.synced(synced??);
        }
        self.start_sync();
        self.journal.synced(self.sync.join_next().await.context("a sync was started")???);
        let frame = self.probes.seal_note(&Note::Close(close).encode())?.context("no key is left for the close")?;
        self.journal.add(&frame)?;
        while !self.journal.write()? {
            pause_until(deadline).await?;
        }
        let job = self.journal.last_sync_job();
        tokio::task::spawn_blocking(|| job.run()).await??;
        Ok(())
    }

    /// Works until every number that was taken is written.
    async fn settle(&mut self, deadline: Instant) -> Result<()> {
        loop {
            let next = self.round()?;
            let is_whole = self.journal.written_below() == self.probes.shared.counter();
            match next {
                Next::Nothing => yield_now().await,
                Next::Nap | Next::Event if is_whole && self.unsealed.is_empty() => return Ok(()),
                _ => pause_until(deadline).await?,
            }
        }
    }

    /// Moves up to one block from the kernel to the disk, and does what that makes due.
    fn round(&mut self) -> Result<Next> {
        let now = Instant::now();
        self.probes.shared.set_asleep(false);
        // With nowhere to put records they stay in the kernel, which counts what it loses.
        if !self.journal.write()? {
            return Ok(Next::DiskSpace);
        }
        // One record on an idle CPU must not hold up a heartbeat, or the keys.
        let refill_waits = self.probes.shared.counter() >= self.keyring.next_epoch_needs() + (1 << EPOCH_BITS);
        let must_sweep = refill_waits || self.held_heartbeat.is_some();
        if self.pacer.sweep_is_due(&self.probes.shared, now) || must_sweep {
            self.probes.sweep(must_sweep)?;
        }
        let took_events = self.drain()?;
        let has_more = self.journal.block_is_full();
        self.attend_to_notes(now)?;
        if !self.journal.write()? {
            return Ok(Next::DiskSpace);
        }

        let written_below = self.journal.written_below();
        if let Some((_, frame)) = self.held_heartbeat.take_if(|(seq, _)| *seq <= written_below) {
            self.journal.add(&frame)?;
        }
        if written_below >= self.keyring.next_epoch_needs() {
            self.journal.announce([self.keyring.load_next_epoch(&self.probes.shared)]);
        }
        if !self.journal.write()? {
            return Ok(Next::DiskSpace);
        }
        if self.journal.rotate_if_due(now)? {
            self.begin_segment()?;
            self.start_sync();
            return Ok(Next::Nothing);
        }

        let is_busy = took_events || self.held_heartbeat.is_some() || self.loss.is_open() || !self.unsealed.is_empty();
        Ok(if has_more || self.journal.written_below() >= self.keyring.next_epoch_needs() {
            Next::Nothing
        } else if is_busy || !self.pacer.try_sleep(&self.probes.shared) {
            Next::Nap
        } else if self.drain()? || !self.journal.containers_seen.is_empty() {
            // Flushed, without a wake-up, just before the probes learnt that we sleep.
            Next::Nothing
        } else {
            Next::Event
        })
    }

    /// Returns whether the ring held anything.
    fn drain(&mut self) -> Result<bool> {
        let mut took_events = false;
        while !self.journal.block_is_full()
            && let Some(added) = self.probes.next_flush(|frames| self.journal.add(frames))
        {
            added?;
            took_events = true;
        }
        Ok(took_events)
    }

    fn attend_to_notes(&mut self, now: Instant) -> Result<()> {
        let offset = self.clock.offset();
        if offset.abs_diff(self.info.clock_offset) > CLOCK_STEP_NS {
            self.info.clock_offset = offset;
            self.unsealed.push_back(Note::Clock { clock_offset: offset });
        }
        self.unsealed
            .extend(self.journal.containers_seen.drain(..).filter_map(|container| self.containers.notice(container)));
        self.collect_loss_marker(now)?;
        // The next marker needs a key whatever happens, and notes leave it one.
        let shared = &self.probes.shared;
        let has_keys = shared.counter() + Priority::Note.headroom(shared.cache_count().into()) <= shared.limit();
        if has_keys && self.loss.rearm(&self.probes, now) {
            self.count_loss()?;
        }
        self.seal_notes()
    }

    fn collect_loss_marker(&mut self, now: Instant) -> Result<()> {
        self.loss.collect_marker(&self.probes, now).map_or(Ok(()), |frame| self.journal.add(&frame))
    }

    fn count_loss(&mut self) -> Result<()> {
        if let Some(loss) = self.loss.take_count(&mut self.probes)? {
            match loss.total() {
                0 => warn!(
                    "the kernel skipped a probe {} times, so events may be unrecorded; the log says so",
                    loss.skipped
                ),
                total => warn!("{total} events went unrecorded ({:?}); the log says so", loss.lost),
            }
            self.unsealed.push_back(Note::Loss(loss));
        }
        Ok(())
    }

    fn seal_notes(&mut self) -> Result<()> {
        while let Some(note) = self.unsealed.front()
            && let Some(frame) = self.probes.seal_note(&note.encode())?
        {
            self.journal.add(&frame)?;
            self.unsealed.pop_front();
            if self.journal.block_is_full() {
                self.journal.write()?;
            }
        }
        Ok(())
    }

    /// A heartbeat is written only after every lower number, so a hole below one is never innocent.
    fn heartbeat(&mut self, durable: u64) -> Result<()> {
        if !self.loss.is_open() {
            self.count_loss()?;
        }
        let note = Note::Heartbeat { durable, clock_offset: self.info.clock_offset };
        if self.held_heartbeat.is_none()
            && let Some(frame) = self.probes.seal_note(&note.encode())?
        {
            let mut seq = 0;
            for_each_record(&frame, |header, _, _| seq = header.seq)?;
            self.held_heartbeat = Some((seq, frame));
        }
        Ok(())
    }

    /// Repeats what a reader needs, so that the segment can be read after older ones have expired.
    fn begin_segment(&mut self) -> Result<()> {
        self.journal.announce(self.keyring.loaded());
        self.containers.begin_segment();
        self.note(Note::Run(Box::new(self.info.clone())))?;
        self.probes.shared.next_generation();
        Ok(())
    }

    fn start_sync(&mut self) {
        if self.sync.is_empty() {
            let job = self.journal.sync_job();
            self.sync.spawn_blocking(|| job.run());
        }
    }
}

async fn pause_until(deadline: Instant) -> Result<()> {
    ensure!(
        Instant::now() < deadline,
        "cannot write the last records, so the run stays unclosed; check that the disk has room"
    );
    sleep(Duration::from_millis(1)).await;
    Ok(())
}

fn run_info(options: &Options, probes: &Probes, clock_offset: i64) -> Result<RunInfo> {
    let machine = Machine::this();
    let info = RunInfo {
        clock_offset,
        agent_version: env!("CARGO_PKG_VERSION").to_owned(),
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        boot_id: machine.boot_id,
        machine_id: machine.machine_id,
        auditors: options.auditors.iter().map(ToString::to_string).collect(),
        readers: options.readers.iter().map(ToString::to_string).collect(),
        policy: options.policy.clone(),
        watches: probes.watches.clone(),
        map_ids: probes.map_ids.clone(),
    };
    // Some room is left for the clock's offset to grow.
    let fits = Note::Run(Box::new(info.clone())).encode().len() + 32 <= MAX_BODY_BYTES;
    ensure!(
        fits,
        "the options take more than the {} KiB that the log has for them; name fewer or shorter paths",
        MAX_BODY_BYTES >> 10
    );
    Ok(info)
}
