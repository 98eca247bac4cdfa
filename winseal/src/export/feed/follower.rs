//! Gives a growing run's bytes to its tail, file after file.

use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use winseal_format::segment::{SegmentHeader, segment_name};
use winseal_verify::identities::Identities;
use winseal_verify::sink::{Growing, RunIdentity, Sink};
use winseal_verify::source::{Failure, Location, Stretch, USUAL_HEADER_BYTES, read_header};
use winseal_verify::tail::{State, Tail};

use crate::events::read::unboxed;
use crate::files;
use crate::files::folders::{location_of, path_of};
use crate::places::Places;

/// So that one busy host does not hold up the others.
const BYTES_A_TURN: usize = 256 << 10;
/// A segment's end mark waits for a sync, so the next one begins to grow before it is there.
const END_MARK_TIME: Duration = Duration::from_secs(2);

pub struct Follower<'a> {
    tail: Tail<'a>,
    pub run: RunIdentity,
    pub file: Location,
    next_file: Location,
    run_name: String,
    offset: u64,
    on_server: bool,
    trouble: (usize, u64, bool),
    read_at: Instant,
    /// Whether the file may have more than was read.
    pub is_behind: bool,
}

#[derive(PartialEq, Eq)]
pub enum News {
    Nothing,
    /// A check has something to report.
    Trouble,
    /// It is of no use for this file any more.
    Ended,
}

impl<'a> Follower<'a> {
    pub fn start(
        identities: &'a Identities,
        run: RunIdentity,
        (growing, header): (Growing, SegmentHeader),
        sink: Box<dyn Sink + 'a>,
    ) -> Option<Self> {
        let run_name = header.opening.name();
        Some(Self {
            next_file: beside(&growing.path, &run_name, header.index.checked_add(1)?),
            tail: Tail::new(identities, run.clone(), header, sink)?,
            run,
            file: growing.path,
            run_name,
            offset: 0,
            on_server: growing.on_server,
            trouble: Default::default(),
            read_at: Instant::now(),
            is_behind: true,
        })
    }

    /// What to read next, if anything. It takes the files that it sees to out of `changed`.
    pub fn wanted(&mut self, changed: &mut HashSet<Location>) -> Option<Stretch> {
        self.is_behind |= changed.remove(&self.file);
        if self.read_at.elapsed() < END_MARK_TIME || self.is_behind {
            changed.remove(&self.next_file);
        }
        self.is_behind.then(|| Stretch { file: self.file.clone(), offset: self.offset, most: BYTES_A_TURN })
    }

    /// Takes what it wanted, or `None` if that could not be read.
    pub fn take(&mut self, bytes: Option<Vec<u8>>) -> Result<News> {
        // The next segment may not have been created yet.
        let Some(bytes) = bytes.or((self.offset == 0).then(Vec::new)) else { return Ok(News::Ended) };
        (self.is_behind, self.read_at) = (bytes.len() == BYTES_A_TURN, Instant::now());
        self.offset += bytes.len() as u64;
        match self.tail.take(&bytes, self.on_server.then(files::now)).map_err(unboxed)? {
            State::Waiting => {}
            State::AwaitsSegment(index) => {
                let later = beside(&self.file, &self.run_name, index.saturating_add(1));
                self.file = std::mem::replace(&mut self.next_file, later);
                (self.offset, self.is_behind) = (0, true);
            }
            State::Ended => return Ok(News::Ended),
        }
        let trouble = self.tail.trouble();
        Ok(if std::mem::replace(&mut self.trouble, trouble) == trouble { News::Nothing } else { News::Trouble })
    }

    pub fn has_been_silent_since(&self, time: i64) -> bool {
        !self.is_behind && self.tail.last_time() < Some(time)
    }
}

/// Those that are sound, by their files.
pub fn read_headers(places: &Places, files: &[&Location]) -> HashMap<Location, SegmentHeader> {
    let starts = Vec::from_iter(files.iter().map(|file| Stretch::start_of(file, USUAL_HEADER_BYTES)));
    let parse = |(file, start): (&&Location, Result<Vec<u8>, Failure>)| {
        let usual = start.ok()?;
        let longer = |most| places.read_now(&[Stretch::start_of(file, most)]).remove(0);
        let header = read_header(|most| if most == USUAL_HEADER_BYTES { Ok(usual.clone()) } else { longer(most) });
        Some(((*file).clone(), header.ok()?.ok()?))
    };
    files.iter().zip(places.read_now(&starts)).filter_map(parse).collect()
}

fn beside(file: &Location, run_name: &str, index: u64) -> Location {
    location_of(path_of(file).with_file_name(segment_name(run_name, index)))
}
