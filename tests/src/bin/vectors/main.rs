//! Writes the test vectors into a folder: `cargo xtask vectors`. What each must give is stated here,
//! and never taken from the verifier.

mod agents;
mod bundles;
mod edges;
mod format_2;
mod options;
mod servers;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use winseal::files::age_keys::{self, Recipient};
use winseal_format::ratchet::{Tick, nanoseconds_of};
use winseal_format::text::short_time;
use winseal_tests::forge::{Author, Folder};

/// 2026-01-01T00:00:00Z.
const START: Tick = 1_767_225_600_000;
const HOUR: Tick = 3_600_000;

struct Vectors {
    root: PathBuf,
    auditor: Recipient,
    index: Vec<Value>,
}

fn main() {
    let root = PathBuf::from(std::env::args_os().nth(1).expect("give the folder"));
    write_set(root.join("synthetic"), &[agents::write, options::write, servers::write]);
    write_set(root.join("edges"), &[edges::write]);
    write_set(root.join("format-2"), &[format_2::write]);
    if std::fs::create_dir(root.join("bundles")).is_ok() {
        bundles::write(&root.join("bundles"));
    }
}

/// A set that exists may have been released, so it is left as it is.
fn write_set(root: PathBuf, writers: &[fn(&mut Vectors)]) {
    if root.exists() {
        return;
    }
    std::fs::create_dir_all(&root).unwrap();
    let auditor = age_keys::generate(&root.join("auditor.key")).unwrap();
    let mut vectors = Vectors { root, auditor, index: Vec::new() };
    writers.iter().for_each(|write| write(&mut vectors));
    let lines: Vec<String> = vectors.index.iter().map(|vector| format!("  {vector}")).collect();
    std::fs::write(vectors.root.join("index.json"), format!("[\n{}\n]\n", lines.join(",\n"))).unwrap();
}

impl Vectors {
    /// Its records: a note, 3 calls, 3 calls, a heartbeat.
    fn short_run(&self, host: &str) -> Author {
        let mut author = Author::open(Author::first_opening(host, START), None, &self.auditor);
        author.events(3).events(3).heartbeat();
        author
    }

    /// Three closed runs an hour apart, the first of three segments.
    fn three_runs(&self, host: &str) -> [Author; 3] {
        let mut first = self.short_run(host);
        first.rotate().events(3).heartbeat().rotate().events(3).close();
        let mut second = first.successor(START + HOUR);
        let mut third = second.events(3).close().successor(START + 2 * HOUR);
        third.events(3).close();
        [first, second, third]
    }

    /// Returns the path of the folder.
    fn store(&self, name: &str, folder: &Folder) -> PathBuf {
        folder.write(&self.root.join(name), &self.auditor);
        self.root.join(name)
    }

    /// `arguments` are the folders and options. `findings` are all the kinds that there must be.
    fn expect(&mut self, arguments: &str, verdict: &str, findings: &[&str]) {
        self.index.push(
            json!({"arguments": arguments.split(' ').collect::<Vec<_>>(), "verdict": verdict, "findings": findings}),
        );
    }

    fn add(&mut self, name: &str, folder: &Folder, verdict: &str, findings: &[&str]) -> PathBuf {
        self.expect(name, verdict, findings);
        self.store(name, folder)
    }
}

fn folder_of(authors: &[&Author]) -> Folder {
    Folder {
        runs: authors.iter().map(|author| author.run.clone()).collect(),
        head: authors.last().map(|author| author.head()),
    }
}

fn at(time: Tick) -> String {
    short_time(nanoseconds_of(time))
}

/// In the order of their names.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect();
    files.sort();
    files
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(path).unwrap();
    change(&mut bytes);
    std::fs::remove_file(path).unwrap();
    std::fs::write(path, bytes).unwrap();
}
