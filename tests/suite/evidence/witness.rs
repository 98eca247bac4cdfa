//! `winseal witness`.

use std::fs::File;

use rustix::process::Signal;
use serde_json::Value;
use winseal::files::folders::location_of;
use winseal::places::Places;
use winseal::ssh::manifest_key::read_server_keys;
use winseal_tests::case::{Case, SIGNED};
use winseal_tests::forge::MadeStore;
use winseal_tests::{Agent, Events, Scratch, Server, Service, wait_until, words};
use winseal_verify::request::Request;
use winseal_verify::witness::{Outcome, Witness};

use crate::ship::flood;

const FLIP: &str = "chmod u+w $file; printf X | dd of=$file bs=1 seek=900 conv=notrunc";

#[track_caller]
fn assert_look(case: &Case, status: i32, words: &str) {
    let before = std::fs::read(case.scratch.path("seen")).ok();
    let ran = case.witness(&[]);
    assert!(ran.status == Some(status) && format!("{ran:?}").contains(words), "{ran:#?}");
    assert!(!format!("{ran:?}").contains("intact"));
    assert!(![1, 2].contains(&status) || std::fs::read(case.scratch.path("seen")).ok() == before);
}

#[test]
fn a_store_may_grow_and_be_pruned_and_nothing_else() {
    let mut case = Case::default();
    case.scratch.shell("cp -a store earlier; mv auditor.key hidden.key").success();
    assert_look(&case, 0, "agrees: 3 manifests, 9 segments");
    case.grow();
    assert_look(&case, 0, "10 segments");
    case.scratch.shell("cp -a store later; mv hidden.key auditor.key").success();
    case.scratch.log("store").verify(&[&SIGNED[..], &["--checkpoint", "seen"]].concat()).is("intact", &[]);

    for (change, words) in [
        ("rm -r store; cp -a earlier store", "rolled back"),
        ("rm -r store/*", "rolled back"),
        ("rm -r store/db-1-*", "db-1"),
        ("mv store/web-1-* one; rm -r store; mv one store", "rolled back"),
        ("rm $file", "is not here"),
        ("chmod u+w $file; truncate -s -1 $file", "cut short"),
        ("chmod u+w $file; echo >> $file", "longer"),
        (FLIP, "is not what the server received"),
        ("truncate -s -1 store/web-1-*/*.wman", "rolled back"),
    ] {
        case.scratch.shell(&format!("file=$(ls store/web-1-*/*.wseg | tail -n 1); {change}")).success();
        assert_look(&case, 1, words);
        case.scratch.shell("rm -r store; cp -a later store").success();
    }
    // The administrator has the key, and writes a history without the second run.
    case.scratch.shell("rm -r store").success();
    MadeStore::open(&case.scratch.path("store"), &case.scratch.path("host.key"), &case.auditor())
        .send(&[&case.runs[0].run]);
    assert_look(&case, 1, "rolled back or rewritten");

    case.scratch.shell("rm -r store; cp -a later store").success();
    case.scratch.run(&["prune", "--dir", "store", "--host-key", "host.key", "--max-size", "1"]).success();
    assert_look(&case, 0, "web-1 was pruned: all before run 4");
    assert!(!case.witness(&[]).success().contains("pruned"));
}

#[test]
fn it_says_when_it_cannot_tell_and_when_it_could_check_nothing() {
    let mut case = Case::default();
    case.scratch.shell("mkdir empty").success();
    let with = |dir: &str, key: &str| case.scratch.run(&["witness", dir, "--server-key", key, "--checkpoint", "seen"]);
    with("store", "authorized_keys").refusal(&["no manifest is signed by --server-key"]);
    with("empty", "host.pub").refusal(&["there is no manifest"]);
    with("absent", "host.pub").refusal(&["absent"]);
    case.scratch.write("seen", "notes\n");
    assert_look(&case, 2, "not a checkpoint");
    case.scratch.shell("rm seen").success();
    assert_look(&case, 0, "agrees");

    // A copy in which the newest file has yet to come. However often it is looked at, that is no tampering.
    case.grow();
    case.scratch
        .shell("dirname store/web-1-*/node.pub > folder; mv $(ls store/web-1-*/*.wseg | tail -n 1) .")
        .success();
    (0..2).for_each(|_| assert_look(&case, 3, "undecided"));
    case.export(&[]).refusal(&["this copy lacks some of"]);
    case.scratch.shell("mv *.wseg $(cat folder)").success();
    assert_look(&case, 0, "agrees");

    // Doubt about one host casts none on another that has grown.
    case.grow();
    case.scratch.shell("touch $(ls -d store/db-1-*)/stray.wseg").success();
    assert_look(&case, 3, "stray.wseg is not in the manifest");
    case.scratch.shell("rm store/*/stray.wseg").success();
    assert_look(&case, 0, "agrees");
}

#[test]
fn with_every_it_reads_only_what_is_new_of_a_busy_store_and_its_metrics_tell_of_a_change() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let agent = Agent::start(&scratch, &words(&server.agent_options(), &["--segment-size", "256KiB"]));
    let arguments = "witness store --server-key host.pub --checkpoint seen --json --every 100ms --metrics 127.0.0.1:0";
    let mut command = scratch.winseal(&Vec::from_iter(arguments.split(' ')));
    let mut witness =
        Service::spawn(command.stdout(File::create(scratch.path("rounds")).unwrap()), scratch.path("witness.err"));
    witness.wait_for_message("metrics are at");
    let rounds = || Events::parse(scratch.read("rounds").rsplit_once('\n').unwrap_or_default().0);
    let wait_for_rounds = |more: usize| {
        let count = rounds().len() + more;
        wait_until("it has looked again", || rounds().len() >= count);
    };
    for _ in 0..4 {
        agent.run(flood(60_000));
        wait_for_rounds(2);
    }
    scratch.run(&Vec::from_iter(arguments.split(' ').take(6))).refusal(&["another witness is using seen"]);
    agent.stop();
    wait_for_rounds(3);
    let (all, stored) = (rounds(), scratch.log("store").bytes());
    assert!(all.iter().all(|round| round["result"] == "agrees"), "{all:#?}");
    // A segment that pauses is read then, and again when it is whole.
    let read: u64 = all.iter().filter_map(|round| round["bytes_read"].as_u64()).sum();
    assert!((stored..stored * 2).contains(&read) && all.last().unwrap()["bytes_read"] == 0, "{read} of {stored}");
    let status = || witness.metric(r#"winseal_job_exit_status{command="witness"}"#);
    assert!(status() == Some(0.0) && witness.metric("winseal_job_last_success_timestamp_seconds") > Some(1e9));

    for change in [FLIP, "file=$(ls store/web-1-*/*.wman); printf X | dd of=$file bs=1 seek=900 conv=notrunc"] {
        scratch.shell(&format!("cp -a store sound; file=$(ls store/web-1-*/*.wseg | head -n 1); {change}")).success();
        wait_until("it disagrees", || status() == Some(1.0));
        scratch.shell("cp -a sound/. store; rm -r sound").success();
        wait_until("it agrees again", || status() == Some(0.0));
    }
    witness.stop_with(Signal::TERM);
    assert_eq!(rounds().last().unwrap()["saved"], Value::Bool(true));
}

#[test]
fn with_every_a_manifest_that_is_damaged_while_it_grows_shows_once_it_stands_still() {
    let mut case = Case::default();
    let (mut places, mut witness) = (Places::default(), Witness::default());
    let mut request = Request { paths: vec![location_of(case.scratch.path("store"))], ..Request::default() };
    request.server_keys = read_server_keys([case.scratch.text("host.pub")]).unwrap();
    places.add_still_folder(request.paths[0].clone());
    request.checkpoint = witness.look(&request, &places).unwrap().checkpoint;
    case.grow();
    case.scratch.shell("printf X | dd of=$(ls store/web-1-*/*.wman) bs=1 seek=900 conv=notrunc").success();
    request.checkpoint = witness.look(&request, &places).unwrap().checkpoint;
    assert_eq!(witness.look(&request, &places).unwrap().result, Outcome::Disagrees);
}

#[test]
fn a_restart_reads_nothing_again_but_what_has_changed_meanwhile() {
    let case = Case::default();
    let scratch = &case.scratch;
    case.witness(&[]).success();
    let first_round = || {
        let arguments = "witness store --server-key host.pub --checkpoint seen --json --every 1h";
        let mut command = scratch.winseal(&Vec::from_iter(arguments.split(' ')));
        command.stdout(File::create(scratch.path("rounds")).unwrap());
        let mut witness = Service::spawn(&mut command, scratch.path("witness.err"));
        wait_until("it has looked", || scratch.read("rounds").ends_with('\n'));
        witness.stop_with(Signal::TERM);
        serde_json::from_str::<Value>(&scratch.read("rounds")).unwrap()
    };
    let round = first_round();
    assert!(round["result"] == "agrees" && round["bytes_read"] == 0, "{round}");
    scratch.shell(&format!("file=$(ls store/web-1-*/*.wseg | head -n 1); {FLIP}")).success();
    assert_eq!([(); 2].map(|()| first_round()["result"].clone()), ["disagrees"; 2]);
}
