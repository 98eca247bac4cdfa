//! The logs in `tests/vectors`, which every later version must judge alike.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::Value;
use winseal::files::age_keys::read_identities;
use winseal_format::epoch::{Epoch, epoch_keys};
use winseal_format::ratchet::RunKey;
use winseal_format::secret::{EpochSeed, RunSecret};
use winseal_tests::{Events, Ran, Scratch, run, vectors, winseal};

fn in_folder(folder: &str, arguments: &[&str]) -> Ran {
    let key = if folder == "bundles" { "recipient.key" } else { "auditor.key" };
    run(winseal(arguments).args(["--key", key]).current_dir(vectors().join(folder)))
}

fn read_json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(vectors().join(name)).unwrap()).unwrap()
}

fn texts<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<&'a str> {
    values.into_iter().map(|value| value.as_str().unwrap()).collect()
}

#[test]
fn each_vector_gets_its_verdict_and_exactly_its_findings_with_their_released_ids() {
    let ids: BTreeMap<String, Vec<String>> = read_json("finding-ids.json");
    let (mut wrong, mut checks) = (Vec::new(), 0);
    for set in ["synthetic", "edges", "format-2", "bundles"] {
        for vector in read_json::<Vec<Value>>(&format!("{set}/index.json")) {
            let arguments = texts(vector["arguments"].as_array().unwrap());
            let ran = in_folder(set, &[&["verify", "--json"], &arguments[..]].concat());
            let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{vector}: {ran:?}"));
            let all = |member| texts(report["findings"].as_array().unwrap().iter().map(|finding| &finding[member]));
            let kinds = BTreeSet::from_iter(all("kind"));
            let has_ids = set != "synthetic" || ids[&arguments.join(" ")].iter().all(|id| all("id").contains(&&**id));
            if report["verdict"] != vector["verdict"]
                || kinds != BTreeSet::from_iter(texts(vector["findings"].as_array().unwrap()))
                || !has_ids
            {
                wrong.push(format!("{vector}\n  gives {} {kinds:?} {:?}", report["verdict"], all("id")));
            }
            checks += 1;
        }
    }
    assert!(checks > 100 && wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_log_that_format_version_1_recorded_still_verifies_and_reads_the_same() {
    let signed = ["store", "--server-key", "server.pub", "--checkpoint", "checkpoint"];
    in_folder("recorded", &["verify", "host"]).success();
    in_folder("recorded", &[&["verify"], &signed[..]].concat()).success();
    let shown =
        Events::parse(&in_folder("recorded", &[&["show", "host", "--format", "json"], &signed[..]].concat()).success());
    let expected = Events::parse(&std::fs::read_to_string(vectors().join("recorded/events.jsonl")).unwrap());
    let first_run = serde_json::json!({"run": 1});
    assert_eq!(shown.like(&first_run).len(), expected.like(&first_run).len());
    assert_eq!(shown.like(&serde_json::json!({"event": "write", "comm": "dd", "fd": 1})).len(), 12_000);
    expected.iter().for_each(|event| _ = shown.one(event));
}

#[test]
fn the_test_values_of_the_specification_are_right() {
    let specification = std::fs::read_to_string(vectors().join("../../docs/format.md")).unwrap();
    let (keys, run_key) = (
        epoch_keys(&EpochSeed([7; 32]), Epoch { opening: [2; 32], lane: 3, number: 5 }, 8),
        RunKey::new(&RunSecret([1; 32]), &[2; 32]),
    );
    let record: Vec<u8> = (0..60).collect();
    let numbers = [keys[0].x, keys[0].pad, keys[33].x, keys[33].pad, keys[0].tag(&record, 52)]
        .map(|number| format!("{number:#018x}"));
    let secrets =
        [run_key.head_key().0, run_key.link_ratchet(1_767_225_600_000).key().0, run_key.announcement_key(0, 5).0]
            .map(hex::encode);
    let absent: Vec<_> = numbers.iter().chain(&secrets).filter(|value| !specification.contains(*value)).collect();
    assert!(absent.is_empty(), "{absent:?}");
}

#[test]
fn keys_and_wrapped_secrets_pass_between_winseal_and_age() {
    let scratch = Scratch::default();
    let theirs = scratch.shell("age-keygen -o theirs.key; age-keygen -y theirs.key").success();
    assert_eq!(scratch.shell("age-keygen -y auditor.key").success(), scratch.auditor);
    assert_eq!(
        scratch.shell(&format!("echo hello | age -r {} | age -d -i auditor.key", scratch.auditor)).success(),
        "hello"
    );
    scratch.record(&["--auditor", &theirs], "true").success();
    scratch.run(&["verify", "log", "--key", "theirs.key"]).success();

    let header = winseal::files::segment_file::read_header(&scratch.log("log").segments()[0]).unwrap().unwrap();
    scratch.write("secret.age", &header.opening.wrapped_secret);
    scratch
        .shell("age -d -i theirs.key -o secret secret.age; age -r $(age-keygen -y auditor.key) -o again.age secret")
        .success();
    let ours = read_identities(&[scratch.path("auditor.key")]).unwrap();
    let secret: RunSecret = ours.unwrap(&header.opening.wrapped_secret).unwrap();
    assert_eq!(std::fs::read(scratch.path("secret")).unwrap(), secret.0);
    assert_eq!(ours.unwrap(&std::fs::read(scratch.path("again.age")).unwrap()), Some(secret));
}

#[test]
fn a_forged_run_is_shown_only_on_request_and_one_that_nothing_links_to_is_marked() {
    let marks = |folder: &str, run: u64, more: &[&str]| -> BTreeSet<bool> {
        let ran = in_folder("synthetic", &[&["show", folder, "--all", "--format", "json"], more].concat());
        assert_eq!(ran.status, Some(1), "{ran:?}");
        let events = Events::parse(&ran.stdout).like(&serde_json::json!({"run": run}));
        events.iter().map(|event| event["verified"] != false).collect()
    };
    assert_eq!(marks("wrong-link", 1, &[]), [true].into());
    assert_eq!(marks("wrong-link", 2, &[]), [].into());
    assert_eq!(marks("wrong-link", 2, &["--unverified"]), [false].into());
    assert_eq!(marks("middle-run-removed", 1, &[]), [true].into());
    assert_eq!(marks("middle-run-removed", 3, &[]), [false].into());
    assert_eq!(marks("three-lanes", 1, &["--chain", &"0".repeat(64)]), [false].into());
}
