//! Execs, forks, exits, and who a process is.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;
use winseal_tests::workload::fork;
use winseal_tests::{Agent, Scratch, sys};

#[test]
fn the_life_of_a_process_is_recorded_with_who_it_is() {
    let scratch = Scratch::default();
    scratch.shell("chmod 755 .").success();
    let agent = Agent::start(&scratch, &[]);
    let parent = agent.run(|| {
        std::thread::spawn(|| ()).join().unwrap();
        let status =
            fork(|| panic!("{}", Command::new("/bin/sh").args(["-c", "kill -9 $$", ""]).uid(1001).gid(1002).exec()))
                .wait();
        assert_eq!(status, 9);
    });
    let events = agent.finish();

    let forked = events.one(&json!({"event": "fork", "pid": parent, "thread": null, "call": "clone"}));
    let exec = events.one(&json!({
        "event": "exec", "pid": forked["child"], "tid": forked["child"], "ppid": parent, "process": forked["child_process"],
        "parent": forked["process"], "argv": ["/bin/sh", "-c", "kill -9 $$", ""], "cwd": scratch.root(), "comm": "sh",
        "uid": 1001, "euid": 1001, "gid": 1002, "exe": std::fs::canonicalize("/bin/sh").unwrap(),
    }));
    assert_ne!(exec["process"], forked["process"]);
    events.one(&json!({"event": "exit", "process": exec["process"], "exe": exec["exe"], "signal": 9, "thread": null}));

    let thread = events.one(&json!({"event": "fork", "pid": parent, "thread": true}));
    events.one(&json!({"event": "exit", "pid": parent, "tid": thread["child"], "thread": true, "call": "exit"}));
    events.one(&json!({"event": "exit", "pid": parent, "thread": null, "status": 0, "call": "exit_group"}));
}

#[test]
fn reads_and_writes_name_their_file_or_endpoints() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        File::create("data").unwrap().write_all(b"hello").unwrap();
        let mut file = File::open("data").unwrap();
        assert_eq!(file.read(&mut [0; 2]).unwrap(), 2);
        std::fs::rename("data", "moved").unwrap();
        assert_eq!(file.read(&mut [0; 9]).unwrap(), 3);
        assert_eq!(sys!(read, 99, 0, 1), -9);

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert_eq!(sys!(write, std::os::fd::AsRawFd::as_raw_fd(&stream), c"ping", 4), 4);
        std::fs::write("ends", format!("{} {}", stream.local_addr().unwrap(), stream.peer_addr().unwrap())).unwrap();
    });
    let events = agent.finish();

    let inode = scratch.path("moved").metadata().unwrap().ino();
    events.one(&json!({"event": "write", "path": scratch.text("data"), "inode": inode, "ret": 5, "file_type": "file"}));
    events.one(&json!({"event": "read", "path": scratch.text("data"), "inode": inode, "ret": 2}));
    events.one(&json!({"event": "read", "path": scratch.text("moved"), "inode": inode, "ret": 3}));
    events.one(&json!({"event": "read", "fd": 99, "ret": -9, "path": null, "inode": null}));

    let ends = scratch.read("ends");
    let (local, remote) = ends.split_once(' ').unwrap();
    events.one(&json!({"event": "connect", "local": local, "remote": remote, "ret": 0, "from_caller": null}));
    events.one(&json!({"event": "write", "local": local, "remote": remote, "ret": 4, "file_type": "socket"}));
}

#[test]
fn every_segment_can_be_read_without_those_before_it() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &["--segment-size", "256KiB"]);
    agent.run(|| {
        let mut file = File::create("long").unwrap();
        while scratch.log("log").segments().len() < 3 {
            (0..1000).for_each(|_| file.write_all(b"x").unwrap());
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
        file.write_all(b"last").unwrap();
    });
    agent.stop();
    let log = scratch.log("log");
    log.segments()[..2].iter().for_each(|path| std::fs::remove_file(path).unwrap());

    log.verify(&[]).is("incomplete", &["missing_start"]);
    log.surviving_events().one(&json!({"event": "write", "ret": 4, "path": scratch.text("long"), "uid": 0}));
}

#[test]
fn the_login_user_and_the_terminal_outlast_a_change_of_user() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        for (login, marker) in [(u32::MAX, "unset"), (1002, "logged-in")] {
            std::fs::write("/proc/self/loginuid", login.to_string()).unwrap();
            File::create(marker).unwrap();
        }
        let (master, mut number) = (sys!(openat, libc::AT_FDCWD, c"/dev/ptmx", libc::O_RDWR | libc::O_NOCTTY, 0), 0u32);
        sys!(ioctl, master, libc::TIOCSPTLCK, &raw const number);
        sys!(ioctl, master, libc::TIOCGPTN, &raw mut number);
        rustix::process::setsid().unwrap();
        File::open(format!("/dev/pts/{number}")).unwrap();
        std::fs::write("terminal", format!("pts{number}")).unwrap();
        // Closing the master would hang the terminal up.
        sys!(exit_group, 0);
    });
    let events = agent.finish();
    let unset = events.one(&json!({"event": "openat", "path": scratch.text("unset")}));
    assert_eq!(unset.get("auid"), Some(&json!(null)));
    events.one(&json!({"event": "openat", "path": scratch.text("logged-in"), "auid": 1002, "uid": 0}));
    let namespace = rustix::fs::stat("/proc/self/ns/mnt").unwrap().st_ino;
    assert_eq!(
        events.one(&json!({"event": "openat", "path": scratch.text("terminal"), "tty": scratch.read("terminal")}))["ns"]
            ["mnt"],
        namespace
    );
}

#[test]
fn twenty_thousand_execs_from_a_second_thread_leave_one_record_each_and_grow_no_map() {
    const EXECS: usize = 20_000;
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &["--include", "class=process"]);
    let before = agent.map_bytes();
    let pid = agent
        .run(|| panic!("{}", Command::new(winseal_tests::built("reexec")).arg(EXECS.to_string()).env_clear().exec()));
    // Other tasks come and go meanwhile, but a leak would be over 100 bytes an exec.
    assert!(agent.map_bytes() < before + 10 * EXECS as u64);
    let events = agent.finish();

    let execs = events.like(&json!({"event": "exec"}));
    assert_eq!(execs.len(), EXECS + 1);
    for (exec, left) in execs.iter().zip((0..=EXECS).rev()) {
        assert!(
            exec["argv"][1] == json!(left.to_string()) && exec["tid"] == pid && exec["process"] == execs[0]["process"],
            "{exec}"
        );
    }
    events.one(&json!({"event": "exit", "thread": null}));
}
