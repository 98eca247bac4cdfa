//! Puts verified events back in the order of their numbers.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;

use winseal_common::record::{Header, part_count};

use crate::proto::Digest;

/// Takes each verified event of a log, run by run, in sealed order.
pub trait Sink {
    fn begin_run(&mut self, run: RunIdentity);

    /// The run's first known offset of the wall clock, for events that precede every note at hand.
    fn begin_clock(&mut self, _clock_offset: i64) {}

    /// The body is whole, however many records it took. `received` is by when a server had it.
    fn event(&mut self, header: &Header, body: &[u8], received: Option<i64>) -> io::Result<()>;

    fn end_run(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub struct RunIdentity {
    pub host: String,
    pub run: u64,
    pub digest: Digest,
    /// False with a reader's key, which cannot check tags.
    pub is_verified: bool,
}

/// The events of one lane that arrived before a lower number did.
#[derive(Default)]
pub struct Reorder {
    next: u64,
    waiting: BTreeMap<u64, Waiting>,
}

struct Waiting(Header, Box<[u8]>, Option<i64>);

impl Reorder {
    /// `settled_below` must trail the highest number by a bounded distance, which bounds memory.
    pub fn push(
        &mut self,
        header: &Header,
        body: &[u8],
        received: Option<i64>,
        settled_below: u64,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        match self.waiting.entry(header.seq) {
            Entry::Vacant(place) if header.seq > self.next => _ = place.insert(Waiting(*header, body.into(), received)),
            // Only a finding explains a number that is late or taken, but the event is still evidence.
            _ => self.emit(header, body, received, sink)?,
        }
        self.release(settled_below, sink)
    }

    /// Hands on what is next in line, passing over numbers below `settled_below` that never came.
    pub fn release(&mut self, settled_below: u64, sink: &mut dyn Sink) -> io::Result<()> {
        self.next = self.next.max(settled_below);
        while let Some(first) = self.waiting.first_entry().filter(|first| *first.key() <= self.next) {
            let Waiting(header, body, received) = first.remove();
            self.emit(&header, &body, received, sink)?;
        }
        Ok(())
    }

    fn emit(&mut self, header: &Header, body: &[u8], received: Option<i64>, sink: &mut dyn Sink) -> io::Result<()> {
        if header.seq <= self.next {
            self.next = self.next.max(header.seq + part_count(body.len()) as u64);
        }
        sink.event(header, body, received)
    }
}
