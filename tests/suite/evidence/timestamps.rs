//! Timestamps, against `openssl ts`.

use serde_json::json;
use winseal_tests::case::{Case, PERIOD, SIGNED};
use winseal_tests::forge::MadeStore;
use winseal_tests::{HttpServer, tsa};

fn with_certificate(file: &str) -> Vec<&str> {
    [&SIGNED[..], &["--timestamps", "seen.timestamps", "--tsa-cert", file]].concat()
}

#[test]
fn each_new_checkpoint_gets_a_timestamp_that_openssl_and_verify_accept() {
    for (kind, settings) in [(tsa::RSA, ""), (tsa::ELLIPTIC, "clock_precision_digits = 6\nsigner_digest = sha384")] {
        let mut case = Case::default();
        let authority = tsa::start(&case.scratch, "tsa", kind, settings);
        let options = ["--tsa", &authority.url(), "--tsa-cert", "tsa/root.pem"].map(str::to_owned);
        let look = |case: &Case| {
            assert!(case.witness(&options.each_ref().map(String::as_str)).success().contains("has a timestamp of"))
        };
        (0..2).for_each(|_| look(&case));
        assert_eq!(authority.heads().len(), 1, "nothing has changed");
        case.grow();
        let stamped = case.scratch.log("store").verify(&with_certificate("tsa/root.pem")).is("intact", &[]);
        let host = &stamped["hosts"][1];
        assert_eq!(
            json!([host["timestamp"]["segments"], host["segments"], host["timestamp"]["authority"]]),
            json!([8, 9, "CN=tsa"])
        );
        look(&case);
        let script = "for reply in seen.timestamps/*.tsr; do
            openssl ts -verify -in $reply -data ${reply%.tsr}.checkpoint -CAfile tsa/root.pem; done
            openssl x509 -in tsa/tsa.pem -outform der -out own.der";
        assert_eq!(case.scratch.shell(script).success().matches("Verification: OK").count(), 2);
        let stamped = case.scratch.log("store").verify(&with_certificate("own.der")).is("intact", &[]);
        assert_eq!(stamped["hosts"][1]["timestamp"]["segments"], 9);
    }
}

#[test]
fn history_that_is_rewritten_with_the_servers_key_shows_against_a_timestamp_alone() {
    let case = Case::default();
    let authority = tsa::start(&case.scratch, "tsa", tsa::RSA, "");
    case.witness(&["--tsa", &authority.url()]).success();
    case.export(&[&PERIOD[..], &with_certificate("tsa/root.pem")].concat()).success();
    let report = case.verify(&[&SIGNED[..], &["--tsa-cert", "tsa/root.pem"]].concat()).is("intact", &[]);
    assert_eq!(report["rests_on"][1]["on"], "timestamp");
    assert!(case.verify(&SIGNED)["not_checked"].to_string().contains("--tsa-cert"));

    case.scratch.shell("rm -r store seen").success();
    MadeStore::open(&case.scratch.path("store"), &case.scratch.path("host.key"), &case.auditor())
        .send(&[&case.runs[0].run]);
    case.scratch.log("store").verify(&SIGNED).is("intact", &[]);
    case.scratch.log("store").verify(&with_certificate("tsa/root.pem")).is("tampered", &["rolled_back"]);
    assert_eq!(case.witness(&[]).status, Some(1), "the timestamp stands in for a checkpoint that was removed");
}

#[test]
fn an_answer_that_proves_nothing_is_not_kept_and_not_believed() {
    let mut case = Case::default();
    let (authority, other) =
        (tsa::start(&case.scratch, "tsa", tsa::RSA, ""), tsa::start(&case.scratch, "other", tsa::RSA, ""));
    case.witness(&["--tsa", &authority.url()]).success();
    let earlier = std::fs::read(case.scratch.path("tsa/reply")).unwrap();
    case.grow();
    let (replay, strict) = (earlier.clone(), tsa::start(&case.scratch, "strict", tsa::RSA, "digests = sha512"));
    for (server, words) in [
        (other, "does not vouch for its signer, CN=other"),
        (strict, "refused to give one"),
        (HttpServer::start(move |_, _| (200, replay.clone())), "for other bytes"),
        (HttpServer::start(|_, _| (200, b"<html>".to_vec())), "not an answer in the form of RFC 3161"),
        (HttpServer::start(|_, _| (503, Vec::new())), "503"),
    ] {
        let ran = case.witness(&["--tsa", &server.url(), "--tsa-cert", "tsa/root.pem"]);
        assert!(ran.status == Some(3) && ran.stderr.contains(words) && ran.stdout.contains("is saved"), "{ran:#?}");
    }
    let reply = case.scratch.shell("ls seen.timestamps/*.tsr").success();
    assert_eq!(reply.lines().count(), 1);

    let store = case.scratch.log("store");
    store.verify(&with_certificate("other/root.pem")).is("incomplete", &["bad_timestamp"]);
    store.run("verify", &with_certificate("host.pub")).refusal(&["host.pub", "not an X.509 certificate"]);
    store.run("verify", &[&SIGNED[..], &["--tsa-cert", "tsa/root.pem"]].concat()).refusal(&["no timestamp"]);
    // An earlier year in the first time that it has, which is the one that it states.
    let year = earlier.windows(4).position(|bytes| bytes == b"\x18\x0f20").unwrap() + 4;
    for position in [year, earlier.len() - 1] {
        let mut changed = earlier.clone();
        changed[position] ^= 2;
        case.scratch.write(&reply, changed);
        store.verify(&with_certificate("tsa/root.pem")).is("incomplete", &["bad_timestamp"]);
    }
}
