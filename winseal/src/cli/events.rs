//! What the commands that read events have in common: they get them from the verifier, and exit as it would.

use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tracing::{info, warn};
use winseal_verify::finding::Verdict;
use winseal_verify::report::{Report, UNVERIFIED_RUNS};

use crate::events::index::{Index, Query};
use crate::events::read::{Inquiry, io_kind};
use crate::events::{EventSink, EventStream, KubeAudit, Secrets, View};
use crate::export::feed::{self, Fed};
use crate::kernel::signal::stop_flag;

pub const EXIT_HELP: &str = "Records that fail to verify are left out. The exit status is that of `verify --live`.";

/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

type Output = BufWriter<StdoutLock<'static>>;

#[derive(Clone, clap::Args)]
pub struct ViewArgs {
    /// Hide the usual forms of passwords and tokens in command lines
    #[arg(long)]
    pub mask: bool,
    /// The audit log of Kubernetes' API server, to tell who ran `kubectl exec`. No seal covers it. Repeat for several
    #[arg(long, value_name = "FILE")]
    kube_audit: Vec<PathBuf>,
    /// Keep an encrypted index in this folder, and read only the segments that can hold the answer
    #[arg(long, value_name = "DIR")]
    index: Option<PathBuf>,
}

impl ViewArgs {
    pub fn view(&self) -> Result<View> {
        Ok(View {
            secrets: if self.mask { Secrets::Masked } else { Secrets::Shown },
            kube_audit: (!self.kube_audit.is_empty())
                .then(|| KubeAudit::read(&self.kube_audit))
                .transpose()?
                .map(Into::into),
        })
    }

    /// It takes the inquiry, so that the progress bar is gone before anything else is printed.
    pub fn read(&self, inquiry: Inquiry, query: &Query, reader: &mut impl EventSink) -> Result<Report> {
        let view = self.view()?;
        match self.open_index(inquiry, !query.conditions.is_empty())? {
            Ok(mut index) => {
                let chosen = index.choose(query)?;
                index.read(&chosen, &view, reader).map(|()| index.finish())
            }
            Err(inquiry) => inquiry.verify(Some(&mut EventStream::new(reader, &view))),
        }
    }

    /// The inquiry comes back if no index serves it.
    pub fn open_index(&self, inquiry: Inquiry, can_narrow: bool) -> Result<Result<Index, Inquiry>> {
        match &self.index {
            Some(_) if inquiry.request.disclosure.is_some() => {
                info!("a bundle is checked whole, so the index is not used")
            }
            // Who started a process's forebear may be in any earlier segment.
            Some(folder) if can_narrow && self.kube_audit.is_empty() => return Index::open(folder, inquiry),
            Some(_) => info!("the index cannot narrow this question, so the whole period is read"),
            None => {}
        }
        Ok(Err(inquiry))
    }

    /// Returns when a signal asks it to.
    pub fn follow<S: Fed>(&self, inquiry: Inquiry, cursor_file: Option<&Path>, sink: S) -> Result<(Verdict, S)> {
        ensure!(self.index.is_none(), "--follow reads all that arrives, and has no use for --index; leave that out");
        feed::follow(sink, inquiry, &self.view()?, cursor_file, stop_flag()?)
    }
}

/// Warns of the findings, and returns the exit status.
pub fn conclude(report: &Report) -> u8 {
    report.findings.iter().filter(|finding| finding.acknowledged.is_none()).for_each(|finding| warn!("{finding}"));
    report.verdict.exit_code()
}

/// For output that is made once all is read, and that has no marks on single events.
pub fn print_and_conclude(report: &Report, print: impl FnOnce(&mut Output) -> io::Result<()>) -> Result<u8> {
    let mut output = BufWriter::new(io::stdout().lock());
    let printed = print(&mut output).and_then(|()| output.flush());
    if report.has_unverified_runs {
        warn!("{UNVERIFIED_RUNS}");
    }
    let status = conclude(report);
    match printed {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(status),
    }
}

pub fn quiet_on_closed_pipe(status: Result<u8>) -> Result<u8> {
    status.or_else(|error| if io_kind(&error) == Some(ErrorKind::BrokenPipe) { Ok(CLOSED_PIPE) } else { Err(error) })
}
