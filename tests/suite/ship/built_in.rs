//! From the agent to the built-in server.

use std::fs::File;
use std::os::fd::AsFd;

use serde_json::json;
use winseal_tests::workload::write_bytes;
use winseal_tests::{Agent, Scratch, Server, wait_until, words};

#[test]
fn the_server_holds_the_same_bytes_and_they_verify() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let remote = server.agent_options();
    let options = words(&remote, &["--segment-size", "256KiB"]);
    scratch.record(&options, "echo secret-word > file; dd if=/dev/zero of=/dev/null bs=1 count=50000").success();
    scratch.record(&options, "cat file").success();

    let (host, store) = (scratch.log("log"), scratch.log("store"));
    assert!(host.segments().len() > 3 && host.contents() == store.contents());
    let alone = store.verify(&[]).is("intact", &[]);
    assert_eq!((&alone["hosts"][0]["host"], &alone["hosts"][0]["runs"]), (&json!("web-1"), &json!(2)));
    assert_eq!(store.verify(&["log"]).is("intact", &[])["records"], alone["records"], "copies count once");
    assert_eq!(scratch.shell("grep -rlE 'secret-word|/dev/zero' log store").stdout, "", "only ciphertext is stored");
}

#[test]
fn a_record_is_on_the_server_while_the_agent_runs_and_stays_when_it_is_killed() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let agent = Agent::start(&scratch, &words(&server.agent_options(), &[]));
    agent.run(|| drop(File::create("evidence")));
    let (store, evidence) = (scratch.log("store"), json!({"event": "openat", "path": scratch.text("evidence")}));
    wait_until("the server has the record", || !store.surviving_events().like(&evidence).is_empty());
    store.verify(&["--live"]).is("intact", &[]);

    drop(agent);
    std::fs::remove_dir_all(scratch.path("log")).unwrap();
    store.verify(&[]).is("incomplete", &["unclosed"]);
    store.surviving_events().one(&evidence);
}

#[test]
fn shipping_resumes_after_outages_and_across_runs() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let options = server.agent_options();
    server.kill();
    let offline = scratch.record(&words(&options, &["--drain-timeout", "10ms"]), "true");
    assert!(offline.status == Some(0) && offline.stderr.contains("does not hold the whole log yet"), "{offline:?}");

    let agent = Agent::start(&scratch, &words(&options, &[]));
    for _ in 0..2 {
        agent.run(|| write_bytes(File::create("/dev/null").unwrap().as_fd(), 50_000));
        let written = scratch.log("log").bytes();
        server.restart();
        wait_until("the server has caught up", || scratch.log("store").bytes() >= written);
    }
    agent.stop();
    assert!(scratch.log("log").contents() == scratch.log("store").contents());
    scratch.log("store").verify(&[]).is("intact", &[]);
}

#[test]
fn a_rewritten_segment_never_replaces_the_servers() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let remote = server.agent_options();
    let options = words(&remote, &[]);
    scratch.record(&options, "true").success();
    let (name, original) = scratch.log("store").contents().pop_first().unwrap();
    let mut rewritten = original.clone();
    rewritten[original.len() - 300] ^= 1;
    scratch.write(&format!("log/{name}"), &rewritten);
    std::fs::remove_file(scratch.path("log/shipped")).unwrap();
    scratch.record(&options, "true").success();

    let stored = scratch.log("store").contents();
    assert!(stored[&name] == original && stored[&name.replace(".wseg", ".1.wseg")] == rewritten);
    scratch.log("store").verify(&[]).is("tampered", &["damaged"]);
}

#[test]
fn a_segment_that_the_server_lost_in_a_power_cut_is_sent_again_and_is_not_tampering() {
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let agent = Agent::start(&scratch, &words(&server.agent_options(), &[]));
    agent.run(super::flood(1000));
    wait_until("the server has the records", || scratch.log("store").bytes() > 12_000);
    server.kill();
    let path = &scratch.log("store").segments()[0];
    let mut bytes = std::fs::read(path).unwrap();
    bytes[9216..9728].fill(0);
    std::fs::write(path, bytes).unwrap();
    server.restart();
    agent.stop();

    let report = scratch.log("store").verify(&super::SIGNED).is("incomplete", &["damaged"]);
    assert_eq!(report["records"], scratch.log("log").verify(&[])["records"]);
}

#[test]
fn a_command_does_not_start_with_the_wrong_host_key_or_a_refused_key() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let (known, other) =
        (scratch.read("known_hosts"), scratch.run(&["keygen", "--ssh", "--out", "other.key"]).success());
    let attempt = || scratch.record(&words(&server.agent_options(), &[]), "touch ran");

    scratch.write("known_hosts", format!("[127.0.0.1]:{} {other}\n", server.port));
    attempt().refusal(&["host key", "known_hosts"]);
    scratch.write("known_hosts", format!("{known}@revoked {known}"));
    attempt().refusal(&["revoked"]);
    scratch.write("known_hosts", format!("elsewhere {other}\n"));
    attempt().refusal(&["no key for [127.0.0.1]:"]);

    scratch.write("known_hosts", known);
    let agent_key = scratch.read("authorized_keys");
    scratch.write("authorized_keys", other + " someone else");
    attempt().refusal(&["authorized_keys", &agent_key]);
    assert!(!scratch.path("ran").exists() && scratch.log("store").segments().is_empty());
}

#[test]
fn a_service_keeps_sealing_but_ships_nothing_to_an_impostor() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let (known, other) =
        (scratch.read("known_hosts"), scratch.run(&["keygen", "--ssh", "--out", "other.key"]).success());
    scratch.write("known_hosts", format!("[127.0.0.1]:{} {other}\n", server.port));
    let mut agent = Agent::start(&scratch, &words(&server.agent_options(), &[]));
    agent.wait_for_message("is not the one in known_hosts");
    agent.run(|| drop(File::create("meanwhile")));
    assert!(scratch.log("store").segments().is_empty());

    scratch.write("known_hosts", known);
    agent.wait_for_message("shipping to");
    agent.stop();
    scratch.log("store").events().one(&json!({"event": "openat", "path": scratch.text("meanwhile")}));
}

#[test]
fn openssh_gets_no_shell_command_file_or_forwarding() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let port = server.port;
    let ssh = format!(
        "ssh -F none -i agent.key -o IdentitiesOnly=yes -o BatchMode=yes -o UserKnownHostsFile=known_hosts -p {port}"
    );
    for (request, refusal) in [
        ("-T 127.0.0.1".to_owned(), "shell request failed"),
        ("127.0.0.1 id".to_owned(), "exec request failed"),
        ("-s 127.0.0.1 sftp".to_owned(), "subsystem request failed"),
        (format!("-W 127.0.0.1:{port} 127.0.0.1"), "forwarding failed"),
        ("-N -o ExitOnForwardFailure=yes -R 127.0.0.1:0:127.0.0.1:1 127.0.0.1".to_owned(), "forwarding failed"),
    ] {
        let ran = scratch.shell(&format!("{ssh} {request} < /dev/null"));
        assert!(ran.status == Some(255) && ran.stderr.contains(refusal), "{request}: {ran:?}");
    }
    let garbage =
        scratch.shell(&format!("echo 'GET / HTTP/1.0' | {ssh} 127.0.0.1 winseal receive | tr -cd '[:print:]'"));
    assert!(garbage.stdout.contains("not a message of the winseal protocol"), "{garbage:?}");
}

#[test]
fn a_revoked_key_is_cut_off_and_a_new_one_let_in_with_no_restart() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let mut agent = Agent::start(&scratch, &words(&server.agent_options(), &[]));
    agent.wait_for_message("shipping to");
    let key = scratch.read("authorized_keys");
    scratch.write("authorized_keys", "# nobody\n");
    agent.wait_for_message("removed from authorized_keys");
    agent.wait_for_message("does not accept this SSH key");
    scratch.write("authorized_keys", key);
    agent.stop();
    super::assert_the_server_has_the_same_bytes(&scratch);
}

#[test]
fn silent_connections_are_limited_by_address_and_in_time() {
    use std::io::Read;
    let scratch = Scratch::default();
    let mut server = Server::start(&scratch);
    let silent: Vec<_> = (0..70).map(|_| std::net::TcpStream::connect(("127.0.0.1", server.port)).unwrap()).collect();
    server.service.wait_for_message("64 others from its address are logging in");
    silent.into_iter().for_each(|mut socket| drop(socket.read_to_end(&mut Vec::new())));
    server.service.wait_for_message("did not log in within 10s");
    scratch.fake_segment(0, 100);
    scratch.ship(&words(&server.agent_options(), &[]));
    super::assert_the_server_has_the_same_bytes(&scratch);
}

#[test]
fn agents_spread_over_several_servers_and_stay_with_theirs() {
    let scratch = Scratch::default();
    let first = Server::start(&scratch);
    let second = first.sibling("store-2");
    let [one, two] = [&first, &second].map(|server| format!("ssh://root@127.0.0.1:{}", server.port));
    let record = |host: &str, remotes: &str| {
        let options = ["--dir", host, "--name", host, "--ssh-key", "agent.key", "--known-hosts", "known_hosts"];
        let mut agent = scratch.winseal(&["run", "--auditor", &scratch.auditor]);
        winseal_tests::run(agent.args(options).args(["--", "true"]).env("WINSEAL_REMOTE", remotes)).success();
    };
    // The ports decide which server a name gets.
    let remotes = [&one, &two].map(|remote| remote.parse().unwrap());
    let [of_one, of_two] = [0, 1].map(|position| {
        let fits = |host: &String| winseal::ssh::Remote::choose(&remotes, host, None) == Some(&remotes[position]);
        (0..).map(|number| format!("node-{number}")).filter(fits).take(2).collect::<Vec<_>>()
    });
    record(&of_two[1], &one);
    for host in [&of_one[0], &of_two[0], &of_two[1]] {
        record(host, &format!("{one},{two}"));
    }

    let hosts = |store: &str| scratch.log(store).verify(&[]).is("intact", &[])["hosts"].as_array().unwrap().len();
    assert_eq!((hosts("store"), hosts("store-2")), (2, 1));
    assert_eq!(scratch.log("store").verify(&["--host", &of_two[1]])["hosts"][0]["runs"], 2);
    let together = scratch.log("store").verify(&["store-2", "--server-key", "host.pub"]).is("intact", &[]);
    assert_eq!(together["hosts"].as_array().unwrap().len(), 3);
}
