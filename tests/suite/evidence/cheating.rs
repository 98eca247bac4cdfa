//! An exporter has the auditor's key and the store, and may rewrite a bundle in any way.

use serde_json::json;
use winseal::events::read::Inquiry;
use winseal::files::age_keys::{parse_recipient, wrap};
use winseal::files::timestamps::read_authorities;
use winseal::kernel::secret::random;
use winseal::places::Places;
use winseal::places::bundle::Bundle;
use winseal::ssh::manifest_key::read_server_keys;
use winseal_format::manifest::Cursor;
use winseal_format::opening::Opening;
use winseal_format::secret::SegmentKey;
use winseal_format::segment::SegmentHeader;
use winseal_format::sha256;
use winseal_tests::case::{Case, PERIOD, SIGNED};
use winseal_tests::forge::{Author, Unbundled};
use winseal_tests::tsa;
use winseal_verify::finding::Verdict;
use winseal_verify::request::Request;
use winseal_verify::timestamps::Timestamps;

type Members = Vec<(String, Vec<u8>)>;

/// With a timestamp, in `case.wsb`.
fn stamped_case() -> Case {
    let case = Case::default();
    let authority = tsa::start(&case.scratch, "tsa", tsa::RSA, "");
    case.witness(&["--tsa", &authority.url()]).success();
    case.export(&[&PERIOD[..], &SIGNED, &["--checkpoint", "seen"]].concat()).success();
    case
}

/// As `verify` does, without a process for each try. `None` if nothing could be checked.
fn verdict_on(case: &Case, file: &[u8]) -> Option<Verdict> {
    case.scratch.write("changed.wsb", file);
    let (bundle, mut places) = (Bundle::open(&case.scratch.path("changed.wsb")).ok()?, Places::default());
    let (stamps, authorities) =
        (bundle.timestamps().ok()?, read_authorities(&[case.scratch.path("tsa/root.pem")]).unwrap());
    let mut request = Request {
        paths: vec![bundle.root.clone()],
        identities: case.keys("outsider.key"),
        server_keys: read_server_keys([case.scratch.text("host.pub")]).unwrap(),
        timestamps: Timestamps::check(&stamps, &authorities, |_| true),
        ..Request::default()
    };
    winseal_verify::bundle::open(&mut request, &bundle.contents, &bundle.enclosure().ok()?).ok()?;
    places.add(bundle.root.clone(), std::sync::Arc::new(bundle));
    Some(Inquiry { request, places: places.into() }.verify(None).ok()?.verdict)
}

#[test]
fn no_flipped_bit_and_no_cut_anywhere_in_the_file_passes() {
    let case = stamped_case();
    let (file, mut random) = (std::fs::read(case.scratch.path("case.wsb")).unwrap(), fastrand::Rng::with_seed(19));
    assert_eq!(verdict_on(&case, &file), Some(Verdict::Intact));
    for position in 0..file.len() {
        let mut flipped = file.clone();
        flipped[position] ^= 1 << random.u8(..8);
        assert!(matches!(verdict_on(&case, &flipped), None | Some(Verdict::Tampered)), "byte {position}");
    }
    for len in (0..file.len()).step_by(7) {
        assert_eq!(verdict_on(&case, &file[..len]), None, "{len} bytes");
    }
    assert_eq!(verdict_on(&case, &[&file[..], b"\n"].concat()), None);
}

#[test]
fn no_signed_member_can_be_flipped_cut_dropped_or_swapped_behind_a_sound_envelope() {
    let case = stamped_case();
    let (sound, mut random) = (case.unbundle(), fastrand::Rng::with_seed(20));
    let signed = [".wseg", ".wman", ".checkpoint"].map(|kind| sound.find(&[kind])).concat();
    assert_eq!(signed.len(), 5);
    let shows = |what: String, change: &mut dyn FnMut(&mut Members)| {
        let mut bundle = sound.clone();
        change(&mut bundle.members);
        assert_ne!(verdict_on(&case, &bundle.encode()), Some(Verdict::Intact), "{what}");
    };
    for &member in &signed {
        let (name, len) = (&sound.members[member].0, sound.members[member].1.len());
        shows(format!("{name} dropped"), &mut |members| drop(members.remove(member)));
        for position in (0..len).step_by(5) {
            shows(format!("{name}, byte {position}"), &mut |members| {
                members[member].1[position] ^= 1 << random.u8(..8)
            });
            shows(format!("{name}, cut to {position}"), &mut |members| members[member].1.truncate(position));
        }
        for other in (0..sound.members.len()).filter(|other| *other != member) {
            shows(format!("{name} and {} swapped", sound.members[other].0), &mut |members| {
                (members[member].1, members[other].1) =
                    (sound.members[other].1.clone(), sound.members[member].1.clone());
            });
        }
    }
}

/// Puts the second run's segments 2 and 3 in, as the exporter has them now, with their keys.
fn reencrypt(case: &Case, bundle: &mut Unbundled) {
    let (run, mut enclosure) = (&case.runs[1].run, bundle.enclosure(&case.keys("outsider.key")));
    for segment in &run.segments[2..4] {
        let key = SegmentKey(random());
        let header = segment.header(&run.opening, wrap(&key, &[case.auditor()]));
        *bundle.bytes(&[&header.file_name()]) = segment.encode(&header, &key);
        let file_key = case.keys("auditor.key").key_of(&header.wrapped_key).unwrap();
        enclosure.keys.insert(hex::encode(sha256(&header.wrapped_key)), hex::encode(file_key));
    }
    bundle.enclose(&enclosure);
}

#[test]
fn a_record_that_the_exporter_seals_anew_is_tampering_and_is_not_shown() {
    let mut case = Case::default();
    case.export(&PERIOD).success();
    let (mut bundle, key) = (case.unbundle(), case.runs[1].key(20));
    let record = case.runs[1].run.record(20);
    record.body[0] ^= 1;
    record.seal(key);
    reencrypt(&case, &mut bundle);
    case.scratch.write("case.wsb", bundle.encode());
    case.verify(&SIGNED).is("tampered", &["altered"]);
    assert!(case.scratch.log("case.wsb").with_key("outsider.key").search(&SIGNED).is_empty());

    // In a folder of its own, which no manifest covers.
    case.export(&PERIOD).success();
    let mut both = case.unbundle();
    both.members.extend(
        bundle
            .find(&[".wseg"])
            .iter()
            .map(|at| (bundle.members[*at].0.replace("web-1", "x"), bundle.members[*at].1.clone())),
    );
    case.scratch.write("case.wsb", both.encode());
    assert_ne!(case.verify(&SIGNED)["verdict"], "intact");
    let shown = case.scratch.log("case.wsb").with_key("outsider.key").search(&SIGNED);
    assert!(shown.iter().all(|event| event["verified"] == false));
}

#[test]
fn a_run_cannot_be_left_out_and_an_end_that_is_cut_back_is_named_as_the_exporters_word() {
    let case = Case::default();
    case.export(&["--host", "web-1", SIGNED[0], SIGNED[1]]).success();
    let (sound, names) = (case.unbundle(), case.runs.each_ref().map(|author| author.run.opening.name()));
    for (name, with_opening) in names.iter().flat_map(|name| [(name, true), (name, false)]) {
        let mut bundle = sound.clone();
        bundle.remove(&[name, if with_opening { "" } else { ".wseg" }]);
        case.scratch.write("case.wsb", bundle.encode());
        case.verify(&SIGNED).is("tampered", &["withheld"]);
    }

    case.witness(&[]).success();
    let (mut bundle, mut end) = (sound.clone(), 0);
    bundle.remove(&[&names[2]]);
    let manifest = bundle.bytes(&["web-1", ".wman"]);
    Cursor::start_of(0).read(manifest, |cursor, _, entry| {
        end = if format!("{entry:?}").contains(&names[1]) { cursor.mark.offset } else { end };
    });
    manifest.truncate(end as usize);
    case.scratch.write("case.wsb", bundle.encode());
    let report = case.verify(&SIGNED).is("intact", &[]);
    assert!(report["bundle"]["to"].as_str().unwrap().starts_with("2026-01-01T02:00"));
    let is_named = |ground: &serde_json::Value| {
        ground["on"] == "exporter" && ground["what"].to_string().contains("nothing of web-1 after")
    };
    assert!(report["rests_on"].as_array().unwrap().iter().any(is_named));
    case.verify(&[&SIGNED[..], &["--checkpoint", "seen"]].concat()).is("tampered", &["rolled_back"]);
}

#[test]
fn a_made_up_run_excuses_no_other_and_names_no_host() {
    let case = Case::default();
    case.export(&[
        "--host",
        "web-1",
        "--since",
        "2026-01-01T00:00:01Z",
        "--until",
        "2026-01-01T09:00:00Z",
        SIGNED[0],
        SIGNED[1],
    ])
    .success();
    let (sound, [first, second, third]) = (case.unbundle(), case.runs.each_ref().map(|author| &author.run.opening));
    let with = |dropped: &[&Opening], name: &str, bytes: Vec<u8>| {
        let mut bundle = sound.clone();
        dropped.iter().for_each(|run| bundle.remove(&[&run.name(), ".wseg"]));
        bundle.members.push((format!("0/x/{name}"), bytes));
        bundle
    };
    let verify = |bundle: Unbundled| {
        case.scratch.write("case.wsb", bundle.encode());
        case.verify(&SIGNED)
    };
    // It looks like an aborted start, and says that the runs before it ended long ago.
    let sibling = SegmentHeader::of_opening(&Opening { link_time: 1, ..third.clone() });
    verify(with(&[first, second], "a.wseg", [sibling.encode(), vec![0]].concat()))
        .is("tampered", &["withheld", "unsigned"]);

    let later = Opening { host: "db-9".to_owned(), ..Author::opening_after(third, third.time + 86_400_000) };
    verify(with(&[], "a.wopen", SegmentHeader::of_opening(&later).encode())).is("tampered", &["missing_run"]);

    // Its tags are right under a secret that the recipient can unwrap.
    let outsider = parse_recipient(&case.outsider).unwrap();
    let mut author = Author::open(Author::opening_after(third, third.time + 60_000), None, &outsider);
    let (run, key) = (&author.events(3).close().run, SegmentKey(random()));
    let header = run.segments[0].header(&run.opening, wrap(&key, &[outsider]));
    verify(with(&[], "a.wseg", run.segments[0].encode(&header, &key))).is("incomplete", &["unsigned"]);
    let shown = case.scratch.log("case.wsb").with_key("outsider.key").search(&SIGNED).like(&json!({"run": 4}));
    assert!(shown.len() == 3 && shown.iter().all(|event| event["verified"] == false));
}
