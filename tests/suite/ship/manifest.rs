//! What the signed manifest and a checkpoint show about a server's store.

use serde_json::json;
use winseal_tests::{Scratch, Server, words};

use super::{SIGNED, folder_of, ship_a_long_run};

/// Verifies a copy of the store after a script has changed it.
fn after(scratch: &Scratch, script: &str, options: &[&str]) -> winseal_tests::Verified {
    scratch.shell(&format!("rm -rf copy; cp -a store copy; cd copy; {script}")).success();
    scratch.log("copy").verify(&[&SIGNED[..], options].concat())
}

fn record_another_host(scratch: &Scratch, server: &Server, name: &str) {
    let options = server.agent_options();
    let run = ["run", "--dir", name, "--name", name, "--auditor", &scratch.auditor];
    scratch.run(&[&run[..], &words(&options, &["--", "true"])].concat()).success();
}

#[test]
fn a_vanished_segment_run_or_host_shows() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    record_another_host(&scratch, &server, "db");
    ship_a_long_run(&scratch, &server);
    scratch.record(&words(&server.agent_options(), &[]), "true").success();
    server.service.stop_with(rustix::process::Signal::TERM);
    let whole = after(&scratch, "true", &["--save-checkpoint", "checkpoint"]).is("intact", &[]);
    assert_eq!(whole["hosts"][1]["end_vouched_by"], "the server's signed manifest");

    for (script, verdict, kind) in [
        ("rm web-1-*/00000001-*-00000000.wseg", "tampered", "vanished"),
        ("rm web-1-*/00000001-*.wseg", "tampered", "vanished"),
        ("truncate -s -20 web-1-*/00000001-*-00000001.wseg", "tampered", "vanished"),
        ("echo more >> $(ls web-1-*/00000002-*.wseg)", "tampered", "altered"),
        ("printf XXXX | dd of=$(ls db-*/*.wseg) bs=1 seek=3000 conv=notrunc", "tampered", "altered"),
        ("rm -r db-*", "tampered", "vanished"),
        // A copy that was made a moment too early looks the same, unless there is a checkpoint.
        ("rm web-1-*/00000002-*.wseg", "incomplete", "vanished"),
        ("rm -r web-1-*", "incomplete", "vanished"),
        ("rm -r db-* manifest-* web-*/node.pub", "incomplete", "bad_manifest"),
        ("rm -r db-*; truncate -s 600 manifest-*", "incomplete", "unlisted"),
        ("rm -r db-* manifest-*", "incomplete", "bad_manifest"),
        ("rm web-1-*/00000002-*.wseg web-1-*/manifest-*", "incomplete", "bad_manifest"),
        ("truncate -s -500 web-1-*/manifest-*", "incomplete", "unlisted"),
        ("printf X | dd of=$(ls web-1-*/manifest-*) bs=1 seek=900 conv=notrunc", "incomplete", "bad_manifest"),
    ] {
        after(&scratch, script, &[]).is(verdict, &[kind]);
        assert_eq!(after(&scratch, script, &["--checkpoint", "checkpoint"])["verdict"], "tampered", "{script}");
    }
    let one_host = folder_of(&scratch, "store", "db");
    scratch
        .log(one_host.to_str().unwrap())
        .verify(&[&SIGNED[..], &["--checkpoint", "checkpoint"]].concat())
        .is("intact", &[]);
}

#[test]
fn a_checkpoint_shows_a_store_that_was_rolled_back_and_went_on() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let record = |server: &Server| scratch.record(&words(&server.agent_options(), &[]), "true").success();
    let check = [&SIGNED[..], &["--checkpoint", "checkpoint", "--save-checkpoint", "checkpoint"]].concat();
    record(&server);
    scratch.log("store").verify(&[&SIGNED[..], &check[4..]].concat()).is("intact", &[]);
    scratch.shell("cp -a store old-store; cp -a log old-log").success();
    record(&server);
    scratch.log("store").verify(&check).is("intact", &[]);

    server.kill();
    scratch.shell("rm -r store log; mv old-store store; mv old-log log").success();
    server.restart();
    record(&server);
    record(&server);
    scratch.log("store").verify(&SIGNED).is("intact", &[]);
    let kept = scratch.read("checkpoint");
    scratch.log("store").verify(&check).is("tampered", &["rolled_back"]);
    assert_eq!(scratch.read("checkpoint"), kept);

    scratch.write("checkpoint", kept.lines().take(2).collect::<Vec<_>>().join("\n"));
    scratch.log("store").run("verify", &check).refusal(&["checkpoint, line 1", "as many lines"]);
    scratch
        .log("store")
        .run("verify", &[&SIGNED[..], &["--save-checkpoint", "auditor.key"]].concat())
        .refusal(&["would be overwritten"]);
}

#[test]
fn only_the_servers_own_keys_vouch_for_a_folder() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let record = |server: &Server| scratch.record(&words(&server.agent_options(), &[]), "true").success();
    record(&server);
    let (store, key) = (scratch.log("store"), scratch.read("host.pub"));
    store.verify(&["--server-key", &key]).is("intact", &[]);
    store.verify(&["--server-key", "known_hosts"]).is("intact", &[]);
    store.verify(&["--server-key", "authorized_keys"]).is("incomplete", &["bad_manifest"]);
    store.run("verify", &["--server-key", "host.key"]).refusal(&["private key"]);

    // The host's own copy, dressed up as a server's.
    scratch.shell("mkdir dressed; cp log/*.wseg store/web-1-*/node.pub dressed").success();
    scratch.log("dressed").verify(&SIGNED).is("incomplete", &["bad_manifest"]);

    for kind in ["ecdsa", "rsa"] {
        let script = format!(
            "rm host.key; ssh-keygen -q -t {kind} -N '' -f host.key; echo \"[127.0.0.1]:* $(cat host.key.pub)\" >> known_hosts"
        );
        scratch.shell(&script).success();
        server.restart();
        record(&server);
    }
    store.verify(&["--server-key", "host.key.pub"]).is("incomplete", &["bad_manifest"]);
    store.verify(&["--server-key", "known_hosts"]).is("intact", &[]);
}

#[test]
fn ls_and_received_give_the_servers_own_times() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let now = || format!("{:.9}", jiff::Timestamp::now());
    let began = now();
    ship_a_long_run(&scratch, &server);
    let ended = now();

    let listed = &scratch.json(&["ls", "store"])["hosts"][0];
    assert_eq!(
        (&listed["host"], &listed["runs"], &listed["bytes"]),
        (&json!("web-1"), &json!(1), &json!(scratch.log("log").bytes()))
    );
    assert!([Some(&*began), listed["from"].as_str(), listed["to"].as_str(), Some(&*ended)].is_sorted(), "{listed}");
    let first = &listed["segments"][0];
    let digest = scratch.shell(&format!("sha256sum log/{}", first["name"].as_str().unwrap())).success();
    assert!(digest.starts_with(first["sha256"].as_str().unwrap()));
    assert!(scratch.run(&["ls", "log"]).success().lines().nth(1).unwrap().starts_with("web-1  "));

    let events = scratch.log("store").events();
    assert!(events.iter().all(|event| [event["time"].as_str(), event["received"].as_str(), Some(&*ended)].is_sorted()));
    assert!(scratch.log("log").events().iter().all(|event| event["received"].is_null()));
}

#[test]
fn a_segment_that_was_never_closed_cannot_be_swapped_for_an_older_one() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    ship_a_long_run(&scratch, &server);
    let agent = winseal_tests::Agent::start(&scratch, &words(&server.agent_options(), &[]));
    winseal_tests::wait_until("the server has the new run", || scratch.json(&["ls", "store"])["hosts"][0]["runs"] == 2);
    drop(agent);
    after(&scratch, "cp web-1-*/00000001-*-00000000.wseg web-1-*/00000002-*.wseg", &[]).is("tampered", &["altered"]);
}
