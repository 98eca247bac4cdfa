//! Readers over SSH, at the built-in server and behind OpenSSH.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use winseal::wire::message::Inbox;
use winseal::wire::reading::{Answer, Question, parse_files};
use winseal_tests::case::{Case, PERIOD};
use winseal_tests::{Agent, Events, Proxy, Scratch, Server, Service, Sshd, binary, remote_options, wait_until, words};

use super::{SIGNED, flood};

const READING: [&str; 2] = ["--reading-keys", "reading_keys"];
const LOGIN: [&str; 4] = ["--ssh-key", "reading.key", "--known-hosts", "known_hosts"];

fn make_reading_key(scratch: &Scratch) {
    scratch.write("reading_keys", scratch.run(&["keygen", "--ssh", "--out", "reading.key"]).success());
}

fn address(port: u16) -> String {
    format!("ssh://root@127.0.0.1:{port}")
}

#[test]
fn every_reader_prints_over_ssh_what_it_prints_from_the_folder() {
    let scratch = Scratch::default();
    make_reading_key(&scratch);
    let server = Server::start_with(&scratch, &READING);
    super::ship_a_long_run(&scratch, &server);
    wait_until("the agent has left", || super::history(&scratch).contains("disconnected"));
    let (near, far, marker) = (scratch.log("store"), scratch.log(&address(server.port)), scratch.text("marker"));
    for (command, options) in [
        ("verify", &["--json"][..]),
        ("show", &["--format", "json"]),
        ("show", &["--path", &marker, "--index", "index"]),
        ("tree", &[]),
        ("trace", &["--back", &marker]),
        ("detect", &[]),
        ("sessions", &[]),
        ("stats", &["--by", "event"]),
    ] {
        let options = [options, &SIGNED].concat();
        assert!(
            far.run(command, &[&options, &LOGIN[..]].concat()).success() == near.run(command, &options).success(),
            "{command}"
        );
    }
    let listed = scratch.json(&[&["ls", &address(server.port)], &LOGIN[..]].concat());
    assert_eq!(listed["hosts"][0]["segments"], scratch.json(&["ls", "store"])["hosts"][0]["segments"]);
    scratch.run(&[&["witness", &address(server.port), "--checkpoint", "seen"], &SIGNED[..], &LOGIN].concat()).success();
    far.run("export", &[&["--to", &scratch.auditor, "--out", "case.wsb"], &LOGIN[..]].concat()).success();
    scratch.log("case.wsb").verify(&SIGNED).is("intact", &[]);

    std::fs::remove_file(&near.segments()[1]).unwrap();
    let ids = |report: winseal_tests::Verified| {
        Vec::from_iter(report["findings"].as_array().unwrap().iter().map(|it| it["id"].clone()))
    };
    assert_eq!(ids(far.verify(&LOGIN).is("tampered", &["vanished"])), ids(near.verify(&[])));
    far.run("verify", &[]).refusal(&["--ssh-key"]);
    scratch
        .log(&address(winseal_tests::free_port()))
        .run("verify", &LOGIN)
        .refusal(&["cannot read from ssh://", "refused"]);
}

/// The built-in server and sshd, each with an agent's key and a reading key, for the store of a case.
fn both_servers(scratch: &Scratch) -> ([Service; 2], [u16; 2]) {
    make_reading_key(scratch);
    let (built_in, settings) =
        (Server::with_keys(scratch, &READING), format!("AuthorizedKeysFile {}", scratch.text("forced")));
    let sshd = Sshd::with_keys(scratch, &settings);
    let line = |command: &str, keys: &str| {
        format!(
            "restrict,command=\"{} {command} --dir {}\" {}\n",
            binary().display(),
            scratch.text("store"),
            scratch.read(keys)
        )
    };
    scratch.write("forced", line("receive", "authorized_keys") + &line("send", "reading_keys"));
    ([built_in.service, sshd.service], [built_in.port, sshd.port])
}

#[test]
fn a_reading_key_cannot_write_and_an_agents_key_cannot_read() {
    let case = Case::default();
    let (scratch, (_services, ports)) = (&case.scratch, both_servers(&case.scratch));
    let before = scratch.log("store").contents();
    for port in ports {
        let far = scratch.log(&address(port));
        far.verify(&[&LOGIN[..], &SIGNED].concat()).is("intact", &[]);
        far.run("verify", &["--ssh-key", "agent.key", "--known-hosts", "known_hosts"])
            .refusal(&["agent's key, which cannot read"]);
        far.run("verify", &["--ssh-key", "host.key", "--known-hosts", "known_hosts"])
            .refusal(&["add this line to its reading keys"]);
        let as_reader: Vec<String> =
            remote_options(port).iter().map(|word| word.replace("agent.key", "reading.key")).collect();
        scratch.record(&words(&as_reader, &[]), "true").refusal(&["reading key, which cannot write"]);
    }
    assert!(scratch.log("store").contents() == before);
    scratch.write("reading_keys", scratch.read("authorized_keys"));
    let in_both =
        scratch.log(&address(ports[0])).run("verify", &["--ssh-key", "agent.key", "--known-hosts", "known_hosts"]);
    in_both.refusal(&["agent's key, which cannot read"]);
}

/// Puts questions to `winseal send` by hand. Each answer is its data, or the reason of its failure.
fn ask(scratch: &Scratch, questions: &[Question]) -> Vec<Result<Vec<u8>, String>> {
    let mut command = scratch.winseal(&["send", "--dir", "store", "--authorized-keys", "none"]);
    let (mut sender, mut bytes) = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), Vec::new());
    questions.iter().for_each(|question| question.write(&mut bytes));
    sender.stdin.take().unwrap().write_all(&bytes).unwrap();
    let (mut inbox, mut answers, mut data) = (Inbox::default(), Vec::new(), Vec::new());
    sender.stdout.take().unwrap().read_to_end(inbox.buffer()).unwrap();
    assert!(sender.wait().unwrap().success());
    while let Some(message) = inbox.next_message().unwrap() {
        match Answer::parse(message).unwrap() {
            Answer::Hello { .. } => {}
            Answer::Data(bytes) => data.extend(bytes),
            Answer::Done => answers.push(Ok(std::mem::take(&mut data))),
            Answer::Failed { reason, .. } => answers.push(Err(reason.to_owned())),
        }
    }
    answers
}

#[test]
fn a_reader_reaches_neither_the_signing_key_nor_anything_outside_the_store() {
    let case = Case::default();
    let (folder, link) = (case.scratch.shell("cd store; ls -d db-1-*").success(), format!("link-{}", "0".repeat(32)));
    let script = format!(
        "cp host.key store/server.key; cp host.key outside.wseg; ln -s .. store/{link}
        ln -s ../server.key store/{folder}/key.wseg; mkfifo store/{folder}/pipe.wseg"
    );
    case.scratch.shell(&script).success();
    let forbidden = [
        "server.key".to_owned(),
        "./server.key".to_owned(),
        "../outside.wseg".to_owned(),
        case.scratch.text("outside.wseg"),
        format!("{folder}/../server.key"),
        format!("{folder}/../../outside.wseg"),
        format!("{folder}/key.wseg"),
        format!("{folder}/pipe.wseg"),
        format!("{link}/outside.wseg"),
    ];
    let reads = forbidden.iter().map(|path| Question::Read { path, offset: 0, most: u64::MAX });
    let lists = ["..", "/", &link].map(|folder| Question::Files { folder });
    let answers = ask(&case.scratch, &reads.chain(lists).collect::<Vec<_>>());
    assert!(answers.len() == 12 && answers.iter().all(Result::is_err), "{answers:?}");

    let own = Question::Read { path: "manifest-00000000.wman", offset: 2, most: 4 };
    let answers = ask(&case.scratch, &[own, Question::Files { folder: "" }, Question::Files { folder: &folder }]);
    let names =
        |position: usize| parse_files(answers[position].as_ref().unwrap()).unwrap().into_keys().collect::<Vec<_>>();
    assert_eq!(
        (answers[0].as_deref(), names(1), names(2).len()),
        (Ok(&b"MANI"[..]), vec!["manifest-00000000.wman".to_owned()], 4)
    );
}

#[test]
fn only_the_segments_of_the_question_cross_the_link() {
    let case = Case::default();
    let (scratch, (_services, ports)) = (&case.scratch, both_servers(&case.scratch));
    // The files before the period and those of another host become large, though they start as they did.
    let outside = "store/db-1-*/*.wseg store/web-1-*/00000001-*.wseg store/web-1-*/00000002-*[0145].wseg";
    scratch.shell(&format!("chmod u+w {outside}; truncate -s 20M {outside}")).success();
    let proxy = Proxy::start(ports[0], Duration::from_millis(20));
    let found = scratch.log(&address(proxy.port)).search(&[&LOGIN[..], &PERIOD].concat());
    assert_eq!((found.len(), &*found), (6, &*scratch.log("store").search(&PERIOD)));
    wait_until("the reader has left", || proxy.answered_bytes() > 0);
    assert!(proxy.answered_bytes() < 100_000, "{}", proxy.answered_bytes());
}

#[test]
fn a_feed_follows_over_ssh_through_an_outage_until_its_key_is_removed() {
    let scratch = Scratch::default();
    make_reading_key(&scratch);
    let server = Server::start_with(&scratch, &READING);
    let proxy = Proxy::start(server.port, Duration::from_millis(5));
    let follow = || {
        let options = [
            "show",
            &address(proxy.port),
            "--key",
            "auditor.key",
            "--follow",
            "--format",
            "json",
            "--cursor-file",
            "cursor",
        ];
        let output = File::options().create(true).append(true).open(scratch.path("feed")).unwrap();
        Service::spawn(scratch.winseal(&options).args(LOGIN).args(SIGNED).stdout(output), scratch.path("feed.err"))
    };
    let (mut feed, agent) =
        (follow(), Agent::start(&scratch, &words(&server.agent_options(), &["--segment-size", "256KiB"])));
    for (step, marker) in ["mark-1", "mark-2", "mark-3"].into_iter().enumerate() {
        agent.run(flood(30_000));
        match step {
            1 => proxy.cut_all(),
            2 => {
                feed.stop_with(Signal::TERM);
                feed = follow();
            }
            _ => {}
        }
        agent.run(move || drop(File::open(marker)));
        wait_until("the feed has the marker", || {
            assert!(!feed.has_ended(), "{}", feed.messages());
            scratch.read("feed").contains(marker)
        });
    }
    agent.stop();
    let ids =
        |events: Events| std::collections::BTreeSet::from_iter(events.iter().map(|event| event["id"].to_string()));
    let stored = ids(scratch.log("store").events());
    wait_until("the feed has it all", || scratch.read("feed").matches('\n').count() >= stored.len());
    scratch.write("reading_keys", "");
    assert_eq!(feed.wait().code(), Some(2), "{}", feed.messages());
    assert!(
        scratch.read("feed").lines().count() == stored.len() && ids(Events::parse(&scratch.read("feed"))) == stored
    );
}

#[test]
fn a_large_store_is_read_while_more_is_asked_and_a_reader_that_dies_leaves_nothing_behind() {
    let case = Case::default();
    let (scratch, bytes) = (&case.scratch, vec![7; 2 << 20]);
    (0..100).for_each(|index| case.store.send_file("db-1", &format!("{index}.wseg"), &bytes));
    let (services, ports) = both_servers(scratch);
    let witness = |port: u16| {
        scratch.winseal(&[&["witness", &address(port), "--checkpoint", "seen"], &SIGNED[..], &LOGIN].concat())
    };
    for port in ports {
        assert!(winseal_tests::run(&mut witness(port)).success().contains("109 segments, 200.0 MiB read"));
    }
    let readers =
        || scratch.shell(&format!("cat /proc/{}/task/*/comm", services[0].pid())).stdout.matches("reader").count();
    wait_until("the first has left", || readers() == 0);
    let proxy = Proxy::start(ports[0], Duration::from_millis(300));
    let mut reader = Service::spawn(&mut witness(proxy.port), scratch.path("reader.err"));
    wait_until("a segment is being sent", || {
        scratch.shell(&format!("ls -l /proc/{}/fd", services[0].pid())).stdout.contains(".wseg")
    });
    reader.kill();
    wait_until("its thread has ended", || readers() == 0);
    assert!(!services[0].messages().contains("panicked"), "{}", services[0].messages());
}
