//! `winseal archive`, against a real S3 server.

use std::fs::File;

use serde_json::json;
use winseal_tests::{Agent, S3, Scratch, Server, run, wait_until, words};

use super::{SIGNED, history, ship_a_long_run};

#[test]
fn a_store_goes_to_a_locked_bucket_and_comes_back_whole_after_it_was_pruned() {
    let scratch = Scratch::default();
    let (server, s3) = (Server::start(&scratch), S3::start(&scratch));
    assert!(s3.request("PUT", "locked", &["x-amz-bucket-object-lock-enabled: true"]).contains("200 OK"));
    assert!(s3.request("PUT", "plain", &[]).contains("200 OK"));
    let upload = |options: &[&str]| s3.archive(&scratch, &[&["--dir", "store", "--to"], options].concat());
    let locked = ["s3://locked/site/a", "--retain", "2d", "--lock-mode", "compliance"];
    ship_a_long_run(&scratch, &server);
    wait_until("the agent has left", || history(&scratch).contains("disconnected"));
    upload(&locked).success();
    assert!(upload(&locked).success().starts_with("archived 0 files"));

    let path = scratch.log("store").segments().remove(0);
    let key = format!("locked/site/a/{}", path.strip_prefix(scratch.path("store")).unwrap().display());
    let headers = s3.request("GET", &key, &["Range: bytes=0-6"]).to_lowercase();
    assert!(headers.contains("x-amz-object-lock-mode: compliance"), "{headers}");
    let version = headers.split_once("x-amz-version-id: ").unwrap().1.lines().next().unwrap();
    assert!(s3.request("DELETE", &format!("{key}?versionId={version}"), &[]).contains("403 Forbidden"));

    scratch.run(&["prune", "--dir", "store", "--host-key", "host.key", "--max-size", "1"]).success();
    ship_a_long_run(&scratch, &server);
    upload(&locked).success();
    let restore = || s3.archive(&scratch, &["--from", locked[0], "--dir", "restored"]).success();
    restore();
    assert!(scratch.log("restored").contents() == scratch.log("log").contents());
    assert_eq!(
        scratch.log("restored").verify(&SIGNED).is("intact", &[])["records"],
        scratch.log("log").verify(&[])["records"]
    );

    // Other bytes under a segment's name hide nothing.
    let other = scratch.log("store").segments().remove(0);
    let source =
        format!("x-amz-copy-source: locked/site/a/{}", other.strip_prefix(scratch.path("store")).unwrap().display());
    let rival = format!("{key}.{}", other.metadata().unwrap().len());
    assert!(s3.request("PUT", &rival, &[&source]).contains("200 OK"));
    assert!(s3.archive(&scratch, &["--from", locked[0], "--dir", "rivals"]).stderr.contains("a different version"));
    assert_eq!(scratch.log("rivals").segments().len(), scratch.log("restored").segments().len() + 1);
    assert!(s3.request("DELETE", &rival, &[]).contains("204"));

    // The last segment of an agent that was killed is never closed.
    let agent = Agent::start(&scratch, &words(&server.agent_options(), &[]));
    agent.run(|| drop(File::create("last-act")));
    let last_act = json!({"event": "openat", "path": scratch.text("last-act")});
    wait_until("the server has it", || {
        scratch.shell("$WINSEAL show store --key auditor.key | grep -c last-act").status == Some(0)
    });
    drop(agent);
    wait_until("the agent has left", || history(&scratch).matches("disconnected").count() == 3);
    upload(&locked[..1]).success();
    restore();
    scratch.log("restored").verify(&SIGNED).is("incomplete", &["unclosed"]);
    scratch.log("restored").surviving_events().one(&last_act);

    assert!(upload(&["s3://plain"]).stderr.contains("has no Object Lock"));
    s3.archive(&scratch, &["--from", "s3://plain", "--dir", "one", "--host", "web-?"]).success();
    assert!(scratch.log("one").contents() == scratch.log("store").contents());
    upload(&["s3://plain", "--retain", "1d"]).refusal(&["no Object Lock"]);
    upload(&["s3://absent"]).refusal(&["no bucket absent"]);
    s3.archive(&scratch, &["--from", "s3://plain/elsewhere", "--dir", "none"]).refusal(&["no archived log"]);
    let command = || s3.archive_command(&scratch, &["--dir", "store", "--to", "s3://plain/b"]);
    run(command().env_remove("AWS_SECRET_ACCESS_KEY")).refusal(&["AWS_SECRET_ACCESS_KEY is not set"]);
    run(command().env("AWS_SECRET_ACCESS_KEY", "wrong")).refusal(&["403", "credentials"]);

    scratch.shell("printf XXXX | dd of=$(ls store/web-1-*/*.wseg | head -1) bs=1 seek=3000 conv=notrunc").success();
    let changed = run(&mut command());
    assert!(changed.status == Some(1) && changed.stderr.contains("is not what the manifest lists"), "{changed:?}");
}
