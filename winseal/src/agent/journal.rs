//! The run's log on the local disk: blocks, segments, and making them durable.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::{error, info};
use winseal_common::fields::Field;
use winseal_common::record::{flags, kind};

use crate::agent::Options;
use crate::agent::progress::Progress;
use crate::kernel::frame::for_each_record;
use crate::kernel::secret::{random, with_secrets};
use crate::proto::container::{ContainerRef, container_of};
use crate::proto::event::parse_body;
use crate::proto::opening::{Announcement, Opening};
use crate::proto::pack::Packer;
use crate::proto::segment::{SegmentHeader, frame_kind};
use crate::store;
use crate::store::age_keys::{Recipient, wrap};
use crate::store::spool::Spool;
use crate::store::writer::{RetiredSegment, SegmentFile, SegmentWriter};

/// So that a quiet host's log can still be archived and expired in pieces.
const MAX_SEGMENT_AGE: Duration = Duration::from_secs(3600);

pub struct Journal {
    folder: PathBuf,
    opening: Opening,
    recipients: Vec<Recipient>,
    segment_bytes: u64,
    spool: Option<Arc<Spool>>,

    segment: SegmentWriter,
    segment_index: u64,
    segment_began: Instant,
    retired: Vec<RetiredSegment>,
    packer: Packer,
    progress: Progress,
    /// Every number below this has been handed to the file system.
    written_below: u64,
    disk_is_full: bool,
    /// The containers that the added contexts are in, for the caller to take.
    pub containers_seen: Vec<ContainerRef>,
}

/// Work for another thread, since fsync can take far longer than a record may wait.
pub struct SyncJob {
    retired: Vec<RetiredSegment>,
    current: Arc<SegmentFile>,
    spool: Option<Arc<Spool>>,
    written_below: u64,
}

pub struct Synced {
    /// Every number below this is on disk.
    pub durable_below: u64,
    /// Segments whose end mark found no room.
    unmarked: Vec<RetiredSegment>,
}

impl Journal {
    /// Returns once the opening is on disk.
    pub fn create(opening: &Opening, options: &Options, spool: Option<Arc<Spool>>) -> Result<Self> {
        let recipients = [&options.auditors[..], &options.readers].concat();
        let segment = create_segment(&options.folder, opening, 0, &recipients)?;
        segment.file().sync()?;
        segment.file().sync_name()?;
        Ok(Self {
            folder: options.folder.clone(),
            opening: opening.clone(),
            recipients,
            segment_bytes: options.segment_bytes,
            spool,
            segment,
            segment_index: 0,
            segment_began: Instant::now(),
            retired: Vec::new(),
            packer: Packer::default(),
            progress: Progress::new(),
            written_below: 0,
            disk_is_full: false,
            containers_seen: Vec::new(),
        })
    }

    pub fn opening(&self) -> &Opening {
        &self.opening
    }

    /// Adds frames from the kernel to the current block.
    #[inline]
    pub fn add(&mut self, frames: &[u8]) -> Result<()> {
        let added = for_each_record(frames, |header, body, tag| {
            self.progress.insert(header.seq);
            if matches!(header.kind, kind::CONTEXT | kind::PROCESS) && header.flags & flags::CONTINUED == 0 {
                let cgroup = parse_body(body).and_then(|(_, fields)| fields.get(Field::Cgroup));
                self.containers_seen.extend(cgroup.and_then(|cgroup| container_of(&cgroup.path())));
            }
            self.packer.push(header, body, tag);
        });
        added.context("the kernel's caches hold something that no probe wrote")
    }

    pub fn block_is_full(&self) -> bool {
        self.packer.is_full()
    }

    pub fn announce<'a>(&mut self, announcements: impl IntoIterator<Item = &'a Announcement>) {
        let mut block = Vec::new();
        announcements.into_iter().for_each(|announcement| announcement.write(&mut block));
        let unique = [&random::<16>()[..], &block].concat();
        self.segment.push(frame_kind::ANNOUNCEMENTS, &unique, |output| output.extend(block));
    }

    /// Ends the current block and writes what is queued. Returns false, and keeps it, if the disk is full.
    pub fn write(&mut self) -> Result<bool> {
        if !self.packer.is_empty() {
            // A restored machine repeats its key, its counters and perhaps its randomness.
            let unique = [&random::<16>()[..], &self.packer.fingerprint().to_le_bytes()].concat();
            self.segment.push(frame_kind::RECORDS, &unique, |output| self.packer.finish(output));
        }
        if !self.segment.has_unwritten() {
            return Ok(true);
        }
        match self.segment.write() {
            Err(cause) if cause.is_disk_full() => {
                if !std::mem::replace(&mut self.disk_is_full, true) {
                    error!("{cause}. Events wait in the kernel, which counts those that it has no room for");
                }
                return Ok(false);
            }
            written => written?,
        }
        if std::mem::take(&mut self.disk_is_full) {
            info!("the disk has room again");
        }
        self.written_below = self.progress.complete_below();
        if let Some(spool) = &self.spool {
            spool.update(&self.segment.file().name, self.segment.written(), false);
        }
        Ok(true)
    }

    pub fn written_below(&self) -> u64 {
        self.written_below
    }

    /// Starts a new segment if this one is large or old, and says whether it did. Call it after a write.
    pub fn rotate_if_due(&mut self, now: Instant) -> Result<bool> {
        if self.segment.written() < self.segment_bytes && now - self.segment_began < MAX_SEGMENT_AGE {
            return Ok(false);
        }
        let next = match create_segment(&self.folder, &self.opening, self.segment_index + 1, &self.recipients) {
            Err(cause) if cause.is_disk_full() && self.segment.written() < 2 * self.segment_bytes => return Ok(false),
            next => next?,
        };
        self.retired.push(self.segment.retire());
        (self.segment, self.segment_began) = (next, now);
        self.segment_index += 1;
        Ok(true)
    }

    pub fn sync_job(&mut self) -> SyncJob {
        SyncJob {
            retired: std::mem::take(&mut self.retired),
            current: self.segment.file().clone(),
            spool: self.spool.clone(),
            written_below: self.written_below,
        }
    }

    /// Takes back what a job could not finish, and returns how far the log is durable.
    pub fn synced(&mut self, synced: Synced) -> u64 {
        self.retired.extend(synced.unmarked);
        synced.durable_below
    }

    /// The job that ends the run's last segment. Nothing may be added afterwards.
    pub fn last_sync_job(&mut self) -> SyncJob {
        self.retired.push(self.segment.retire());
        self.sync_job()
    }
}

impl SyncJob {
    /// A failed fsync is final: the kernel may have dropped the data, so nothing may vouch for it.
    pub fn run(self) -> Result<Synced, store::Error> {
        let mut unmarked = Vec::new();
        if !self.retired.is_empty() {
            self.current.sync_name()?;
        }
        for segment in self.retired {
            segment.file.sync()?;
            match segment.mark_end() {
                Err(cause) if cause.is_disk_full() => unmarked.push(segment),
                len => {
                    let len = len?;
                    segment.file.sync()?;
                    self.spool.iter().for_each(|spool| spool.update(&segment.file.name, len, true));
                }
            }
        }
        self.current.sync()?;
        Ok(Synced { durable_below: self.written_below, unmarked })
    }
}

fn create_segment(
    folder: &Path,
    opening: &Opening,
    index: u64,
    recipients: &[Recipient],
) -> Result<SegmentWriter, store::Error> {
    with_secrets(|| {
        let key = random();
        SegmentWriter::create(
            folder,
            &SegmentHeader { opening: opening.clone(), index, wrapped_key: wrap(&key, recipients) },
            &key,
        )
    })
}
