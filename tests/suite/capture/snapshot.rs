//! What was there before the agent.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;
use winseal_tests::workload::fork;
use winseal_tests::{Agent, Cgroup, Scratch, built, sys, wait_until};

fn wait_for(name: &str) {
    wait_until(name, || std::path::Path::new(name).exists());
}

#[test]
fn processes_and_descriptors_that_predate_the_agent_are_sealed_and_resolved() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::default());
    scratch.shell("mkdir a b; touch a/x b/x").success();
    let old = cgroup.start(&scratch, || {
        let (folder, listener) = (File::open("b").unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        std::env::set_current_dir("a").unwrap();
        std::fs::write("../address", listener.local_addr().unwrap().to_string()).unwrap();
        File::create("../ready").unwrap();
        wait_for("../go");
        assert_eq!(sys!(unlinkat, folder.as_raw_fd(), c"x", 0), 0);
    });
    wait_for(&scratch.text("ready"));
    let agent = Agent::start_on(&scratch, cgroup, &[]);
    scratch.write("go", "");
    let pid = old.join();
    let events = agent.finish();

    let (exe, argv) = (std::env::current_exe().unwrap(), std::env::args().collect::<Vec<_>>());
    let process = events.one(&json!({"event": "process"}));
    events.one(&json!({"event": "process", "pid": pid, "ppid": std::process::id(), "exe": exe, "argv": argv, "cwd": scratch.text("a")}));
    events.one(&json!({"event": "open_file", "process": process["process"], "fd": 3, "path": scratch.text("b"), "file_type": "directory"}));
    events.one(&json!({"event": "open_file", "pid": pid, "fd": 4, "local": scratch.read("address")}));
    events.one(&json!({"event": "unlinkat", "process": process["process"], "path": scratch.text("b/x"), "ret": 0}));
    assert!(events.iter().all(|event| event["pid"] == pid), "nobody outside the cgroup is in the snapshot");
}

#[test]
fn ancestry_survives_a_dead_parent_an_older_grandparent_and_a_reused_pid() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::default());
    let grandparent = cgroup.start(&scratch, || {
        sys!(prctl, libc::PR_SET_CHILD_SUBREAPER, 1);
        File::create("ready").unwrap();
        wait_for("go");
        let parent = fork(|| {
            drop(fork(|| {
                wait_for("reused");
                panic!("{}", Command::new(built("reexec")).arg("0").exec());
            }));
        });
        let reused = [parent.join()];
        let with_that_pid = [0, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, reused.as_ptr() as u64, 1];
        if sys!(clone3, with_that_pid.as_ptr(), 80) == 0 {
            File::create("reused").unwrap();
            sys!(exit_group, 0);
        }
        while sys!(wait4, -1, 0, 0, 0) > 0 {}
    });
    wait_for(&scratch.text("ready"));
    let agent = Agent::start_on(&scratch, cgroup, &[]);
    scratch.write("go", "");
    let grandparent = grandparent.join();
    let events = agent.finish();

    let forks = events.like(&json!({"event": "fork", "pid": grandparent}));
    assert!(
        forks[0]["child"] == forks[1]["child"] && forks[0]["child_process"] != forks[1]["child_process"],
        "{forks:?}"
    );
    let ancestors = &events.one(&json!({"event": "exec", "ppid": grandparent}))["ancestors"];
    let exe = std::env::current_exe().unwrap();
    assert_eq!(ancestors[0], json!({"pid": forks[0]["child"], "process": forks[0]["child_process"], "exe": exe}));
    assert_eq!(
        ancestors[1],
        json!({"pid": grandparent, "process": events.one(&json!({"event": "process"}))["process"], "exe": exe})
    );
    assert_eq!(ancestors[2]["pid"], std::process::id());
}
