//! While the server is away: the backlog, and the bound on the spool.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::json;
use winseal_tests::{Agent, Proxy, Scratch, Server, wait_until, words};

use super::{SIGNED, assert_the_server_has_the_same_bytes, flood};

#[test]
fn new_records_overtake_a_backlog_which_the_server_knows_to_be_missing() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let proxy = Proxy::start(server.port, Duration::ZERO);
    let options = proxy.agent_options();
    scratch.record(&words(&options, &[]), "true").success();
    server.kill();
    let offline = words(&options, &["--drain-timeout", "1ms", "--segment-size", "256KiB"]);
    scratch.record(&offline, "dd if=/dev/zero of=/dev/null bs=1 count=30000").success();
    let agent = Agent::start(&scratch, &words(&options, &[]));
    // More than the keys that were loaded when the server went away.
    (0..6).for_each(|_| _ = agent.run(flood(200_000)));

    // A link so slow that the backlog stands still: each allowance lets about one message of it pass.
    proxy.allowance.store(200_000, SeqCst);
    let connection = proxy.connections();
    server.restart();
    wait_until("the agent has connected", || {
        proxy.connections() > connection && scratch.log("store").segments().len() > 1
    });
    agent.run(|| drop(File::create("fresh")));
    let (store, fresh) = (scratch.log("store"), json!({"event": "openat", "path": scratch.text("fresh")}));
    wait_until("the new record is there", || {
        proxy.allow(proxy.connections() - 1, 100_000);
        !store.surviving_events().like(&fresh).is_empty()
    });
    assert!(store.bytes() < scratch.log("log").bytes() / 2);
    store.verify(&[&SIGNED[..], &["--live"]].concat()).is("incomplete", &["backlog"]);
    let with_the_hosts = store.verify(&["log", "--live"]);
    assert!(
        with_the_hosts["verdict"] != "incomplete"
            && with_the_hosts["hosts"][0]["unshipped_bytes"].as_u64() > Some(1 << 20)
    );

    proxy.allowance.store(u64::MAX, SeqCst);
    proxy.allow(proxy.connections() - 1, u64::MAX);
    agent.stop();
    assert_the_server_has_the_same_bytes(&scratch);
    assert_eq!(store.verify(&SIGNED)["verdict"], with_the_hosts["verdict"]);
}

#[test]
fn a_spool_full_of_unshipped_records_means_sealed_loss_until_the_server_is_back() {
    const CALLS: u64 = 400_000;
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    server.kill();
    let mut agent = Agent::start(&scratch, &words(&server.agent_options(), &["--max-spool", "2MiB"]));
    let pid = agent.run(flood(CALLS));
    agent.wait_for_message("--max-spool");
    let late = agent.run(flood(1000));
    assert_eq!(scratch.run(&["status", "--dir", "log"]).status, Some(1));
    assert!(scratch.log("log").bytes() < (2 << 20) + (256 << 10));

    server.restart();
    agent.wait_for_message("the spool has room again");
    wait_until("the backlog is gone", || scratch.json(&["status", "--dir", "log"])["problems"] == json!([]));
    agent.run(|| drop(File::create("afterwards")));
    agent.stop();
    let (store, mut writes) = (scratch.log("store"), 0);
    let report = store.verify(&SIGNED).is("lossy", &["lost"]);
    store.for_each_event(|header, _| writes += u64::from([pid, late].contains(&{ header.pid })));
    assert!(
        (CALLS + 1000..CALLS + 1100).contains(&(writes + report["lost"].as_u64().unwrap())),
        "{writes}: {report:?}"
    );
    let events = store.surviving_events();
    assert!(
        events.like(&json!({"event": "lost"})).iter().any(|event| event["causes"]["spool_full"].as_u64() >= Some(1000))
    );
    events.one(&json!({"event": "openat", "path": scratch.text("afterwards")}));
}

#[test]
fn the_last_of_a_spool_is_kept_for_critical_events() {
    let scratch = Scratch::default();
    let mut agent = Agent::start(&scratch, &["--max-spool", "4MiB"]);
    while !agent.messages().contains("nearly full") {
        agent.run(flood(5000));
    }
    agent.run(flood(100_000));
    agent.run(|| panic!("{}", Command::new("/bin/sh").args(["-c", ": marker"]).exec()));
    agent.stop_with(rustix::process::Signal::TERM);
    assert!(scratch.log("log").bytes() <= 4 << 20);
    scratch.log("log").verify(&[]).is("lossy", &["lost"]);
    assert!(scratch.shell("$WINSEAL show log --key auditor.key | grep ' exec '").success().contains("marker"));
}

#[test]
fn shipped_segments_make_room_and_both_folders_together_are_intact() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let remote = server.agent_options();
    scratch.record(&words(&remote, &[]), "true").success();
    scratch
        .record(&words(&remote, &["--segment-size", "256KiB"]), "dd if=/dev/zero of=/dev/null bs=1 count=100000")
        .success();
    server.kill();
    scratch.record(&words(&remote, &["--max-spool", "2MiB", "--drain-timeout", "1ms"]), "true").success();

    let (host, store) = (scratch.log("log"), scratch.log("store"));
    assert!(host.bytes() < 2 << 20 && store.bytes() > 2 << 20);
    host.verify(&[]).is("incomplete", &["missing_start"]);
    let both = store.verify(&[&SIGNED[..], &["log"]].concat()).is("intact", &[]);
    assert_eq!(both["hosts"][0]["unshipped_bytes"], host.segments().last().unwrap().metadata().unwrap().len());
    assert!(store.run("verify", &["log"]).success().contains("only on the host"));
}

#[test]
fn with_no_server_the_oldest_segments_can_expire_instead() {
    let scratch = Scratch::default();
    scratch.record(&["--when-full", "expire"], "true").refusal(&["--max-spool"]);
    scratch.record(&[], "true").success();
    let options = ["--max-spool", "4MiB", "--when-full", "expire"];
    let agent = Agent::start(&scratch, &options);
    for _ in 0..30 {
        agent.run(flood(20_000));
        wait_until("room is made", || scratch.log("log").bytes() <= 3 << 20);
    }
    agent.run(|| drop(File::create("last")));
    agent.stop();

    let report = scratch.log("log").verify(&[]).is("incomplete", &["missing_start"]);
    assert!(
        report["lost"] == 0
            && report["findings"].as_array().unwrap().iter().all(|finding| finding["kind"] == "missing_start")
    );
    let events = scratch.log("log").surviving_events();
    events.one(&json!({"event": "openat", "path": scratch.text("last")}));
    assert!(events.iter().all(|event| event["time"].as_str() > Some("2020")));
}

#[test]
fn an_agent_that_starts_on_a_full_disk_ships_until_there_is_room() {
    let scratch = Scratch::default();
    let _disk = winseal_tests::Mount::tmpfs(scratch.path("log"), "3M");
    scratch.record(&["--segment-size", "256KiB"], "dd if=/dev/zero of=/dev/null bs=1 count=60000").success();
    scratch.write("log/node.key", [1; 32]);
    assert!(std::fs::write(scratch.path("log/ballast"), vec![1; 3 << 20]).is_err());
    let server = Server::start(&scratch);
    Agent::start(&scratch, &words(&server.agent_options(), &[])).stop();
    assert_eq!(scratch.log("store").verify(&[&SIGNED[..], &["log"]].concat()).is("intact", &[])["hosts"][0]["runs"], 2);
}

#[test]
fn a_segment_that_cannot_be_read_holds_up_no_other() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    server.kill();
    (0..3).for_each(|index| scratch.fake_segment(index, 100_000));
    let (mut shipper, _pins) = scratch.shipper(&words(&server.agent_options(), &[]));
    shipper.wait_for_message("cannot ship");
    scratch.shell("rm log/*-00000000.wseg; truncate -s 5 log/*-00000001.wseg").success();
    server.restart();
    assert!(shipper.wait().success() && shipper.messages().matches("the server will lack it").count() == 2);
    assert_eq!(scratch.log("store").bytes(), 100_000);
}
