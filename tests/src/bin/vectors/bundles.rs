//! Vectors that are bundles, to be checked with the recipient's key.

use std::path::Path;

use serde_json::json;
use winseal_format::manifest::Cursor;
use winseal_tests::case::{Case, PERIOD, SIGNED};
use winseal_tests::forge::Unbundled;
use winseal_tests::tsa;

const CHECKED: &str = "--server-key server.pub --tsa-cert authority.pem";

pub fn write(root: &Path) {
    let (case, mut index) = (Case::default(), Vec::new());
    let authority = tsa::start(&case.scratch, "authority", tsa::RSA, "");
    drop(tsa::start(&case.scratch, "other", tsa::RSA, ""));
    case.witness(&["--tsa", &authority.url()]).success();
    case.export(&[&PERIOD[..], &SIGNED, &["--checkpoint", "seen"]].concat()).success();
    let (sound, outsider) = (case.unbundle(), case.keys("outsider.key"));
    for (from, to) in [
        ("outsider.key", "recipient.key"),
        ("host.pub", "server.pub"),
        ("authorized_keys", "other-server.pub"),
        ("authority/root.pem", "authority.pem"),
        ("other/root.pem", "other-authority.pem"),
        ("case.wsb", "sound.wsb"),
    ] {
        std::fs::copy(case.scratch.path(from), root.join(to)).unwrap();
    }

    let mut expect = |arguments: &str, verdict: &str, findings: &[&str]| {
        let arguments: Vec<&str> = arguments.split(' ').collect();
        index.push(format!("  {}", json!({"arguments": arguments, "verdict": verdict, "findings": findings})));
    };
    expect(&format!("sound.wsb {CHECKED}"), "intact", &[]);
    expect("sound.wsb --server-key server.pub", "intact", &[]);
    expect("sound.wsb", "incomplete", &["unsigned"]);
    expect("sound.wsb --server-key other-server.pub", "incomplete", &["bad_manifest"]);
    expect("sound.wsb --server-key server.pub --tsa-cert other-authority.pem", "incomplete", &["bad_timestamp"]);
    expect(&format!("sound.wsb {CHECKED} --since 2026-01-01"), "incomplete", &["withheld"]);

    let mut changed = |name: &str, change: &dyn Fn(&mut Unbundled), verdict: &str, findings: &[&str]| {
        let mut bundle = sound.clone();
        change(&mut bundle);
        std::fs::write(root.join(format!("{name}.wsb")), bundle.encode()).unwrap();
        expect(&format!("{name}.wsb {CHECKED}"), verdict, findings);
    };
    let (first, last, manifest) = (["-00000002.wseg"], ["-00000003.wseg"], ["web-1", ".wman"]);
    changed("first-segment-withheld", &|it| it.remove(&first), "tampered", &["missing", "unclosed", "withheld"]);
    changed("last-segment-withheld", &|it| it.remove(&last), "tampered", &["unclosed", "withheld"]);
    changed("host-withheld", &|it| it.remove(&["web-1"]), "tampered", &["rolled_back", "vanished"]);
    changed("segment-cut", &|it| _ = it.bytes(&last).pop(), "tampered", &["altered", "unclosed", "withheld"]);
    changed("period-overstated", &|it| it.contents.until = None, "tampered", &["missing_run", "unclosed", "withheld"]);
    changed("no-store-manifest", &|it| it.remove(&["0/manifest"]), "tampered", &["bad_manifest", "rolled_back"]);
    let add_a_copy = |bundle: &mut Unbundled| {
        let (name, bytes) = bundle.members[bundle.find(&last)[0]].clone();
        bundle.members.push((name.replace(".wseg", ".1.wseg"), bytes));
    };
    changed("segment-added", &add_a_copy, "tampered", &["altered"]);
    let cut_the_last_record = |bundle: &mut Unbundled| {
        let (part, mut ends) = (bundle.bytes(&manifest), Vec::new());
        Cursor::start_of(0).read(part, |cursor, _, _| ends.push(cursor.mark.offset));
        part.truncate(ends[ends.len() - 2] as usize);
    };
    changed("manifest-cut-below-a-timestamp", &cut_the_last_record, "tampered", &["rolled_back"]);
    let swap_the_keys = |bundle: &mut Unbundled| {
        let mut enclosure = bundle.enclosure(&outsider);
        let swapped: Vec<String> = enclosure.keys.values().rev().cloned().collect();
        enclosure.keys.values_mut().zip(swapped).for_each(|(key, other)| *key = other);
        bundle.enclose(&enclosure);
    };
    changed("keys-swapped", &swap_the_keys, "incomplete", &["unreadable"]);
    changed("checkpoint-changed", &|it| it.bytes(&[".checkpoint"]).push(b'\n'), "incomplete", &["bad_timestamp"]);
    std::fs::write(root.join("index.json"), format!("[\n{}\n]\n", index.join(",\n"))).unwrap();
}
