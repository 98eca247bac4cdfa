//! Answers one reader. It opens files only to read them, and only those of the log.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyhow::{Context, Result};
use foldhash::HashSet;
use rustix::fs::{CWD, Mode, OFlags, openat};
use winseal_format::manifest::part_number;
use winseal_format::names::host_of;
use winseal_verify::source::Location;

use crate::files;
use crate::files::folders::{location_of, path_of};
use crate::files::snapshot::{is_log_file, snapshot};
use crate::files::watch::Watch;
use crate::server::store::root::node_folders;
use crate::wire::message::{Inbox, MAX_DATA_BYTES};
use crate::wire::reading::{Answer, Question, READING_VERSION, encode_files, encode_names, encode_runs};

const NOT_A_READER: &str = "that is not a message of winseal's protocol for reading";
const BYTES_A_WRITE: usize = 8 * MAX_DATA_BYTES;

/// One watch of the store for all who follow it, since it has the name of every file.
#[derive(Default)]
pub struct Watches(Mutex<Weak<Mutex<SharedWatch>>>);

struct SharedWatch {
    watch: Watch,
    /// For each follower, the changes that it has yet to be told.
    untold: Vec<Weak<Untold>>,
}

type Untold = Mutex<HashSet<Location>>;

struct Sender<'a> {
    store: &'a Path,
    watches: &'a Watches,
    watch: Option<Arc<Mutex<SharedWatch>>>,
    untold: Option<Arc<Untold>>,
}

/// Returns when the reader hangs up. It blocks, so it needs a thread of its own.
pub fn send(store: &Path, watches: &Watches, mut input: impl Read, mut output: impl Write) -> Result<()> {
    let (mut sender, mut inbox, mut outbox) =
        (Sender { store, watches, watch: None, untold: None }, Inbox::default(), Vec::new());
    Answer::Hello { version: READING_VERSION }.write(&mut outbox);
    let mut buffer = vec![0; BYTES_A_WRITE];
    loop {
        while let Some(message) = inbox.next_message().context(NOT_A_READER)? {
            let mut answer = sender.answer(Question::parse(message).context(NOT_A_READER)?);
            let outcome = loop {
                let len = match answer.as_mut().map(|answer| answer.read(&mut buffer)) {
                    Ok(Ok(len @ 1..)) => len,
                    Ok(read) => break read.map(drop),
                    Err(_) => break answer.map(drop),
                };
                buffer[..len].chunks(MAX_DATA_BYTES).for_each(|bytes| Answer::Data(bytes).write(&mut outbox));
                if outbox.len() >= BYTES_A_WRITE {
                    output.write_all(&outbox)?;
                    outbox.clear();
                }
            };
            match outcome {
                Ok(()) => Answer::Done.write(&mut outbox),
                Err(error) => {
                    let is_absent = error.kind() == ErrorKind::NotFound;
                    Answer::Failed { is_absent, reason: &error.to_string() }.write(&mut outbox);
                }
            }
        }
        output.write_all(&outbox).and_then(|()| output.flush())?;
        outbox.clear();
        match input.read(&mut buffer[..MAX_DATA_BYTES])? {
            0 => return Ok(()),
            len => inbox.buffer().extend(&buffer[..len]),
        }
    }
}

impl Sender<'_> {
    fn answer(&mut self, question: Question) -> io::Result<Box<dyn Read>> {
        let bytes = match question {
            Question::Folders => encode_names(&node_folders(self.store).map_err(without_path)?),
            Question::Files { folder } => {
                self.open_folder(folder)?;
                let mut files = snapshot(&self.store.join(folder)).map_err(without_path)?;
                files.retain(|name, _| is_readable(folder, name));
                encode_files(&files)
            }
            Question::Read { path, offset, most } => return Ok(Box::new(self.open(path, offset)?.take(most))),
            Question::Changes => encode_names(&self.changes()),
            Question::Runs => encode_runs(&held(&self.watch()).watch.runs()),
        };
        Ok(Box::new(io::Cursor::new(bytes)))
    }

    /// No link is followed below the store.
    fn open_folder(&self, folder: &str) -> io::Result<File> {
        let flags = match folder {
            "" => OFlags::empty(),
            _ => host_of(folder).map(|_| OFlags::NOFOLLOW).ok_or_else(refusal)?,
        };
        Ok(openat(CWD, self.store.join(folder), flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn open(&self, path: &str, offset: u64) -> io::Result<File> {
        let (folder, name) =
            Some(split(path)).filter(|(folder, name)| is_readable(folder, name)).ok_or_else(refusal)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(openat(self.open_folder(folder)?, name, flags, Mode::empty())?);
        match file.metadata()? {
            found if !found.is_file() => Err(refusal()),
            found if found.len() < offset => Err(io::Error::other("it has become shorter")),
            _ => file.seek(SeekFrom::Start(offset)).map(|_| file),
        }
    }

    fn watch(&mut self) -> Arc<Mutex<SharedWatch>> {
        let mut known = held(&self.watches.0);
        let start =
            || Mutex::new(SharedWatch { watch: Watch::new(&[location_of(self.store)]), untold: Vec::new() }).into();
        let shared = known.upgrade().unwrap_or_else(start);
        *known = Arc::downgrade(&shared);
        self.watch.insert(shared).clone()
    }

    fn changes(&mut self) -> Vec<String> {
        let shared = self.watch();
        let SharedWatch { watch, untold } = &mut *held(&shared);
        let new = watch.changes();
        untold.retain(|follower| follower.upgrade().map(|untold| held(&untold).extend(new.iter().cloned())).is_some());
        let Some(changed) = self.untold.as_ref().map(|untold| std::mem::take(&mut *held(untold))) else {
            untold.push(Arc::downgrade(self.untold.insert(Arc::default())));
            return vec![String::new()];
        };
        let paths = changed.iter().filter_map(|file| path_of(file).strip_prefix(self.store).ok()?.to_str());
        paths.filter(|path| is_readable(split(path).0, split(path).1)).map(str::to_owned).collect()
    }
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

fn split(path: &str) -> (&str, &str) {
    path.split_once('/').unwrap_or(("", path))
}

fn is_readable(folder: &str, name: &str) -> bool {
    if folder.is_empty() { part_number(name).is_some() } else { host_of(folder).is_some() && is_log_file(name) }
}

fn refusal() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "that is no part of the log")
}

/// The server's paths are none of a reader's business.
fn without_path(error: files::Error) -> io::Error {
    error.io_kind().unwrap_or(ErrorKind::Other).into()
}
