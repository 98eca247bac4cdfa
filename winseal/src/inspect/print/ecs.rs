//! `show --format ecs`: the Elastic Common Schema. What that has no field for is under `winseal`.

use std::net::SocketAddr;

use serde_json::{Value, json};
use winseal_common::calls::Class;
use winseal_common::rules::rule;

use crate::inspect::RunIdentity;
use crate::inspect::decode::{Datum, Event};
use crate::inspect::print::names::error_of;
use crate::inspect::print::to_safe_json;
use crate::inspect::report::FindingReport;
use crate::proto::text::rfc3339;

const VERSION: &str = "8.11.0";

pub fn line(run: &RunIdentity, event: &Event) -> String {
    let (header, (category, kind)) = (event.header, classify(event));
    let mut document = start(&rfc3339(event.time), &run.id_of(header.lane, header.seq), "event", event.name);
    let mut set = |path: &str, value: Value| set(&mut document, path, value);
    set("host.name", json!(run.host));
    set("event.sequence", header.seq.into());
    set("event.created", json!(event.received.map(rfc3339)));
    set("event.category", json!([category]));
    set("event.type", json!([kind]));
    set("event.outcome", json!(outcome(event)));
    set("error.code", json!(error_of(event.ret).filter(|_| event.has_failed()).map(|(name, _)| name)));
    set("winseal", json!({"run": run.run, "lane": header.lane, "verified": event.is_verified}));
    if event.has_actor {
        set("process", json!({"pid": header.pid, "thread": {"id": header.tid}}));
    }
    let peer_began = matches!(event.operation(), "accept" | "accept4");
    for (name, value) in
        event.details.iter().chain(event.of_process().iter()).filter(|(_, value)| !matches!(value, Datum::Null))
    {
        let is_file = event.details.text("file_type") != Some("socket");
        match (name, field_for(name)) {
            ("local" | "remote", _) => {
                let end = if (name == "remote") == peer_began { "source" } else { "destination" };
                let inet = value.as_str().and_then(|address| address.parse::<SocketAddr>().ok());
                let ends = inet.map(|inet| json!({"address": inet.ip(), "ip": inet.ip(), "port": inet.port()}));
                set(end, ends.unwrap_or_else(|| json!({"address": value})));
            }
            ("label", _) => set("tags", event.details.get("labels").map_or_else(|| json!([value]), |all| json!(all))),
            ("pod", _) => {
                set("orchestrator.type", json!("kubernetes"));
                set("orchestrator.resource", json!({"type": "pod", "name": value}));
            }
            ("labels", _) => {}
            // Its members vary in type, which an index would refuse.
            ("note" | "payload", _) => set(&format!("winseal.{name}"), to_safe_json(value).into()),
            ("address", _) if event.name == "auth" => set("source.address", json!(value)),
            (_, Some((field, _))) if field.starts_with("file.") && !is_file => {}
            (_, Some((field, true))) => set(field, to_safe_json(value).into()),
            (_, Some((field, false))) => set(field, json!(value)),
            (_, None) => set(&format!("winseal.{name}"), json!(value)),
        }
    }
    to_safe_json(&document)
}

pub fn finding(finding: &FindingReport) -> String {
    let time = finding.time.clone().unwrap_or_else(|| rfc3339(crate::store::now()));
    let mut document = start(&time, &finding.id, "alert", "finding");
    set(&mut document, "host.name", json!(finding.host));
    set(&mut document, "message", json!(finding.message));
    set(&mut document, "winseal.finding", json!(finding));
    to_safe_json(&document)
}

fn start(time: &str, id: &str, kind: &str, action: &str) -> Value {
    let event = json!({"id": id, "kind": kind, "action": action, "module": "winseal", "dataset": "winseal.audit"});
    json!({"@timestamp": time, "ecs": {"version": VERSION}, "event": event})
}

fn set(document: &mut Value, path: &str, value: Value) {
    if !value.is_null() {
        *path.split('.').fold(document, |object, name| &mut object[name]) = value;
    }
}

/// With whether the schema has that number as a string.
fn field_for(name: &str) -> Option<(&'static str, bool)> {
    Some(match name {
        "process" => ("process.entity_id", false),
        "comm" => ("process.name", false),
        "exe" => ("process.executable", false),
        "argv" => ("process.args", false),
        "cwd" => ("process.working_directory", false),
        "status" => ("process.exit_code", false),
        "ppid" => ("process.parent.pid", false),
        "parent" => ("process.parent.entity_id", false),
        "uid" => ("user.id", true),
        "euid" => ("user.effective.id", true),
        "gid" => ("group.id", true),
        "account" => ("user.target.name", false),
        "path" => ("file.path", false),
        "inode" => ("file.inode", true),
        "device" => ("file.device", false),
        "target" => ("file.target_path", false),
        "container" => ("container.id", false),
        "container_name" => ("container.name", false),
        "namespace" => ("orchestrator.namespace", false),
        _ => return None,
    })
}

/// `event.category`, and an `event.type` that the schema allows with it.
fn classify(event: &Event) -> (&'static str, &'static str) {
    let is_socket = event.details.text("file_type") == Some("socket");
    match (event.operation(), event.class) {
        ("exec" | "fork", _) => ("process", "start"),
        ("exec_attempt" | "exec_unheld", _) => ("process", "info"),
        ("app", _) => ("api", "access"),
        ("exit", _) => ("process", "end"),
        ("connect" | "accept" | "accept4", _) => ("network", "start"),
        ("shutdown", _) => ("network", "end"),
        ("unlink" | "unlinkat" | "rmdir", _) => ("file", "deletion"),
        ("mkdir" | "mkdirat" | "mknod" | "mknodat" | "link" | "linkat" | "symlink" | "symlinkat" | "creat", _) => {
            ("file", "creation")
        }
        (_, Some(Class::Auth)) => ("authentication", "info"),
        (_, Some(Class::Network)) => ("network", "info"),
        _ if is_socket => ("network", "connection"),
        ("module_load" | "init_module" | "finit_module", _) => ("driver", "start"),
        ("delete_module", _) => ("driver", "end"),
        (_, Some(Class::Credential)) => ("process", "change"),
        (_, Some(Class::Control)) => ("process", "access"),
        (_, Some(Class::Namespace | Class::Kernel | Class::Clock)) => ("host", "change"),
        (_, None) => ("host", "info"),
        (_, Some(Class::Process)) => ("process", "info"),
        _ => match event.accesses() {
            [0, 0] => ("process", "info"),
            [first, second] if (first | second) & (rule::WRITE | rule::ATTRIBUTE) != 0 => ("file", "change"),
            _ => ("file", "access"),
        },
    }
}

fn outcome(event: &Event) -> Option<&'static str> {
    let has_failed = match event.details.text("result") {
        Some(result) => !result.starts_with("success"),
        None => event.details.get("ret").map(|_| event.has_failed())?,
    };
    Some(if has_failed { "failure" } else { "success" })
}
