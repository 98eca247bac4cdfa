//! Metrics, health checks and `winseal status`.

use rustix::process::Signal;
use serde_json::json;
use winseal_tests::{Agent, Scratch, Server, wait_until, words};

use super::flood;

const METRICS: [&str; 2] = ["--metrics", "127.0.0.1:0"];

/// Prometheus's own parser is strict about types, names and histograms.
fn assert_is_openmetrics(scratch: &Scratch, text: &str) {
    scratch.write("metrics.txt", text);
    let parse = "from prometheus_client.openmetrics.parser import *; print(len(list(text_fd_to_metric_families(open('metrics.txt')))))";
    let families = scratch.shell(&format!("/usr/bin/python3 -c \"{parse}\"")).success();
    assert_eq!(families.parse::<usize>().unwrap(), text.matches("# TYPE").count());
}

#[test]
fn both_sides_report_loss_window_keys_spool_and_silence() {
    let scratch = Scratch::default();
    let mut server = Server::start_with(&scratch, &METRICS);
    let mut agent = Agent::start(&scratch, &words(&server.agent_options(), &METRICS));
    agent.wait_for_message("shipping to");
    agent.run(flood(1000));
    let value = |name: &str| agent.metric(&format!("winseal_agent_{name}")).unwrap();
    wait_until("the records are counted", || value("records_total") > 1000.0 && value("window_seconds_count") > 0.0);
    assert!((900_000.0..1_048_576.0).contains(&value("keys_left")) && value("spool_bytes") > 12_000.0);
    assert_eq!((value("connected"), value("lost_events_total{cause=\"no_room\"}")), (1.0, 0.0));
    assert_eq!([agent.get("/healthz").0, agent.get("/readyz").0, agent.get("/other").0], [200, 200, 404]);
    let status = scratch.json(&["status", "--dir", "log"]);
    assert_eq!((&status["host"], &status["run"], &status["problems"]), (&json!("web-1"), &json!(1), &json!([])));
    assert!(scratch.run(&["status", "--dir", "log"]).success().contains(", connected,"));

    agent.signal(Signal::STOP);
    agent.run(flood(600_000));
    agent.signal(Signal::CONT);
    wait_until("the loss is counted", || value("lost_events_total{cause=\"no_room\"}") > 0.0);
    let arrival = "winseal_server_host_last_arrival_timestamp_seconds{host=\"web-1\"";
    wait_until("the server counts too", || server.service.metric(arrival).is_some());
    assert!(server.service.metric("winseal_server_received_bytes_total") > Some(12_000.0));
    assert_eq!(scratch.json(&["status", "--dir", "store"])["hosts"][0]["connected"], true);
    assert_is_openmetrics(&scratch, &agent.get("/metrics").1);
    assert_is_openmetrics(&scratch, &server.service.get("/metrics").1);
    assert_is_openmetrics(&scratch, &scratch.run(&["status", "--dir", "store", "--prometheus"]).stdout);

    server.service.stop_with(Signal::TERM);
    wait_until("the agent notices", || value("connected") == 0.0 && value("acknowledgement_age_seconds") > 1.0);
    assert_eq!([agent.get("/healthz").0, agent.get("/readyz").0], [200, 200], "a restart would not help");
    let status = scratch.run(&["status", "--dir", "log"]);
    assert!(status.status == Some(1) && status.stdout.contains("nothing reaches the server"), "{status:?}");

    agent.kill();
    assert_eq!(scratch.json(&["status", "--dir", "log"])["running"], false);
    server.restart();
    wait_until("a silent host still shows", || server.service.metric(arrival).is_some());
    assert_eq!(server.service.metric("winseal_server_host_connected"), Some(0.0));
    scratch.run(&["status", "--dir", "."]).refusal(&["no agent's or server's folder"]);
}
