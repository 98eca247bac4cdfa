//! Prints events. Recorded text is hostile, and stays text.

mod columns;
mod csv;
mod ecs;
mod json;
mod names;
mod parquet;
mod text;

use std::io::{self, Write};

pub use json::to_safe_json;
pub use names::signal_name;
pub use parquet::Dataset;

use crate::inspect::RunIdentity;
use crate::inspect::decode::{Event, Interest, Reader};
use crate::inspect::filter::Filter;
use crate::inspect::report::FindingReport;

/// Lines are written in pieces of about this size, and never in part.
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text { has_colour: bool },
    Json,
    Ecs,
    Csv,
}

pub trait Output {
    fn event(&mut self, run: &RunIdentity, event: &Event) -> io::Result<()>;

    fn flush(&mut self) -> io::Result<()>;
}

/// Hands the events that pass a filter to an output.
pub struct Search<O> {
    pub filter: Filter,
    pub with_rejected: bool,
    pub output: O,
}

/// One event a line.
pub struct Printer<W> {
    /// Whether each line is written at once, for somebody who is watching.
    pub is_prompt: bool,
    output: W,
    format: Format,
    lines: Vec<u8>,
    json: json::Writer,
    ecs: ecs::Writer,
}

impl<O: Output> Reader for Search<O> {
    #[inline]
    fn interest(&mut self, _: &RunIdentity, event: &Event) -> Interest {
        Interest::details_if(self.filter.may_match(event))
    }

    fn take(&mut self, run: &RunIdentity, event: &Event) -> io::Result<()> {
        if self.filter.matches(event) { self.output.event(run, event) } else { Ok(()) }
    }

    fn wants_rejected(&self) -> bool {
        self.with_rejected
    }
}

impl<W: Write> Printer<W> {
    pub fn new(output: W, format: Format) -> Self {
        let lines = if format == Format::Csv { csv::header().into_bytes() } else { Vec::new() };
        Self { is_prompt: false, output, format, lines, json: json::Writer::default(), ecs: ecs::Writer::default() }
    }

    pub fn finding(&mut self, finding: &FindingReport) {
        match self.format {
            Format::Text { has_colour } => self.lines.extend(text::finding(finding, has_colour).into_bytes()),
            Format::Json => self.lines.extend(json::finding(finding).into_bytes()),
            Format::Ecs => self.lines.extend(ecs::finding(finding).into_bytes()),
            Format::Csv => csv::write(&mut self.lines, &columns::finding_row(finding)),
        }
        self.lines.push(b'\n');
    }
}

impl<W: Write> Output for Printer<W> {
    fn event(&mut self, run: &RunIdentity, event: &Event) -> io::Result<()> {
        match self.format {
            Format::Text { has_colour } => self.lines.extend(text::line(run, event, has_colour).into_bytes()),
            Format::Json => self.json.write(&mut self.lines, run, event),
            Format::Ecs => self.ecs.write(&mut self.lines, run, event),
            Format::Csv => csv::write(&mut self.lines, &columns::row(run, event)),
        }
        self.lines.push(b'\n');
        if self.is_prompt || self.lines.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.write_all(&self.lines)?;
        self.lines.clear();
        self.output.flush()
    }
}
