//! Runs the `sh` blocks of the guides. The package tests cover installing, which is in a `console` block.

use std::process::Command;

use winseal_tests::{Scratch, Server, binary, free_port, run, tsa, wait_until, words};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");
const AUDIT: &str = include_str!("../../docs/audit.md");

/// Stops the tutorial's server even if a step fails.
const PRELUDE: &str = "PATH=${WINSEAL%/*}:$PATH\ntrap 'kill $(jobs -p) 2> /dev/null || true; wait' EXIT\n";

#[test]
fn the_tutorial_gives_the_verdicts_that_it_shows() {
    let scratch = Scratch::default();
    let printed = follow(&scratch, &blocks(TUTORIAL, "sh").replace(":2222", &format!(":{}", free_port())));
    let shown = blocks(TUTORIAL, "text");
    assert_eq!(outcomes(&shown), ["intact", "tampered", "exit status 1"]);
    assert_eq!(outcomes(&printed), outcomes(&shown), "{printed}");
    for words in [" cp[", " rm[", "are damaged"] {
        assert!(printed.contains(words), "expected {words:?} in {printed}");
    }
}

#[test]
fn an_audit_goes_from_the_request_to_the_outsiders_verdict() {
    let scratch = Scratch::default();
    scratch.write("reading_keys", scratch.run(&["keygen", "--ssh", "--out", "reading_key"]).success());
    let server = Server::start_with(&scratch, &["--reading-keys", "reading_keys"]);
    let authority = tsa::start(&scratch, "authority", tsa::RSA, "");
    scratch.shell("cp host.key host_key; cp host.pub host_key.pub; cp authority/root.pem tsa.pem").success();
    let since = jiff::Timestamp::now().to_string();
    let options = server.agent_options();
    scratch.record(&words(&options, &[]), "cp /etc/passwd loot").success();
    let until = jiff::Timestamp::now().to_string();
    scratch.record(&words(&options, &[]), "cp /etc/passwd later").success();
    wait_until("the agent has left", || crate::ship::history(&scratch).matches("disconnected").count() == 2);

    let places = [
        ("logs.example.com:2222", format!("127.0.0.1:{}", server.port)),
        ("https://tsa.example.com", authority.url()),
        ("/srv/winseal", "store".to_owned()),
        ("2026-03-01", since),
        ("2026-03-08", until),
    ];
    let script = places.iter().fold(blocks(AUDIT, "sh"), |script, (shown, real)| script.replace(shown, real));
    let printed = follow(&scratch, &script);
    let shown = blocks(AUDIT, "text");
    assert!(shown.lines().all(|line| printed.lines().any(|printed| printed == line)), "{printed}");
    assert_eq!(outcomes(&printed), ["intact"]);
    assert!(
        printed.contains("/etc/passwd") && printed.contains("/loot") && !printed.contains("passwd later"),
        "{printed}"
    );
    assert!(scratch.read("case-1142.html").contains("web-1"));
}

/// Returns what the script printed. Every step that does not print its exit status must exit 0.
fn follow(scratch: &Scratch, script: &str) -> String {
    let mut bash = Command::new("bash");
    bash.args(["-ec", &format!("{PRELUDE}{script}")]).current_dir(scratch.root());
    run(bash.env("WINSEAL", binary()).env("WINSEAL_DRAIN_TIMEOUT", "170s")).success()
}

/// The page's code blocks in that language, joined.
fn blocks(page: &str, language: &str) -> String {
    let opening = format!("```{language}\n");
    page.split(opening.as_str()).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// The verdicts and exit statuses in some output, without the counts, which vary.
fn outcomes(output: &str) -> Vec<&str> {
    let lines = output.lines().filter(|line| line.contains(" records verified, ") || line.starts_with("exit status "));
    lines.map(|line| line.split_once(':').map_or(line, |(verdict, _)| verdict)).collect()
}
