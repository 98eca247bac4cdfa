//! A store on a server, read over SSH.

use std::io;
use std::sync::atomic::AtomicBool;

use winseal_format::Digest;
use winseal_format::bytes::Malformed;
use winseal_format::names::host_of;
use winseal_verify::source::{Failure, Location, Stretch};

use crate::files::snapshot::is_log_file;
use crate::places::link::Link;
use crate::places::tree::{Pending, Snapshot, Tree, folders_for, relative};
use crate::ssh::client::Client;
use crate::wire::reading::{Question, StoredRun, parse_files, parse_names, parse_runs};

/// Room for 800,000 files in a folder, or as many runs.
const MAX_LIST_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 20_000_000;
const FOLDERS_AT_ONCE: usize = 256;

pub struct ServerTree {
    pub root: Location,
    link: Link,
}

impl ServerTree {
    pub fn new(client: Client) -> io::Result<Self> {
        Ok(Self { root: Location(client.remote.to_string().into()), link: Link::start(client.for_reading())? })
    }

    pub fn wait_out_outages(&self, is_stopping: &'static AtomicBool) {
        self.link.stop_flag.set(is_stopping).ok();
    }

    /// `None` if anything may have changed, as after an outage.
    pub fn changes(&self) -> io::Result<Option<Vec<Location>>> {
        let paths = self.ask(Question::Changes, parse_names)()?;
        Ok(paths.iter().map(|path| (!path.is_empty()).then(|| self.root.join(path))).collect())
    }

    pub fn runs(&self) -> io::Result<Vec<(Digest, StoredRun)>> {
        self.ask(Question::Runs, parse_runs)()
    }

    fn ask<T>(
        &self,
        question: Question,
        parse: fn(&[u8]) -> Result<T, Malformed>,
    ) -> impl FnOnce() -> io::Result<T> + use<T> {
        let (answer, root) = (self.link.ask(question, MAX_LIST_BYTES), self.root.clone());
        move || {
            parse(&answer().map_err(|error| about(&root, &error))?)
                .map_err(|error| about(&root, &io::Error::other(error)))
        }
    }
}

impl Tree for ServerTree {
    fn list(&self, hosts: &[String]) -> Result<Snapshot, Failure> {
        let (top, names) =
            (self.ask(Question::Files { folder: "" }, parse_files), self.ask(Question::Folders, parse_names));
        let mut snapshot = Snapshot::from([(self.root.clone(), top()?)]);
        let names = folders_for(hosts, names()?.into_iter().filter(|name| host_of(name).is_some()));
        let mut count = 0;
        for some in Vec::from_iter(names).chunks(FOLDERS_AT_ONCE) {
            let ask = |folder: &String| self.ask(Question::Files { folder }, parse_files);
            for (name, answer) in some.iter().zip(Vec::from_iter(some.iter().map(ask))) {
                let files = answer()?;
                count += files.len();
                if count > MAX_FILES {
                    return Err(format!(
                        "{} has more than {MAX_FILES} files; ask about fewer hosts with --host",
                        self.root
                    )
                    .into());
                }
                snapshot.insert(self.root.join(name), files);
            }
        }
        // A server must not pass its folder off as an agent's, or choose the paths in a bundle.
        snapshot.values_mut().for_each(|files| files.retain(|name, _| is_log_file(name)));
        Ok(snapshot)
    }

    fn start_read(&self, Stretch { file, offset, most }: &Stretch) -> Pending {
        let question = Question::Read { path: &relative(&self.root, file), offset: *offset, most: *most as u64 };
        let (answer, file) = (self.link.ask(question, *most), file.clone());
        Box::new(move || Ok(answer().map_err(|error| about(&file, &error))?))
    }

    fn is_far(&self) -> bool {
        true
    }
}

/// An error of the link names the server already.
fn about(path: &Location, error: &io::Error) -> io::Error {
    let text = error.to_string();
    io::Error::new(error.kind(), if text.starts_with("cannot ") { text } else { format!("cannot read {path}: {text}") })
}
