//! For `cargo xtask bench evidence`: one host's hour of a large store is searched in its folder, and over slow links.

use std::time::{Duration, Instant};

use winseal::files::age_keys::parse_recipient;
use winseal_common::calls::CALLS;
use winseal_common::record::OUTCOME_BYTES;
use winseal_format::Version;
use winseal_format::opening::Opening;
use winseal_format::ratchet::Tick;
use winseal_tests::forge::{Author, Block, MadeStore};
use winseal_tests::{Proxy, Scratch, Server};

const HOSTS: usize = 500;
/// 2026-01-01T00:00:00Z.
const START: Tick = 1_767_225_600_000;
/// Of the searched host, as under `changes` in docs/sizing.md. The others seal that many in an hour.
const EVENTS_A_SECOND: usize = 290;
const HOURS: u64 = 24;
const ROUNDS: usize = 5;
const SEARCH: &str = "--key auditor.key --server-key host.pub --host node-0 --path /absent \
    --since 2026-01-01T12:30:00Z --until 2026-01-01T13:30:00Z";

fn main() {
    let scratch = Scratch::default();
    scratch.write("authorized_keys", scratch.make_ssh_keys());
    scratch.write("reading_keys", scratch.run(&["keygen", "--ssh", "--out", "reading.key"]).success());
    fill_the_store(&scratch);
    let server = Server::with_keys(&scratch, &["--reading-keys", "reading_keys"]);
    let time = |name: &str, place: &str| {
        let line = format!("show {place} {SEARCH}");
        let mut seconds = [(); ROUNDS].map(|()| {
            let began = Instant::now();
            scratch.run(&line.split(' ').collect::<Vec<_>>()).success();
            began.elapsed().as_secs_f64()
        });
        seconds.sort_by(f64::total_cmp);
        print!("  {name:<28} s {:.2} ({:.2} to {:.2})", seconds[ROUNDS / 2], seconds[0], seconds[ROUNDS - 1]);
    };
    println!("one host's hour among {HOSTS} hosts' days; median (lowest to highest) of {ROUNDS} rounds");
    time("in the folder", "store");
    for delay in [0, 50, 100] {
        let proxy = Proxy::start(server.port, Duration::from_millis(delay));
        println!();
        let place = format!("ssh://logs@127.0.0.1:{} --ssh-key reading.key --known-hosts known_hosts", proxy.port);
        time(&format!("with a round trip of {delay} ms"), &place);
        std::thread::sleep(Duration::from_secs(1));
        print!(", {:.1} MB", proxy.answered_bytes() as f64 / ROUNDS as f64 / 1e6);
    }
    println!();
}

/// Each host has one run, with a segment for each hour.
fn fill_the_store(scratch: &Scratch) {
    let auditor = parse_recipient(&scratch.auditor).unwrap();
    let store = MadeStore::open(&scratch.path("store"), &scratch.path("host.key"), &auditor);
    for number in 0..HOSTS {
        let first = Author::first_opening(&format!("node-{number}"), START);
        let opening = Opening { version: Version::Two, epoch_bits: 14, ..first };
        let mut author = Author::open(opening, None, &auditor);
        for hour in 0..HOURS {
            // Only the hours around the question need to be large.
            let seconds = if number == 0 && (11..15).contains(&hour) { 3600 } else { 1 };
            for second in 1..=seconds {
                record_a_second(&mut author, START + 1000 * (3600 * hour + 3600 * second / seconds));
            }
            _ = if hour + 1 < HOURS { author.rotate() } else { author.close() };
        }
        store.send(&[&author.run]);
    }
}

/// Random outcomes give a record about the size that it has there.
fn record_a_second(author: &mut Author, time: Tick) {
    let mut seal = |_| {
        let mut outcome = vec![0; OUTCOME_BYTES];
        fastrand::fill(&mut outcome[..20]);
        author.now = time - 1000;
        author.seal(CALLS[0].kind, 0, outcome)
    };
    let records = (0..EVENTS_A_SECOND).map(&mut seal).collect();
    author.run.push(Block::NewSpan(records));
    author.heartbeat();
}
