//! What a bundle holds, and what its recipient can do with it.

use std::collections::BTreeSet;
use std::fs::File;

use serde_json::{Value, json};
use winseal::files::segment_file::read_header;
use winseal_format::secret::{RunSecret, SegmentKey};
use winseal_format::segment::SegmentHeader;
use winseal_tests::case::{Case, PERIOD, SIGNED};
use winseal_tests::forge::{Author, Unbundled};
use winseal_tests::{Agent, Events, Log, Scratch, Server, wait_until, words};
use winseal_verify::request::Request;

use crate::ship::flood;

fn ids(events: &Events) -> Vec<&Value> {
    events.iter().map(|event| &event["id"]).collect()
}

/// Replaces `case.wsb`. Returns what `export` printed, and the outsider's view.
fn export<'a>(scratch: &'a Scratch, options: &[&str]) -> (Value, Log<'a>) {
    scratch.shell("rm -f case.wsb outsider.key").success();
    let outsider = scratch.run(&["keygen", "--out", "outsider.key"]).success();
    let command = ["export", "store", "--key", "auditor.key", "--to", &outsider, "--out", "case.wsb"];
    (scratch.json(&[&command, &SIGNED[..], options].concat()), scratch.log("case.wsb").with_key("outsider.key"))
}

#[test]
fn it_discloses_exactly_the_segments_that_it_names_and_says_whose_word_each_part_is() {
    let case = Case::default();
    let said: Value = serde_json::from_str(&case.export(&[&PERIOD[..], &["--json"]].concat()).success()).unwrap();
    let (from, to) = ("2026-01-01T01:20:00.000000000Z", "2026-01-01T01:39:03.000000000Z");
    assert_eq!(
        said["hosts"],
        json!([{"host": "web-1", "from": from, "to": to, "segments": 2, "records": 18, "may_grow": false}])
    );

    let report = case.verify(&SIGNED).is("intact", &[]);
    assert_eq!(
        [&report["bundle"]["from"], &report["bundle"]["to"], &report["records"]],
        [&json!(from), &json!(to), &json!(18)]
    );
    let vouchers: Vec<&Value> = report["rests_on"].as_array().unwrap().iter().map(|ground| &ground["on"]).collect();
    assert_eq!(vouchers, ["server", "exporter", "exporter"]);
    let (outsider, store) = (case.scratch.log("case.wsb").with_key("outsider.key"), case.scratch.log("store"));
    let text = outsider.run("verify", &SIGNED).success();
    assert!(
        text.contains("\non the server's signature\n") && text.contains("\non only the exporter's word\n"),
        "{text}"
    );
    let shown = outsider.search(&SIGNED);
    assert_eq!(ids(&shown), ids(&store.search(&["--host", "web-1", "--since", from, "--until", to])));
    assert_eq!((shown.len(), shown.like(&json!({"verified": false})).len()), (12, 0));
    assert_eq!(outsider.search(&[&SIGNED[..], &PERIOD].concat()).len(), 6);

    case.verify(&[]).is("incomplete", &["unsigned"]);
    assert_eq!(outsider.search(&[]).like(&json!({"verified": false})).len(), 12);
    case.scratch.log("case.wsb").verify(&SIGNED).is("intact", &[]);
    case.scratch.run(&["keygen", "--out", "stranger.key"]).success();
    outsider.with_key("stranger.key").run("verify", &SIGNED).refusal(&["not the key"]);
    assert_eq!(case.scratch.json(&["ls", "case.wsb"])["hosts"][0]["segments"].as_array().unwrap().len(), 2);
}

/// The names of the store's files of which the keys in `case.wsb` open the blocks. They must open no run's secret.
fn readable(case: &Case) -> BTreeSet<String> {
    let (mut bundle, mut request) =
        (case.unbundle(), Request { identities: case.keys("outsider.key"), ..Request::default() });
    winseal_verify::bundle::open(&mut request, &bundle.contents.clone(), bundle.bytes(&["enclosure"])).unwrap();
    let headers = case.scratch.log("store").segments().into_iter().filter_map(|path| read_header(&path).unwrap().ok());
    let opened = headers.filter(|header| {
        assert_eq!(request.identities.unwrap::<RunSecret>(&header.opening.wrapped_secret), None);
        request.identities.unwrap::<SegmentKey>(&header.wrapped_key).is_some()
    });
    let names: BTreeSet<String> = opened.map(|header| header.file_name()).collect();
    assert_eq!(names.len(), request.identities.file_keys.len(), "it has no key but those");
    names
}

#[test]
fn its_keys_open_nothing_else_in_the_store_whatever_a_host_has_uploaded() {
    let case = Case::default();
    case.export(&PERIOD).success();
    let (second, disclosed) = (&case.runs[1].run, readable(&case));
    assert_eq!(
        Vec::from_iter(&disclosed),
        [2, 3].map(|index| format!("{}-{index:08}.wseg", second.opening.name())).each_ref()
    );
    let outsider = case.scratch.log("store").with_key("outsider.key");
    outsider.run("show", &[]).refusal(&["not the key"]);
    outsider.run("show", &["case.wsb"]).refusal(&["checked alone"]);

    // A header that has the run's secret in the place of a segment's key.
    let bait = SegmentHeader {
        index: 3,
        wrapped_key: second.opening.wrapped_secret.clone(),
        ..SegmentHeader::of_opening(&second.opening)
    };
    case.store.send_file("web-1", &bait.file_name().replace(".wseg", ".1.wseg"), &bait.encode());
    // A run of this host's name in the other host's chain.
    let other = read_header(&case.scratch.log("store").segments()[0]).unwrap().unwrap().opening;
    let opening =
        winseal_format::opening::Opening { host: "web-1".to_owned(), ..Author::opening_after(&other, other.time + 1) };
    case.store.send(&[&Author::open(opening, None, &case.auditor()).close().run]);
    assert!(matches!(case.export(&PERIOD).status, Some(1 | 3)));
    assert!(readable(&case).iter().all(|name| !name.starts_with(&other.name())));
    assert!(readable(&case).is_superset(&disclosed) && case.unbundle().find(&["db-1"]).is_empty());
}

#[test]
fn any_period_of_any_hosts_is_as_intact_for_the_outsider_as_for_the_auditor() {
    let case = Case::default();
    let times =
        ["00:00:02", "00:30:00", "01:00:00", "01:09:01", "01:10:00", "01:59:30", "02:30:00", "03:02:00", "09:00:00"];
    let times: Vec<_> = times.iter().map(|time| Some(format!("2026-01-01T{time}Z"))).collect();
    for (position, since) in [None].iter().chain(&times).enumerate() {
        for until in times.iter().skip(position).step_by(2).chain([&None]) {
            let bounds = [("--since", since), ("--until", until)];
            let period: Vec<&str> =
                bounds.iter().filter_map(|(name, time)| Some([*name, time.as_deref()?])).flatten().collect();
            let period = [&period[..], &SIGNED].concat();
            case.export(&period).success();
            let (outsider, auditor) =
                (case.verify(&SIGNED).is("intact", &[]), case.scratch.log("store").verify(&period));
            assert_eq!(outsider["records"], auditor["records"], "{period:?}");
        }
    }
}

#[test]
fn what_only_the_auditor_can_find_reaches_the_outsider_and_a_prune_is_no_gap() {
    let case = Case::default();
    let mut forged = case.runs[2].successor(case.runs[2].now + 1000);
    forged.events(3).close().run.record(2).body[0] ^= 1;
    case.store.send(&[&forged.run]);
    assert_eq!(case.export(&[]).status, Some(1));
    let report = case.verify(&SIGNED).is("tampered", &["bad_tag"]);
    assert!(report["findings"][0]["message"].as_str().unwrap().starts_with("the exporter found: "));
    let shown = case.scratch.log("case.wsb").with_key("outsider.key").search(&SIGNED);
    assert!(!shown.is_empty() && shown.iter().all(|event| event["verified"] == false));

    let mut case = Case::default();
    case.scratch.run(&["prune", "--dir", "store", "--host-key", "host.key", "--max-size", "1"]).success();
    case.grow();
    case.export(&SIGNED).success();
    assert_eq!(case.verify(&SIGNED).is("intact", &[])["hosts"][1]["pruned"]["before_run"], 3);
}

#[test]
fn every_reader_works_on_a_real_log_and_a_run_that_ended_earlier_stays_private() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let remote = server.agent_options();
    let options = words(&remote, &["--segment-size", "256KiB", "--lanes", "per-cpu"]);
    scratch.record(&words(&remote, &["--format-version", "1"]), "touch private-before").success();
    let since = jiff::Timestamp::now().to_string();
    let script = "dd if=/dev/zero of=/dev/null bs=1 count=90000; cat /etc/hostname > loot; cp loot copy";
    scratch.record(&options, script).success();
    let until = jiff::Timestamp::now().to_string();
    scratch.record(&options, "touch private-after").success();

    let (said, outsider) = export(&scratch, &["--since", &since, "--until", &until]);
    assert!(said["verdict"] == "intact" && said["hosts"][0]["segments"].as_u64() > Some(1), "{said:#}");
    assert_eq!(outsider.verify(&SIGNED).is("intact", &[])["records"], said["hosts"][0]["records"]);
    let all = outsider.run("show", &SIGNED).success();
    assert!(all.contains("loot") && !all.contains("private-"));
    let (store, copy) = (scratch.log("store"), scratch.text("copy"));
    for (command, options) in
        [("tree", &[][..]), ("trace", &["--back", &copy]), ("detect", &[]), ("stats", &["--by", "exe"])]
    {
        let theirs = store.run(command, &[options, &["--since", &since, "--until", &until]].concat()).success();
        assert_eq!(outsider.run(command, &[options, &SIGNED, &["--index", "index"]].concat()).success(), theirs);
    }
    outsider.run("report", &[&SIGNED[..], &["--out", "page.html"]].concat()).success();
    assert!(scratch.read("page.html").contains("On only the exporter"));
    outsider.run("show", &["--follow"]).refusal(&["nothing arrives in a bundle"]);

    let (_, outsider) = export(&scratch, &[]);
    assert_eq!(outsider.verify(&SIGNED).is("intact", &[])["hosts"][0]["runs"], 3);
}

#[test]
fn an_unfinished_segment_goes_as_far_as_the_server_has_signed_for_it() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let agent = Agent::start(&scratch, &words(&server.agent_options(), &["--segment-size", "256KiB"]));
    agent.run(flood(60_000));
    agent.run(|| drop(File::create("last-act")));
    let last_act = json!({"event": "openat", "path": scratch.text("last-act")});
    let until = jiff::Timestamp::now().to_string();
    for options in [&["--until", &until][..], &[], &["--until", "2100-01-01"]] {
        wait_until("the server has signed for a heartbeat", || export(&scratch, options).0["verdict"] == "intact");
        let outsider = scratch.log("case.wsb").with_key("outsider.key");
        outsider.verify(&SIGNED).is("intact", &[]);
        assert_eq!(outsider.search(&SIGNED).one(&last_act)["verified"], Value::Null);
    }
    let outsider = scratch.log("case.wsb").with_key("outsider.key");
    assert!(outsider.run("verify", &SIGNED).success().contains("that the server received nothing of web-1 after"));
    // It cannot be passed off as reaching further.
    let mut bundle = Unbundled::read(&scratch.path("case.wsb"));
    bundle.contents.until = Some(i64::MAX);
    scratch.write("case.wsb", bundle.encode());
    outsider.verify(&SIGNED).is("incomplete", &["unclosed"]);

    drop(agent);
    wait_until("the agent has left", || scratch.run(&["ls", "store", "--history"]).stdout.contains("disconnected"));
    let (said, outsider) = export(&scratch, &[]);
    assert_eq!(said["hosts"][0]["may_grow"], true);
    outsider.verify(&SIGNED).is("incomplete", &["unclosed"]);
    assert_eq!(outsider.search(&SIGNED).one(&last_act)["verified"], Value::Null);
}

#[test]
fn mistakes_are_refused_and_leave_no_file() {
    let case = Case::default();
    let scratch = &case.scratch;
    case.export(&["--host", "mail"]).refusal(&["no host", "--host"]);
    case.export(&["--until", "2020-01-01"]).refusal(&["begins after --until"]);
    case.export(&["--since", "now"]).refusal(&["no records in that period"]);
    let with =
        |dir: &str, key: &str, to: &str| scratch.run(&["export", dir, "--key", key, "--to", to, "--out", "case.wsb"]);
    with("store", "outsider.key", &case.outsider).refusal(&["not the key"]);
    let secret = scratch.shell("grep SECRET outsider.key").success();
    let refused = with("store", "auditor.key", &secret);
    refused.refusal(&["--to is not an age public key"]);
    assert!(!refused.stderr.contains(&secret) && scratch.shell("ls | grep case").stdout.is_empty());

    case.export(&PERIOD).success();
    with("store", "auditor.key", &case.outsider).refusal(&["case.wsb", "nothing is overwritten"]);
    scratch.shell("mv case.wsb renamed; echo text > text.wsb").success();
    with("renamed", "auditor.key", &case.outsider).refusal(&["cannot be exported again"]);
    scratch.log("text.wsb").run("verify", &[]).refusal(&["not a bundle"]);

    scratch.record(&[], "true").success();
    assert!(with("log", "auditor.key", &case.outsider).stderr.contains("can never be intact"));
    case.verify(&SIGNED).is("incomplete", &["unsigned"]);
}
