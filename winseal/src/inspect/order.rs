//! Puts verified events back in the order of their numbers.

use std::collections::VecDeque;
use std::io;

use winseal_common::record::{Header, OUTCOME_BYTES, part_count};

use crate::proto::Digest;

/// Takes each verified event of a log, run by run, in sealed order.
pub trait Sink {
    fn begin_run(&mut self, run: RunIdentity);

    /// The body is whole, however many records it took.
    fn event(&mut self, header: &Header, body: &[u8]) -> io::Result<()>;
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
    /// By distance from `next`.
    waiting: VecDeque<Option<(Header, Body)>>,
}

enum Body {
    Plain([u8; OUTCOME_BYTES]),
    Other(Box<[u8]>),
}

impl Reorder {
    /// `settled_below` must trail the highest number by a bounded distance, which bounds memory.
    pub fn push(&mut self, header: &Header, body: &[u8], settled_below: u64, sink: &mut dyn Sink) -> io::Result<()> {
        self.release(settled_below, sink)?;
        let distance = header.seq.checked_sub(self.next).map(|distance| distance as usize);
        match distance.filter(|distance| self.waiting.get(*distance).is_none_or(Option::is_none)) {
            // Only a finding explains a number that is late or taken, but the event is still evidence.
            None => sink.event(header, body)?,
            Some(0) => {
                sink.event(header, body)?;
                self.skip(part_count(body.len()) as u64);
            }
            Some(distance) => {
                self.waiting.resize_with(self.waiting.len().max(distance + 1), || None);
                self.waiting[distance] =
                    Some((*header, body.try_into().map_or_else(|_| Body::Other(body.into()), Body::Plain)));
            }
        }
        self.release(0, sink)
    }

    /// Hands on what is next in line, passing over numbers below `settled_below` that never came.
    pub fn release(&mut self, settled_below: u64, sink: &mut dyn Sink) -> io::Result<()> {
        while let Some(front) = self.waiting.front_mut() {
            let numbers = match front.take() {
                Some((header, Body::Plain(body))) => sink.event(&header, &body).map(|()| 1)?,
                Some((header, Body::Other(body))) => sink.event(&header, &body).map(|()| part_count(body.len()))?,
                None if self.next < settled_below => 1,
                None => return Ok(()),
            };
            self.skip(numbers as u64);
        }
        self.next = self.next.max(settled_below);
        Ok(())
    }

    fn skip(&mut self, numbers: u64) {
        self.next = self.next.saturating_add(numbers);
        self.waiting.drain(..self.waiting.len().min(numbers as usize));
    }
}
