//! `--hold-exec`, which marks every file system of the machine.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use winseal_tests::{Agent, Cgroup, Events, Mount, Proxy, Scratch, Server, run, wait_until, words};

use crate::{record_host, scratch, with_two_capabilities};

const PATIENT: [&str; 3] = ["--hold-exec", "--hold-timeout", "60s"];

/// `cargo xtask vm kills` asks for more than a test run has time for, since an emulated agent starts slowly.
fn kills() -> usize {
    std::env::var("WINSEAL_TEST_KILLS").map_or(3, |count| count.parse().unwrap())
}

/// A static program, on a file system of its own.
fn install_program(scratch: &Scratch) -> Mount {
    let mount = Mount::tmpfs(scratch.path("bin"), "8m");
    for name in ["kill", "true"] {
        std::fs::copy("/bin/busybox", scratch.path("bin").join(name)).unwrap();
    }
    mount
}

fn run_program(scratch: &Scratch) -> u32 {
    let mut program = Command::new(scratch.path("bin/true")).spawn().unwrap();
    assert!(program.wait().unwrap().success());
    program.id()
}

fn ship_through<'a>(scratch: &'a Scratch, proxy: &Proxy, options: &[&str]) -> Agent<'a> {
    let mut agent = Agent::start(scratch, &words(&proxy.agent_options(), options));
    agent.wait_for_message("shipping to");
    agent
}

/// What the server has when a program, whose first act is to kill the agent, has cut the link too.
fn kill_the_agent(options: &[&str], delay: Duration) -> (Events, String) {
    let scratch = scratch();
    let (server, _mount) = (Server::start(&scratch), install_program(&scratch));
    let proxy = Proxy::start(server.port, Duration::ZERO);
    let mut agent = ship_through(&scratch, &proxy, options);
    wait_until("the server has the run's start", || scratch.log("store").bytes() > 5000);
    proxy.set_delay(delay);
    let (program, pid) = (scratch.text("bin/kill"), agent.pid().to_string());
    let intruder = agent.cgroup.start(&scratch, || {
        drop(std::fs::File::open("/the-exploit"));
        panic!("{}", Command::new(&program).args(["-9", &pid]).exec());
    });
    agent.wait();
    proxy.cut_all();
    intruder.join();
    (scratch.log("store").surviving_events(), program)
}

#[test]
fn a_program_that_kills_the_agent_is_on_the_server_only_if_it_was_held() {
    for _ in 0..kills() {
        let (events, program) = kill_the_agent(&PATIENT, Duration::from_millis(300));
        let attempt = events.one(&json!({"event": "exec_attempt", "path": program, "uid": 0}));
        events.one(&json!({"event": "openat", "path": "/the-exploit", "pid": attempt["pid"]}));
    }
    println!("the server has the attempt {0} times in {0}", kills());
    let (events, program) = kill_the_agent(&[], Duration::from_secs(30));
    assert!(
        events.like(&json!({"path": program})).is_empty() && events.like(&json!({"path": "/the-exploit"})).is_empty()
    );
}

#[test]
fn an_exec_goes_ahead_with_a_note_when_the_server_is_slow_or_gone() {
    let scratch = scratch();
    let (mut server, _mount) = (Server::start(&scratch), install_program(&scratch));
    let proxy = Proxy::start(server.port, Duration::ZERO);
    let mut agent = ship_through(&scratch, &proxy, &["--hold-exec", "--hold-timeout", "2s"]);
    let exec = |cgroup: &Cgroup| cgroup.start(&scratch, || panic!("{}", Command::new("bin/true").exec())).join();
    proxy.allow(0, 0);
    // A name that is not UTF-8 must not take a process out of scope.
    let odd_cgroup = agent.cgroup.child(OsStr::from_bytes(b"\xff"));
    let (first, second) = (exec(&odd_cgroup), exec(&agent.cgroup));
    drop(odd_cgroup);
    server.kill();
    proxy.cut_all();
    agent.wait_for_message("cannot ship");
    let (third, unrecorded) = (exec(&agent.cgroup), run_program(&scratch));
    server.restart();
    let events = agent.finish();
    for (pid, reason) in [(first, "timeout"), (second, "stalled"), (third, "no_server")] {
        events.one(&json!({"event": "exec_unheld", "pid": pid, "reason": reason, "path": scratch.text("bin/true")}));
    }
    assert!(events.like(&json!({"pid": unrecorded})).is_empty());
    scratch.log("store").run("report", &["--out", "report.html"]).success();
    assert!(scratch.read("report.html").contains("bin/true (no_server)"));
}

#[test]
fn a_stopped_or_dead_agent_blocks_nobody_and_later_mounts_are_covered() {
    let scratch = scratch();
    let server = Server::start(&scratch);
    let proxy = Proxy::start(server.port, Duration::ZERO);
    let mut agent =
        record_host(&scratch, &words(&proxy.agent_options(), &[&PATIENT[..], &["--metrics", "127.0.0.1:0"]].concat()));
    agent.wait_for_message("shipping to");
    let _mount = install_program(&scratch);
    let held = || agent.metric("winseal_agent_held_execs_total").unwrap();
    wait_until("the new mount is marked", || {
        let before = held();
        run_program(&scratch);
        held() > before
    });
    agent.signal(Signal::STOP);
    run_program(&scratch);

    proxy.allow(0, 0);
    let bytes = scratch.log("log").bytes();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| run_program(&scratch));
        wait_until("the exec is waiting", || scratch.log("log").bytes() > bytes + 500);
        assert!(!waiting.is_finished());
        agent.kill();
    });
    run_program(&scratch);
}

#[test]
fn a_commands_execs_are_held_with_every_other_option_and_can_be_traced() {
    let scratch = scratch();
    let (server, _mount) = (Server::start(&scratch), install_program(&scratch));
    let options = [&PATIENT[..], &["--lanes", "per-cpu", "--tags", "block", "--app-socket", "app.sock"]].concat();
    let script = r#"for _ in 1 2 3 4 5 6 7 8; do bin/true & done; wait; echo '{"action":"a"}' | /release/winseal log --app-socket app.sock --durable"#;
    scratch.record(&words(&server.agent_options(), &options), script).success();
    let events = scratch.log("store").events();
    let [attempts, execs] =
        ["exec_attempt", "exec"].map(|event| events.like(&json!({"event": event, "path": scratch.text("bin/true")})));
    assert_eq!([attempts.len(), execs.len(), events.like(&json!({"event": "exec_unheld"})).len()], [8, 8, 0]);
    attempts.iter().for_each(|attempt| {
        drop(execs.one(&json!({"process": attempt["process"], "inode": attempt["inode"], "device": attempt["device"]})))
    });
    events.one(&json!({"event": "app", "action": "a"}));
    assert!(
        scratch
            .log("store")
            .run("trace", &["--forward", &scratch.text("bin/true")])
            .success()
            .contains("about to be run by")
    );
}

#[test]
fn the_missing_capability_is_named() {
    let scratch = scratch();
    run(with_two_capabilities(&scratch, &["--hold-exec"]).args(["--", "true"]))
        .refusal(&["--hold-exec", "CAP_SYS_ADMIN"]);
    assert!(scratch.log("log").segments().is_empty());
    let cgroup = Cgroup::default();
    run(scratch.agent_command(&["--hold-exec", "--hold-exec-on", "/absent", "--cgroup"]).arg(&cgroup.path))
        .refusal(&["/absent"]);
}
