//! Prints events, one a line. Recorded text is hostile, and stays text.

mod json;
mod text;

use std::io::{self, Write};

use winseal_common::record::Header;

use crate::inspect::decode::Decoder;
use crate::inspect::{RunIdentity, Sink};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

pub struct Printer<W> {
    output: W,
    format: Format,
    with_internal: bool,
    decoder: Decoder,
    line: Vec<u8>,
}

impl<W: Write> Printer<W> {
    pub fn new(output: W, format: Format, with_internal: bool) -> Self {
        Self { output, format, with_internal, decoder: Decoder::default(), line: Vec::new() }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl<W: Write> Sink for Printer<W> {
    fn begin_run(&mut self, run: RunIdentity) {
        self.decoder = Decoder::new(run);
    }

    fn event(&mut self, header: &Header, body: &[u8]) -> io::Result<()> {
        let event = self.decoder.decode(header, body);
        if event.is_internal && !self.with_internal {
            return Ok(());
        }
        self.line.clear();
        match self.format {
            Format::Text => text::write(&mut self.line, &self.decoder.run, &event)?,
            Format::Json => json::write(&mut self.line, &self.decoder.run, &event)?,
        }
        self.line.push(b'\n');
        self.output.write_all(&self.line)
    }
}
