//! What the commands that read events have in common: they get them from the verifier, and exit as it would.

use std::io::{self, ErrorKind};

use anyhow::Result;
use tracing::warn;

use crate::inspect::decode::{EventStream, Reader};
use crate::inspect::report::Report;
use crate::inspect::{self, Request};

pub const EXIT_HELP: &str = "Records that fail to verify are left out. The exit status is that of `verify --live`.";

/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

/// It takes the request, so that the progress bar is gone before anything else is printed.
pub fn read(request: Request, reader: &mut impl Reader) -> Result<Report> {
    inspect::verify(&request, Some(&mut EventStream::new(reader)))
}

/// Warns of the findings, and returns the exit status.
pub fn conclude(report: &Report) -> u8 {
    report.findings.iter().filter(|finding| finding.acknowledged.is_none()).for_each(|finding| warn!("{finding}"));
    report.verdict.exit_code()
}

pub fn quiet_on_closed_pipe(status: Result<u8>) -> Result<u8> {
    status.or_else(|error| if io_kind(&error) == Some(ErrorKind::BrokenPipe) { Ok(CLOSED_PIPE) } else { Err(error) })
}

pub fn io_kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error
        .downcast_ref::<io::Error>()
        .map(io::Error::kind)
        .or_else(|| error.downcast_ref::<crate::store::Error>()?.io_kind())
}
