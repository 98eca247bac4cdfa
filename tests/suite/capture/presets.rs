//! `--preset`.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use rustix::process::Signal;
use serde_json::{Value, json};
use winseal_tests::workload::{fork, write_bytes};
use winseal_tests::{Agent, Cgroup, Events, Scratch, sys, wait_until};

/// For each event like `pattern`, how many calls it stands for, and whether it is a count.
fn calls(events: &Events, pattern: &Value) -> Vec<(u64, bool)> {
    events.like(pattern).iter().map(|event| event["count"].as_u64().map_or((1, false), |count| (count, true))).collect()
}

/// The same, with neighbouring counts added up: the agent seals counts each second.
fn runs(events: &Events, pattern: &Value) -> Vec<u64> {
    calls(events, pattern).chunk_by(|a, b| a.1 && b.1).map(|run| run.iter().map(|(count, _)| count).sum()).collect()
}

#[test]
fn provenance_folds_repeats_but_never_a_new_flow() {
    let (scratch, outside) = (Scratch::default(), Cgroup::default());
    ["shared", "secret"].iter().for_each(|name| scratch.write(name, "0123456789"));
    let agent = Agent::start(&scratch, &["--preset", "provenance"]);
    // A repeat that meets the agent sealing its count is sealed too, which would blur the counts here.
    agent.signal(Signal::STOP);
    let overwrite = || File::options().write(true).open("shared").unwrap().write_all(b"X").unwrap();
    let pid = agent.run(|| {
        let shared = File::open("shared").unwrap();
        let read_shared = || (0..100).for_each(|_| assert_eq!(shared.read_at(&mut [0; 4], 0).unwrap(), 4));
        read_shared();
        fork(overwrite).join();
        read_shared();
        fork(|| (outside.join(), overwrite()).1).join();
        read_shared();

        let (out, mut secret) = (File::create("out").unwrap(), File::open("secret").unwrap());
        assert_eq!(sys!(read, secret.as_raw_fd(), 0, 0), 0);
        write_bytes(out.as_fd(), 50);
        secret.read_exact(&mut [0]).unwrap();
        write_bytes(out.as_fd(), 60);

        let (mut source, mut copy) = (File::open("/dev/zero").unwrap(), File::create("copy").unwrap());
        (0..500).for_each(|_| source.read_exact(&mut [0; 3]).and_then(|()| copy.write_all(b"abc")).unwrap());

        let (mut reader, mut writer) = std::io::pipe().unwrap();
        for _ in 0..2 {
            writer.write_all(&[0; 20]).unwrap();
            (0..20).for_each(|_| reader.read_exact(&mut [0]).unwrap());
        }

        let sockets = [(); 3].map(|()| std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        sockets[1..]
            .iter()
            .for_each(|peer| assert_eq!(sockets[0].send_to(b"x", peer.local_addr().unwrap()).unwrap(), 1));
        (0..2).for_each(|_| assert!(sys!(mmap, 0, 12288, 3, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) > 0));
        assert!(sys!(mmap, 0, 12288, 7, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) > 0);
    });
    agent.signal(Signal::CONT);
    let events = agent.finish().like(&json!({"pid": pid}));

    assert_eq!(runs(&events, &json!({"event": "pread64", "path": scratch.text("shared")})), [1, 99, 1, 99, 1, 99]);
    assert_eq!(runs(&events, &json!({"event": "write", "path": scratch.text("out")})), [1, 49, 1, 59]);
    assert_eq!(runs(&events, &json!({"event": "read", "file_type": "pipe"})), [1, 19, 1, 19]);
    for pattern in
        [json!({"event": "read", "path": "/dev/zero"}), json!({"event": "write", "path": scratch.text("copy")})]
    {
        assert_eq!(runs(&events, &pattern), [1, 499]);
        assert_eq!(
            events
                .like(&pattern)
                .iter()
                .map(|event| event.get("bytes").unwrap_or(&event["ret"]).as_u64().unwrap())
                .sum::<u64>(),
            1500
        );
    }
    assert_eq!(calls(&events, &json!({"event": "sendto"})), [(1, false); 2], "each datagram has its own destination");
    events.one(&json!({"event": "mmap", "length": 12288, "prot": 7}));
    assert!(events.like(&json!({"event": "mmap", "length": 12288, "prot": 3})).is_empty());
}

#[test]
fn the_counts_of_a_process_that_falls_silent_are_sealed_without_it() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &["--preset", "provenance"]);
    let sleeper = agent.cgroup.start(&scratch, || {
        let file = File::create("quiet").unwrap();
        write_bytes(file.as_fd(), 10);
        wait_until("the first count is sealed", || std::path::Path::new("more").exists());
        write_bytes(file.as_fd(), 5);
        wait_until("the agent has stopped", || std::path::Path::new("end").exists());
    });
    let pattern = json!({"event": "write", "path": scratch.text("quiet")});
    wait_until("the count is sealed", || runs(&scratch.log("log").surviving_events(), &pattern) == [1, 9]);
    scratch.write("more", "");
    wait_until("the writes are made", || scratch.read("quiet").len() == 15);
    // The last write may still be on its way out of the kernel.
    wait_until("it sleeps again", || {
        std::fs::read_to_string(format!("/proc/{}/stat", sleeper.0)).unwrap().contains(") S ")
    });
    assert_eq!(runs(&agent.finish(), &pattern), [1, 14]);
    scratch.write("end", "");
    sleeper.wait();
}

#[test]
fn security_leaves_out_reads_and_writes_without_taking_numbers_for_them() {
    let scratch = Scratch::default();
    scratch
        .record(&["--preset", "security"], "dd if=/dev/zero of=file bs=1 count=5000; cp file copy; chmod 600 copy")
        .success();
    let log = scratch.log("log");
    let events = log.events();
    events.one(&json!({"event": "openat", "path": scratch.text("file"), "comm": "dd"}));
    events.one(&json!({"event": "fchmodat", "path": scratch.text("copy")}));
    assert!(
        ["read", "write", "pread64", "copy_file_range"]
            .iter()
            .all(|name| events.like(&json!({"event": name})).is_empty())
    );
    assert!(log.verify(&[])["records"].as_u64() < Some(2000));
    assert!(
        log.run("show", &["--all", "--format", "json"]).success().contains(r#""preset":"security""#),
        "the policy is sealed"
    );
}
