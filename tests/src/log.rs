//! Reads a log the way a user does.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde_json::Value;
use winseal::events::read::Inquiry;
use winseal::files::age_keys::read_identities;
use winseal::files::folders::{Disk, location_of, path_of};
use winseal_common::record::Header;
use winseal_verify::request::Request;
use winseal_verify::sink::{RunIdentity, Sink};
use winseal_verify::source::{Failure, Folder, Source};

use crate::{Ran, Scratch};

pub struct Log<'a> {
    scratch: &'a Scratch,
    folder: String,
    key: &'static str,
}

/// The output of `verify --json`.
#[derive(Debug)]
pub struct Verified(Value);

/// The output of `show --format json`.
#[derive(Clone, Debug)]
pub struct Events(Vec<Value>);

impl<'a> Log<'a> {
    pub(crate) fn new(scratch: &'a Scratch, folder: &str) -> Self {
        Self { scratch, folder: folder.to_owned(), key: "auditor.key" }
    }

    #[must_use]
    pub fn with_key(self, key: &'static str) -> Self {
        Self { key, ..self }
    }

    pub fn run(&self, subcommand: &str, options: &[&str]) -> Ran {
        self.scratch.run(&[&[subcommand, &self.folder, "--key", self.key], options].concat())
    }

    /// Also checks that the exit status goes with the verdict.
    #[track_caller]
    pub fn verify(&self, options: &[&str]) -> Verified {
        let ran = self.run("verify", &[options, &["--json"]].concat());
        let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:#?}"));
        let status =
            ["intact", "tampered", "", "incomplete", "lossy"].iter().position(|verdict| report["verdict"] == *verdict);
        assert_eq!(ran.status, status.map(|status| status as i32), "{ran:#?}");
        Verified(report)
    }

    /// The events of a log that must be intact.
    #[track_caller]
    pub fn events(&self) -> Events {
        Events::parse(&self.run("show", &["--format", "json"]).success())
    }

    /// The events that verify, whatever the verdict.
    pub fn surviving_events(&self) -> Events {
        self.search(&[])
    }

    /// The events that `show` finds with these filters, whatever the verdict.
    pub fn search(&self, filters: &[&str]) -> Events {
        Events::parse(&self.run("show", &[filters, &["--format", "json"]].concat()).stdout)
    }

    /// For logs too long to go through JSON.
    pub fn for_each_event(&self, visit: impl FnMut(&Header, &[u8])) {
        struct Visitor<F>(F);
        impl<F: FnMut(&Header, &[u8])> Sink for Visitor<F> {
            fn begin_run(&mut self, _: RunIdentity) {}

            fn event(&mut self, header: &Header, body: &[u8], _: Option<i64>) -> Result<(), Failure> {
                self.0(header, body);
                Ok(())
            }
        }
        let identities = read_identities(&[self.scratch.path("auditor.key")]).unwrap();
        let request =
            Request { paths: vec![location_of(self.scratch.path(&self.folder))], identities, ..Request::default() };
        Inquiry::from(request).verify(Some(&mut Visitor(visit))).unwrap();
    }

    /// In the order of runs and segments.
    pub fn segments(&self) -> Vec<PathBuf> {
        let folders = crate::folders_in(self.scratch.path(&self.folder));
        folders.iter().flat_map(|folder| &folder.segments).map(|segment| path_of(segment).to_owned()).collect()
    }

    pub fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let entry =
            |path: PathBuf| (path.file_name().unwrap().to_str().unwrap().to_owned(), std::fs::read(path).unwrap());
        self.segments().into_iter().map(entry).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.segments().iter().map(|path| path.metadata().map_or(0, |file| file.len())).sum()
    }
}

impl Verified {
    /// Asserts the verdict, and that there are findings of these kinds. With no kinds, that there are none.
    #[track_caller]
    pub fn is(self, verdict: &str, kinds: &[&str]) -> Self {
        let findings = self["findings"].as_array().unwrap();
        let has_kinds = kinds.iter().all(|kind| findings.iter().any(|finding| finding["kind"] == *kind));
        assert!(
            self["verdict"] == verdict && has_kinds && kinds.is_empty() == findings.is_empty(),
            "expected {verdict} {kinds:?}: {:#}",
            self.0
        );
        self
    }
}

impl Deref for Verified {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Events {
    pub fn parse(lines: &str) -> Self {
        Self(lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    /// Those that have every field of `pattern`, with the same value. `null` also matches no field.
    #[must_use]
    pub fn like(&self, pattern: &Value) -> Self {
        let matches = |event: &&Value| pattern.as_object().unwrap().iter().all(|(name, value)| event[name] == *value);
        Self(self.iter().filter(matches).cloned().collect())
    }

    /// The only event like `pattern`.
    #[track_caller]
    pub fn one(&self, pattern: &Value) -> Value {
        let mut found = self.like(pattern).0;
        if found.len() != 1 {
            let near = self.iter().filter(|event| event["event"] == pattern["event"]).rev().take(8);
            panic!(
                "{} events are like {pattern}; the last of that name:\n{}",
                found.len(),
                near.map(Value::to_string).collect::<Vec<_>>().join("\n")
            );
        }
        found.remove(0)
    }
}

impl Deref for Events {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.0
    }
}

pub fn folders_in(path: impl AsRef<Path>) -> Vec<Folder> {
    Disk.folders(&[location_of(path)]).unwrap()
}
