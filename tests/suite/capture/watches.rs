//! `--watch`.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};

use serde_json::json;
use winseal_tests::workload::write_bytes;
use winseal_tests::{Agent, Mount, Scratch, sys};

fn read(path: impl AsRef<std::path::Path>) {
    File::open(path).unwrap().read(&mut [0; 64]).map(drop).unwrap();
}

#[test]
fn watched_files_are_recorded_and_labelled_however_they_are_reached() {
    let scratch = Scratch::default();
    scratch.shell("mkdir -p etc tree/sub alias; echo 1 > etc/shadow; echo 22 > etc/shadow2; ln etc/shadow hard; ln -s etc/shadow soft").success();
    scratch.shell("printf '#!/bin/sh\\n' > tree/script; chmod +x tree/script").success();
    let _mount = Mount::tmpfs(scratch.path("tree/mounted"), "1m");
    let watches = ["etc/shadow:rwa:secrets", "tree:wx:tree", "tree/sub:w:sub", "later/deeper/file:r:later"];
    let options: Vec<&str> =
        watches.iter().flat_map(|watch| ["--watch", watch]).chain(["--preset", "security"]).collect();
    let agent = Agent::start(&scratch, &options);
    let deep = format!("tree/{}", "d/".repeat(100));
    agent.run(|| {
        ["etc/shadow2", "hard", "soft"].into_iter().for_each(read);
        std::fs::write("etc/new", "333").unwrap();
        std::fs::rename("etc/new", "etc/shadow").unwrap();
        read("etc/shadow");
        sys!(fchmodat, libc::AT_FDCWD, c"tree/../etc/shadow", 0o600);
        let (source, copy) = (File::open("etc/shadow").unwrap(), File::create("copy").unwrap());
        assert_eq!(sys!(sendfile, copy.as_raw_fd(), source.as_raw_fd(), 0, 9), 3);

        std::fs::create_dir_all(&deep).unwrap();
        for path in ["tree/sub/file", "tree/mounted/file", &format!("{deep}file"), "treehouse"] {
            File::create(path).unwrap().write_all(b"data").unwrap();
            read(path);
        }
        std::process::Command::new("tree/script").status().unwrap();
        std::fs::create_dir_all("later/deeper").unwrap();
        std::fs::write("later/deeper/file", "55555").unwrap();
        read("later/deeper/file");

        assert_eq!(sys!(unshare, libc::CLONE_NEWNS), 0);
        assert_eq!(sys!(mount, 0, c"/", 0, libc::MS_REC | libc::MS_PRIVATE, 0), 0);
        assert_eq!(sys!(mount, c"etc", c"alias", 0, libc::MS_BIND, 0), 0);
        read("alias/shadow");
        assert_eq!(sys!(mount, c"tree/mounted", c"alias", 0, libc::MS_BIND, 0), 0);
        std::fs::write("alias/bound", "666666").unwrap();

        std::fs::create_dir("outside").unwrap();
        let mut moved = File::create("outside/file").unwrap();
        moved.write_all(b"unwatched").unwrap();
        std::fs::rename("outside", "tree/inside").unwrap();
        moved.write_all(b"7777777").unwrap();
    });
    let events = agent.finish();

    let transfers: Vec<_> = events
        .iter()
        .filter(|event| event["event"] == "read" || event["event"] == "write")
        .map(|event| json!([event["event"], event["path"], event["ret"], event["label"]]))
        .collect();
    let expected = [
        ("read", "hard", 2, "secrets"),
        ("read", "etc/shadow", 2, "secrets"),
        ("read", "etc/shadow", 3, "secrets"),
        ("write", "tree/sub/file", 4, "sub"),
        ("write", "tree/mounted/file", 4, "tree"),
        ("write", &format!("{deep}file"), 4, "tree"),
        ("read", "later/deeper/file", 5, "later"),
        ("read", "alias/shadow", 3, "secrets"),
        ("write", "alias/bound", 6, "tree"),
        ("write", "tree/inside/file", 7, "tree"),
    ];
    assert_eq!(transfers, expected.map(|(event, path, ret, label)| json!([event, scratch.text(path), ret, label])));
    events.one(&json!({"event": "write", "labels": ["sub", "tree"]}));
    events.one(&json!({"new_path": scratch.text("etc/shadow"), "label": "secrets", "ret": 0}));
    events.one(&json!({"event": "fchmodat", "label": "secrets"}));
    events.one(&json!({"event": "sendfile", "label": "secrets", "new_path": scratch.text("copy")}));
    events.one(&json!({"event": "exec", "filename": "tree/script", "label": "tree"}));
    events.one(&json!({"event": "openat", "path": scratch.text("etc/shadow2"), "label": null}));
    events.one(
        &json!({"event": "openat", "path": scratch.text("tree/sub/file"), "flags": libc::O_CLOEXEC, "label": null}),
    );
}

#[test]
fn a_watched_file_is_never_folded() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &["--preset", "provenance", "--watch", "with:colon:w:log"]);
    agent.run(|| write_bytes(File::create("with:colon").unwrap().as_fd(), 20));
    assert_eq!(agent.finish().like(&json!({"event": "write", "label": "log", "count": null})).len(), 20);
}

#[test]
fn watched_paths_and_their_links_start_from_the_hosts_root() {
    let scratch = Scratch::default();
    scratch.shell("mkdir -p host/etc host/data; echo 1 > host/data/key; ln -s /data/key host/etc/key").success();
    let options = ["--host-root", "host", "--preset", "security", "--watch", "/etc/key:r:keys"];
    let agent = Agent::start(&scratch, &options);
    agent.run(|| read("host/data/key"));
    agent.finish().one(&json!({"event": "read", "path": scratch.text("host/data/key"), "label": "keys"}));
}
