//! `winseal receive` behind a real sshd, and agreement with OpenSSH about its files.

use std::fs::File;

use serde_json::json;
use winseal_tests::{Agent, Scratch, Server, Sshd, built, wait_until, words};

use super::{assert_the_server_has_the_same_bytes, flood, history};

pub fn ssh(port: u16) -> String {
    format!(
        "ssh -F none -i agent.key -o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=yes -o UpdateHostKeys=no \
         -o GlobalKnownHostsFile=/dev/null -o UserKnownHostsFile=known_hosts -p {port}"
    )
}

/// What an agent says if it cannot ship, or `None` once it has.
fn complaint(scratch: &Scratch, options: &[String]) -> Option<String> {
    std::fs::remove_file(scratch.path("log/shipped")).ok();
    scratch.fake_segment(0, 100);
    let (mut shipper, _pins) = scratch.shipper(&words(options, &[]));
    wait_until("the agent has tried", || shipper.has_ended() || shipper.messages().contains("cannot ship"));
    (!scratch.path("log/shipped").exists()).then(|| shipper.messages())
}

#[test]
fn a_forced_command_takes_the_log_and_nothing_else_until_its_key_is_removed() {
    let scratch = Scratch::default();
    let sshd = Sshd::start(&scratch, "");
    let mut agent = Agent::start(&scratch, &words(&sshd.agent_options(), &[]));
    agent.wait_for_message("shipping to");
    agent.run(|| drop(File::create("evidence")));
    let asked = scratch.shell(&format!(
        "{} root@127.0.0.1 'touch {}' < /dev/null | tr -cd '[:print:]'",
        ssh(sshd.port),
        scratch.text("ran")
    ));
    assert!(asked.stdout.contains("winseal") && !scratch.path("ran").exists(), "{asked:?}");

    let line = scratch.read("authorized_keys");
    scratch.write("authorized_keys", "");
    agent.wait_for_message("does not accept this SSH key");
    scratch.write("authorized_keys", line);
    agent.stop();
    assert_the_server_has_the_same_bytes(&scratch);
    let store = scratch.log("store");
    store.verify(&["--server-key", "store/server.key.pub"]).is("intact", &[]);
    assert!(store.events().one(&json!({"event": "openat", "path": scratch.text("evidence")}))["received"].is_string());
}

#[test]
fn a_forced_command_that_fails_is_quoted() {
    let scratch = Scratch::default();
    let sshd = Sshd::start(&scratch, "");
    scratch.write("store", "a file");
    assert!(complaint(&scratch, &sshd.agent_options()).unwrap().contains("cannot create the folder"));
}

#[test]
fn known_hosts_gets_the_verdict_of_openssh() {
    let scratch = Scratch::default();
    let setup = "for name in other ca second; do ssh-keygen -q -t ed25519 -N '' -C '' -f $name; done
        ssh-keygen -q -t ecdsa -N '' -C '' -f ecdsa; ssh-keygen -q -s ca -I test -h -n 127.0.0.1 second.pub";
    scratch.shell(setup).success();
    let root = scratch.root().display();
    let sshd = Sshd::start(&scratch, &format!("HostKey {root}/ecdsa"));
    let [key, other, ca, ecdsa] =
        ["host", "other", "ca", "ecdsa"].map(|name| scratch.read(&format!("{name}.pub")).trim().to_owned());
    let certified = Scratch::default();
    let with_certificate =
        Sshd::start(&certified, &format!("HostKey {root}/second\nHostCertificate {root}/second-cert.pub"));
    certified.write("authorized_keys", scratch.read("authorized_keys"));

    let mut verdicts = Vec::new();
    let mut compare = |server: &Sshd, template: &str, hashed: bool| {
        scratch.write("known_hosts", template.replace("HOST", &format!("[127.0.0.1]:{}", server.port)) + "\n");
        if hashed {
            scratch.shell("ssh-keygen -q -H -f known_hosts && grep -q '^|1|' known_hosts").success();
        }
        let theirs = scratch.shell(&format!("{} root@127.0.0.1 < /dev/null | tr -cd '[:print:]'", ssh(server.port)));
        let ours = complaint(&scratch, &server.agent_options());
        assert_eq!(ours.is_none(), theirs.stdout.contains("winseal"), "{template}\nours: {ours:?}\ntheirs: {theirs:?}");
        verdicts.push(ours.is_none());
    };
    compare(&sshd, &format!("HOST {key}"), true);
    compare(&sshd, &format!("HOST {other}"), true);
    for template in [
        format!("HOST {key}"),
        format!("127.0.0.1 {key}"),
        format!("[127.0.0.1]:1 {key}"),
        format!("a.example,HOST,b.example {key} a comment"),
        format!("[127.0.?.*]:* {key}"),
        format!("*,!HOST,!127.* {key}"),
        format!("  HOST\t{}\t", key.replace(' ', "\t")),
        format!("HOST {other}\nHOST {key}"),
        format!("HOST {key}\nHOST {other}"),
        format!("HOST {other}\n127.0.0.1 {key}"),
        format!("HOST ssh-ed25519 broken\nHOST {key}"),
        format!("HOST {key}\n@revoked * {key}"),
        format!("@revoked HOST {other}\nHOST {key}"),
        format!("@cert-authority HOST {key}"),
        // The server has an Ed25519 key too, which a client would prefer.
        format!("HOST {ecdsa}"),
        String::new(),
    ] {
        compare(&sshd, &template, false);
    }
    for template in [
        format!("@cert-authority HOST {ca}"),
        format!("@cert-authority * {other}"),
        format!("@cert-authority * {ca}\n@revoked * {ca}"),
    ] {
        compare(&with_certificate, &template, false);
    }
    assert!(
        verdicts[16] && verdicts[18] && verdicts.iter().filter(|accepted| !**accepted).count() >= 8,
        "{verdicts:?}"
    );

    scratch.shell("rm known_hosts; mkdir known_hosts").success();
    assert_eq!(scratch.shell(&format!("{} root@127.0.0.1", ssh(sshd.port))).status, Some(255));
    assert!(complaint(&scratch, &sshd.agent_options()).unwrap().contains("cannot read known_hosts"));
}

#[test]
fn keys_load_however_they_were_saved_or_say_why_not() {
    let scratch = Scratch::default();
    let sshd = Sshd::start(&scratch, "");
    let key = scratch.read("agent.key");
    let each_line =
        |before: &str, after: &str| key.lines().map(|line| format!("{before}{line}{after}\n")).collect::<String>();
    for saved in [
        each_line("", "\r"),
        key.trim_end().to_owned(),
        format!("\u{feff}{key}"),
        each_line("    ", ""),
        each_line("", " \t"),
    ] {
        scratch.write("agent.key", &saved);
        assert_eq!(complaint(&scratch, &sshd.agent_options()), None, "{saved:?}");
    }
    for kind in ["rsa", "rsa -m PEM", "ecdsa"] {
        scratch.shell(&format!("rm -f agent.key*; ssh-keygen -q -t {kind} -N '' -f agent.key")).success();
        Sshd::authorize(&scratch, &scratch.read("agent.key.pub"));
        assert_eq!(complaint(&scratch, &sshd.agent_options()), None, "{kind}");
    }
    scratch.shell("ssh-keygen -q -p -N secret -f agent.key").success();
    assert!(complaint(&scratch, &sshd.agent_options()).unwrap().contains("has a passphrase"));
}

#[test]
fn a_hundred_mebibytes_pass_a_rekey_limit_on_either_side_in_one_connection() {
    for (on_server, on_agent) in [("RekeyLimit 1M", "1GiB"), ("", "1MiB")] {
        let scratch = Scratch::default();
        let sshd = Sshd::start(&scratch, &format!("LogLevel DEBUG1\n{on_server}"));
        scratch.fake_segment(0, 100 << 20);
        scratch.ship(&words(&sshd.agent_options(), &["--rekey-limit", on_agent]));
        assert_the_server_has_the_same_bytes(&scratch);
        assert_eq!(history(&scratch).matches("connected from").count(), 1);
        let rekeys = sshd.service.messages().matches("SSH2_MSG_NEWKEYS received").count();
        assert!(rekeys > 20, "only {rekeys} rekeys with {on_server:?} and {on_agent}");
    }
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    scratch.fake_segment(0, 100 << 20);
    scratch.ship(&words(&server.agent_options(), &["--rekey-limit", "1MiB"]));
    assert_the_server_has_the_same_bytes(&scratch);
    assert_eq!(history(&scratch).matches("connected from").count(), 1);
}

#[test]
fn a_thousand_acknowledgements_during_one_blocked_write_freeze_nothing() {
    let scratch = Scratch::default();
    let sshd = Sshd::start(&scratch, "");
    let wrapper = format!("command=\"{} {} ", built("chatter").display(), scratch.text("stall"));
    scratch.write("authorized_keys", scratch.read("authorized_keys").replace("command=\"", &wrapper));
    let mut agent = Agent::start(&scratch, &words(&sshd.agent_options(), &[]));
    agent.wait_for_message("shipping to");
    scratch.write("stall", "");
    // Several times the window of SSH.
    while scratch.log("log").bytes() < 8 << 20 {
        agent.run(flood(200_000));
    }
    assert!(scratch.log("store").bytes() < 1 << 20);
    std::fs::remove_file(scratch.path("stall")).unwrap();
    agent.stop();
    assert_the_server_has_the_same_bytes(&scratch);
    assert!(scratch.path("stall.done").exists());
    assert_eq!(history(&scratch).matches("connected from").count(), 1);
}
