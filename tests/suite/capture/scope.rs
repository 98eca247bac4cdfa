//! Who is recorded.

use std::fs::File;

use serde_json::json;
use winseal_tests::{Agent, Cgroup, Scratch, wait_until};

#[test]
fn a_command_is_recorded_from_its_exec_with_its_descendants_and_nobody_else() {
    let scratch = Scratch::default();
    let script = "touch ready; until [ -e go ]; do sleep 0.01; done; (sh -c 'echo hello > deep'); exit 7";
    let ran = std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the command runs", || scratch.path("ready").exists());
            scratch.shell("echo bystander > go").success();
        });
        scratch.record(&[], script)
    });
    assert_eq!(ran.status, Some(7), "{ran:?}");

    let events = scratch.log("log").events();
    assert_eq!((&events[0]["event"], &events[0]["argv"]), (&json!("exec"), &json!(["sh", "-ec", script])));
    events.one(&json!({"event": "write", "path": scratch.text("deep"), "ret": 6, "fd": 1, "host": "web-1"}));
    events.one(&json!({"event": "exit", "pid": events[0]["pid"], "status": 7}));
    assert!(events.like(&json!({"path": scratch.text("go")})).is_empty());
}

#[test]
fn a_cgroup_is_recorded_with_its_subtree_and_only_while_a_process_is_in_it() {
    let scratch = Scratch::default();
    let (agent, outside) = (Agent::start(&scratch, &[]), Cgroup::default());
    let below = agent.cgroup.child("below");
    let cgroup = format!("/{}/below", agent.cgroup.path.file_name().unwrap().display());
    let wander = || {
        for (name, cgroup) in [("before", &outside), ("inside", &below), ("after", &outside)] {
            cgroup.join();
            File::create(name).unwrap();
        }
    };
    outside.start(&scratch, wander).join();
    drop(below);

    let events = agent.finish();
    assert!(
        events.one(&json!({"event": "openat", "path": scratch.text("inside")}))["cgroup"]
            .as_str()
            .unwrap()
            .ends_with(&cgroup)
    );
    assert!(["before", "after"].iter().all(|name| events.like(&json!({"path": scratch.text(name)})).is_empty()));
}

#[test]
fn an_agent_in_its_own_pid_namespace_leaves_itself_out_and_gives_the_hosts_pids() {
    let scratch = Scratch::default();
    let cgroup = Cgroup::default();
    let agent = scratch.agent_command(&["--cgroup", cgroup.path.to_str().unwrap()]);
    let mut wrapper = std::process::Command::new("sh");
    wrapper
        .args(["-c", r#"echo 0 > "$0/cgroup.procs"; exec unshare --pid --mount-proc --kill-child=TERM "$@""#])
        .arg(&cgroup.path);
    wrapper.arg(agent.get_program()).args(agent.get_args()).current_dir(scratch.root());
    let agent = Agent::spawn(&scratch, cgroup, wrapper);
    let pid = agent.run(|| drop(File::create("marker")));
    agent.signal(rustix::process::Signal::KILL);
    wait_until("the run is closed", || scratch.log("log").verify(&[])["verdict"] == "intact");

    let events = scratch.log("log").events();
    events.one(&json!({"event": "openat", "path": scratch.text("marker"), "pid": pid, "ppid": std::process::id()}));
    assert!(events.like(&json!({"exe": winseal_tests::binary()})).is_empty());
}
