//! Decodes events in order, holding them back a little while a container's names are on their way.

use std::collections::VecDeque;
use std::io;

use winseal_common::record::Header;

use crate::inspect::decode::{Decoder, Event};
use crate::inspect::{RunIdentity, Sink};

const MAX_HELD_EVENTS: usize = 100_000;
/// The agent gives up on a name well before this.
const MAX_HOLD_NS: u64 = 15_000_000_000;

/// Hands each decoded event to `take`.
pub struct EventStream<F> {
    take: F,
    decoder: Decoder,
    held: VecDeque<Event>,
}

impl<F: FnMut(&RunIdentity, &Event) -> io::Result<()>> EventStream<F> {
    pub fn new(take: F) -> Self {
        Self { take, decoder: Decoder::default(), held: VecDeque::new() }
    }

    fn release(&mut self, now: u64, most_held: usize) -> io::Result<()> {
        loop {
            let is_crowded = self.held.len() > most_held;
            let is_due = |event: &mut Event| {
                let container = event.process.as_ref().and_then(|process| process.container.as_ref());
                is_crowded
                    || container.is_none_or(|container| container.is_settled())
                    || now.saturating_sub(event.header.time) > MAX_HOLD_NS
            };
            let Some(mut event) = self.held.pop_front_if(is_due) else {
                return Ok(());
            };
            if let Some(container) = event.process.as_ref().and_then(|process| process.container.as_ref()) {
                container.put_names(&mut event.details, event.header.seq);
            }
            (self.take)(&self.decoder.run, &event)?;
        }
    }
}

impl<F: FnMut(&RunIdentity, &Event) -> io::Result<()>> Sink for EventStream<F> {
    fn begin_run(&mut self, run: RunIdentity) {
        self.decoder = Decoder::new(run);
    }

    fn begin_clock(&mut self, clock_offset: i64) {
        self.decoder.clock_offset = clock_offset;
    }

    fn event(&mut self, header: &Header, body: &[u8], received: Option<i64>) -> io::Result<()> {
        self.held.push_back(Event { received, ..self.decoder.decode(header, body) });
        self.release(header.time, MAX_HELD_EVENTS)
    }

    fn end_run(&mut self) -> io::Result<()> {
        self.release(0, 0)
    }
}
