//! `--lanes per-cpu` and `--tags block` with a real agent. `verify/intruder.rs` has the attacks on them.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use serde_json::json;
use winseal_tests::workload::{pin_to_cpu, write_bytes};
use winseal_tests::{Agent, Scratch, Server, words};

#[test]
fn a_process_that_moves_between_cpus_is_shown_in_order_and_traced() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    let agent =
        Agent::start(&scratch, &words(&server.agent_options(), &["--lanes", "per-cpu", "--segment-size", "256KiB"]));
    scratch.write("secret", "text");
    let pid = agent.run(|| {
        let cpus = rustix::thread::sched_getaffinity(None).unwrap();
        let (secret, copy) = (std::fs::read("secret").unwrap(), File::create("copy").unwrap());
        for offset in 0..30_000 {
            if offset % 100 == 0 {
                rustix::thread::sched_setaffinity(None, &cpus).unwrap();
                pin_to_cpu(offset as usize / 100 % 2);
            }
            copy.write_at(&secret[..1], offset).unwrap();
        }
    });
    agent.stop();

    let log = scratch.log("store");
    let writes = log.events().like(&json!({"event": "pwrite64", "pid": pid, "path": scratch.text("copy"), "uid": 0}));
    assert!(writes.iter().map(|event| event["offset"].as_u64().unwrap()).eq(0..30_000));
    assert!(writes[0]["lane"] != writes[100]["lane"] && log.segments().len() > 1);
    assert!(log.run("trace", &["--back", &scratch.text("copy")]).success().contains(&scratch.text("secret")));
}

#[test]
fn block_tags_save_eight_bytes_a_record() {
    const CALLS: u64 = 200_000;
    let [each, summed] = ["record", "block"].map(|tags| {
        let scratch = Scratch::default();
        let agent = Agent::start(&scratch, &["--tags", tags, "--sweep-interval", "10ms"]);
        agent.run(|| write_bytes(File::create("/dev/null").unwrap().as_fd(), CALLS));
        agent.stop();
        assert!(scratch.log("log").verify(&[]).is("intact", &[])["records"].as_u64() > Some(CALLS));
        scratch.log("log").bytes()
    });
    assert!(each - summed > 7 * CALLS, "{each} and {summed}");
}
