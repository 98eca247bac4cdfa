//! The ways around other audit loggers.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use io_uring::{IoUring, opcode, types};
use serde_json::json;
use winseal_tests::workload::{Word, c_string, fork, map_untouched, submit};
use winseal_tests::{Agent, Scratch, built, sys, wait_until};

const CWD: i32 = libc::AT_FDCWD;

#[test]
fn paths_are_what_the_kernel_resolved() {
    let scratch = Scratch::default();
    scratch
        .shell("mkdir -p a/b elsewhere/inner; ln -s ../elsewhere/inner a/link; touch a/f elsewhere/f; mkfifo fifo")
        .success();
    scratch.write("untouched", format!("{}\0", scratch.text("not-there")));
    let deep = vec!["d".repeat(200); 19].join("/");
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        File::open("a/link/../f").unwrap();
        assert_eq!(sys!(openat, CWD, map_untouched(File::open("untouched").unwrap().as_fd()), 0, 0), -2);

        let name = b"fifo\0".map(AtomicU8::new);
        std::thread::scope(|scope| {
            scope.spawn(|| sys!(openat, CWD, name.as_ptr(), libc::O_RDONLY, 0));
            let has_reader = || {
                rustix::fs::open("fifo", rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::NONBLOCK, 0.into()).is_ok()
            };
            wait_until("the open blocks", || {
                std::fs::read_dir("/proc/self/task").unwrap().any(|task| {
                    std::fs::read_to_string(task.unwrap().path().join("syscall"))
                        .is_ok_and(|call| call.contains(&format!("{:#x} ", name.as_ptr().word())))
                })
            });
            name.iter().zip(b"a/f\0").for_each(|(place, byte)| place.store(*byte, Ordering::SeqCst));
            wait_until("the reader is let go", has_reader);
        });

        std::fs::create_dir_all(&deep).unwrap();
        std::env::set_current_dir(&deep).unwrap();
        File::create("fits").unwrap();
        std::fs::create_dir_all(&deep).unwrap();
        File::create(format!("{deep}/too-deep")).unwrap();
    });
    let events = agent.finish();

    events.one(
        &json!({"event": "openat", "path": scratch.text("elsewhere/f"), "name": "a/link/../f", "from_caller": null}),
    );
    events.one(&json!({"event": "openat", "path": scratch.text("not-there"), "ret": -2}));
    let inode = scratch.path("fifo").metadata().unwrap().ino();
    events.one(&json!({"event": "openat", "path": scratch.text("fifo"), "inode": inode, "flags": 0, "name": "a/f"}));
    events.one(&json!({"event": "openat", "path": scratch.text(&format!("{deep}/fits")), "truncated": null}));
    let cut = events.one(&json!({"event": "openat", "truncated": true, "truncated_fields": ["path"]}));
    assert!(
        cut["path"].as_str().is_some_and(|path| path.starts_with(".../d") && path.ends_with("d/too-deep")),
        "{cut}"
    );
}

#[test]
fn execs_keep_their_arguments_and_say_where_the_program_came_from() {
    let scratch = Scratch::default();
    let (long, program) = ("x".repeat(100 << 10), built("reexec"));
    std::fs::copy(&program, scratch.path("doomed")).unwrap();
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        let exec = |path: &str, arguments: &[&str]| {
            fork(|| panic!("{}", Command::new(path).arg0("p").arg("0").args(arguments).exec())).join()
        };
        exec("./doomed", &["", &long, "marker"]);
        exec("./doomed", &["too much", &long, &long, &long, "marker"]);
        let exec_descriptor = |fd: i64, name: &std::ffi::CStr| {
            let argv = [name.word(), c"0".word(), 0];
            fork(|| panic!("{}", sys!(execveat, fd, c"", argv.as_ptr(), 0, libc::AT_EMPTY_PATH))).join()
        };
        let doomed = sys!(openat, CWD, c"doomed", 0, 0);
        std::fs::remove_file("doomed").unwrap();
        exec_descriptor(doomed, c"deleted");
        let memory = sys!(memfd_create, c"payload", 0);
        assert!(sys!(sendfile, memory, doomed, 0, 1 << 30) > 0);
        exec_descriptor(memory, c"memory");
    });
    let events = agent.finish();

    events
        .one(&json!({"event": "exec", "argv": ["p", "0", "", long, "marker"], "truncated": null, "exe_deleted": null}));
    let cut = events.one(&json!({"event": "exec", "truncated": true, "argv_bytes": 4 + 9 + 3 * (long.len() + 1) + 7}));
    assert_eq!(
        cut["argv"].as_array().unwrap()[..5],
        [json!("p"), json!("0"), json!("too much"), json!(long), json!(long)]
    );
    events.one(&json!({"event": "exec", "argv": ["deleted", "0"], "exe": scratch.text("doomed"), "exe_deleted": true, "deleted": true}));
    events.one(&json!({"event": "exec", "argv": ["memory", "0"], "exe": "/memfd:payload", "exe_memfd": true, "file_type": "memfd"}));
}

#[test]
fn hostile_names_stay_distinct_and_on_one_line() {
    const NAMES: [&[u8]; 7] = [b"\xff", b"\xfe", b"\\xff", b"a\nb", b"\x1b[2J", "\u{9b}\u{202e}".as_bytes(), b"a\" b"];
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &["--include", "class=file", "--include", "class=network"]);
    let name = format!("winseal\0\n{}", fastrand::u64(..));
    agent.run(|| {
        sys!(prctl, libc::PR_SET_NAME, c"\x1b]0;\n\xff");
        NAMES
            .iter()
            .for_each(|name| assert_eq!(sys!(mkdirat, CWD, c_string(OsStr::from_bytes(name)).as_c_str(), 0o700), 0));
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let _listener = UnixListener::bind_addr(&address).unwrap();
        UnixStream::connect_addr(&address).unwrap();
    });
    let events = agent.finish();

    for shown in ["\\xff", "\\xfe", "\\\\xff", "a\nb", "\x1b[2J", "\u{9b}\u{202e}", "a\" b"] {
        events.one(&json!({"event": "mkdirat", "path": scratch.text(shown), "comm": "\x1b]0;\n\\xff"}));
    }
    events.one(&json!({"event": "connect", "remote": format!("@{name}"), "from_caller": null}));
    for format in ["text", "json"] {
        let output = scratch.log("log").run("show", &["--format", format]).success();
        assert_eq!(output.lines().count(), events.len());
        assert!(output.chars().all(|character| character == '\n' || (' '..='~').contains(&character)), "{output:?}");
    }
    let text = scratch.log("log").run("show", &[]).success();
    let paths: std::collections::HashSet<_> =
        text.lines().filter_map(|line| line.split_once("mkdirat ")).map(|(_, rest)| rest).collect();
    assert_eq!(paths.len(), NAMES.len());
}

#[test]
fn a_call_that_seccomp_refuses_has_its_own_arguments() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        let instruction = |code: u64, skip_if_not: u64, operand: u64| code | skip_if_not << 24 | operand << 32;
        let refuse = u64::from(libc::SECCOMP_RET_ERRNO) | libc::EPERM as u64;
        let filter = [
            instruction(0x20, 0, 0),
            instruction(0x15, 1, libc::SYS_mkdirat as u64),
            instruction(6, 0, refuse),
            instruction(6, 0, libc::SECCOMP_RET_ALLOW.into()),
        ];
        assert_eq!(sys!(seccomp, 1, 0, [filter.len() as u64, filter.as_ptr().word()].as_ptr()), 0);
        sys!(openat, CWD, c"earlier", 0, 0);
        assert_eq!(sys!(mkdirat, CWD, c_string("refused").as_c_str(), 0o711), -1);
    });
    agent.finish().one(&json!({"event": "mkdirat", "path": scratch.text("refused"), "mode": 0o711, "ret": -1}));
}

#[test]
fn io_uring_operations_are_recorded_as_they_are_submitted() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        let (mut ring, here) = (IoUring::new(4).unwrap(), types::Fd(CWD));
        let create = opcode::OpenAt::new(here, c"ringed".as_ptr()).flags(libc::O_CREAT | libc::O_WRONLY).mode(0o600);
        let file = submit(&mut ring, &create.build());
        assert_eq!(submit(&mut ring, &opcode::Write::new(types::Fd(file), b"abc".as_ptr(), 3).build()), 3);
        ring.submitter().register_files(&[file]).unwrap();
        assert_eq!(submit(&mut ring, &opcode::Write::new(types::Fixed(0), b"abc".as_ptr(), 3).build()), 3);
        assert_eq!(
            submit(&mut ring, &opcode::RenameAt::new(here, c"ringed".as_ptr(), here, c"renamed".as_ptr()).build()),
            0
        );
        assert_eq!(submit(&mut ring, &opcode::SymlinkAt::new(here, c"renamed".as_ptr(), c"link".as_ptr()).build()), 0);
        assert_eq!(submit(&mut ring, &opcode::UnlinkAt::new(here, c"renamed".as_ptr()).build()), 0);
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = [2u8, 0, 0, 9, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(
            submit(
                &mut ring,
                &opcode::Connect::new(types::Fd(socket.as_raw_fd()), address.as_ptr().cast(), 16).build()
            ),
            0
        );

        // With a polling thread, submitting takes no syscall at all.
        let mut polled = IoUring::builder().setup_sqpoll(100).build(4).unwrap();
        assert_eq!(submit(&mut polled, &opcode::MkDirAt::new(here, c"polled".as_ptr()).build()), 0);
    });
    let events = agent.finish();

    assert_eq!(events.like(&json!({"event": "io_uring_setup"})).len(), 2);
    let operations = events.like(&json!({"event": "io_uring_op"}));
    for pattern in [
        json!({"op": "openat", "path": scratch.text("ringed"), "mode": 0o600}),
        json!({"op": "write", "path": scratch.text("ringed"), "fixed_file": null}),
        json!({"op": "write", "fd": 0, "fixed_file": true, "path": null}),
        json!({"op": "renameat", "path": scratch.text("ringed"), "new_path": scratch.text("renamed")}),
        json!({"op": "symlinkat", "path": scratch.text("link"), "target": "renamed"}),
        json!({"op": "unlinkat", "path": scratch.text("renamed")}),
        json!({"op": "connect", "remote": "127.0.0.1:9"}),
        json!({"op": "mkdirat", "path": scratch.text("polled")}),
    ] {
        operations.one(&pattern);
    }
}

#[test]
fn opening_the_agents_maps_is_recorded() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &[]);
    let id = agent.map("KEYS").info().unwrap().id();
    agent.run(|| assert!(sys!(bpf, 14, [id, 0, 0].as_ptr(), 12) > 0));
    agent.finish().one(&json!({"event": "bpf", "request": 14, "map_id": id, "agent_map": true}));
}
