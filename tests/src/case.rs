//! A small store that an audit is about. Its hosts' clocks say 2026-01-01, long before the server got their logs.

use winseal::files::age_keys::{Recipient, parse_recipient, read_identities};
use winseal_format::Version;
use winseal_format::opening::Opening;
use winseal_format::ratchet::Tick;
use winseal_verify::identities::Identities;

use crate::forge::{Author, MadeStore, Unbundled};
use crate::{Ran, Scratch, Verified};

/// 2026-01-01T00:00:00Z.
const START: Tick = 1_767_225_600_000;
const MINUTE: Tick = 60_000;

/// It is within segments 2 and 3 of the second run of `web-1`.
pub const PERIOD: [&str; 6] = ["--host", "web-1", "--since", "2026-01-01T01:25:00Z", "--until", "2026-01-01T01:35:00Z"];
pub const SIGNED: [&str; 2] = ["--server-key", "host.pub"];

/// It has the files of [`Scratch::make_ssh_keys`], `outsider.key` and `store`.
pub struct Case {
    pub scratch: Scratch,
    pub store: MadeStore,
    /// Of `web-1`: one at 00:00, six segments of ten minutes from 01:00, and one at 03:00.
    pub runs: [Author; 3],
    pub outsider: String,
}

impl Default for Case {
    fn default() -> Self {
        let scratch = Scratch::default();
        scratch.write("authorized_keys", scratch.make_ssh_keys());
        let (outsider, auditor) = (scratch.run(&["keygen", "--out", "outsider.key"]).success(), auditor_of(&scratch));
        let begin = |host| {
            Author::open(Opening { version: Version::Two, ..Author::first_opening(host, START) }, None, &auditor)
        };
        let mut first = begin("web-1");
        let mut second = first.events(3).close().successor(START + 60 * MINUTE);
        for segment in 0..6 {
            second.events(3).heartbeat().now = START + (69 + 10 * segment) * MINUTE;
            second.events(3).heartbeat().now = START + (70 + 10 * segment) * MINUTE;
            _ = if segment < 5 { second.rotate() } else { second.close() };
        }
        let mut third = second.successor(START + 180 * MINUTE);
        third.events(3).close();
        let store = MadeStore::open(&scratch.path("store"), &scratch.path("host.key"), &auditor);
        store.send(&[&first.run, &second.run, &third.run]);
        store.send(&[&begin("db-1").events(5).close().run]);
        Self { scratch, store, runs: [first, second, third], outsider }
    }
}

impl Case {
    pub fn auditor(&self) -> Recipient {
        auditor_of(&self.scratch)
    }

    pub fn keys(&self, file: &str) -> Identities {
        read_identities(&[self.scratch.path(file)]).unwrap()
    }

    /// Sends one more closed run of `web-1`, an hour after the last.
    pub fn grow(&mut self) {
        self.runs[2] = self.runs[2].successor(self.runs[2].now + 60 * MINUTE);
        self.store.send(&[&self.runs[2].events(3).close().run]);
    }

    /// Replaces `case.wsb`.
    pub fn export(&self, options: &[&str]) -> Ran {
        std::fs::remove_file(self.scratch.path("case.wsb")).ok();
        self.scratch.log("store").run("export", &[&["--to", &self.outsider, "--out", "case.wsb"], options].concat())
    }

    pub fn unbundle(&self) -> Unbundled {
        Unbundled::read(&self.scratch.path("case.wsb"))
    }

    /// As the outsider, of `case.wsb`.
    #[track_caller]
    pub fn verify(&self, options: &[&str]) -> Verified {
        self.scratch.log("case.wsb").with_key("outsider.key").verify(options)
    }

    pub fn witness(&self, options: &[&str]) -> Ran {
        self.scratch.run(&[&["witness", "store", "--checkpoint", "seen"], &SIGNED[..], options].concat())
    }
}

fn auditor_of(scratch: &Scratch) -> Recipient {
    parse_recipient(&scratch.auditor).unwrap()
}
