//! Prints events, one a line. Recorded text is hostile, and stays text.

mod json;
mod text;

use std::io::{self, Write};

pub use json::to_safe_json;

use crate::inspect::RunIdentity;
use crate::inspect::decode::Event;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

pub struct Printer<W> {
    output: W,
    format: Format,
    line: Vec<u8>,
}

impl<W: Write> Printer<W> {
    pub fn new(output: W, format: Format) -> Self {
        Self { output, format, line: Vec::new() }
    }

    pub fn print(&mut self, run: &RunIdentity, event: &Event) -> io::Result<()> {
        self.line.clear();
        match self.format {
            Format::Text => text::write(&mut self.line, run, event)?,
            Format::Json => json::write(&mut self.line, run, event)?,
        }
        self.line.push(b'\n');
        self.output.write_all(&self.line)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
