//! From the agent to the server, and what becomes of the log there.

mod append_only;
mod archive;
mod buckets;
mod built_in;
mod limits;
mod links;
mod manifest;
mod monitoring;
mod openssh;
mod outages;
mod reading;
mod restarts;
mod retention;
mod routes;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use winseal_tests::workload::write_bytes;
use winseal_tests::{Scratch, Server, words};

const SIGNED: [&str; 2] = ["--server-key", "host.pub"];

/// About 12 bytes of log a call.
pub fn flood(calls: u64) -> impl FnOnce() {
    move || write_bytes(File::create("/dev/null").unwrap().as_fd(), calls)
}

#[track_caller]
fn assert_the_server_has_the_same_bytes(scratch: &Scratch) {
    let (host, server) = (scratch.log("log").contents(), scratch.log("store").contents());
    assert_eq!(Vec::from_iter(host.keys()), Vec::from_iter(server.keys()));
    assert!(!host.is_empty() && host == server);
}

/// Records and ships a run of several segments.
fn ship_a_long_run(scratch: &Scratch, server: &Server) {
    let script = "dd if=/dev/zero of=/dev/null bs=1 count=60000; touch marker";
    scratch.record(&words(&server.agent_options(), &["--segment-size", "256KiB"]), script).success();
}

/// What the manifests in `store` say about connections, backlogs and prunes.
pub fn history(scratch: &Scratch) -> String {
    scratch.run(&["ls", "store", "--history"]).success()
}

fn folder_of(scratch: &Scratch, store: &str, host: &str) -> PathBuf {
    scratch.path(scratch.json(&["ls", store, "--host", host])["hosts"][0]["folder"].as_str().unwrap())
}
