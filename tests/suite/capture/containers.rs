//! Container ids from real cgroups, and names from the files that runtimes keep.

use std::fs::File;

use serde_json::json;
use winseal_tests::{Agent, Cgroup, Scratch};

const POD_UID: &str = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";

fn id(number: usize) -> String {
    format!("{number:a>64}")
}

/// Runs a process that opens `marker` and ends, in a cgroup that goes with it.
fn live_briefly(scratch: &Scratch, parent: &Cgroup, path: &str, marker: &str) {
    match path.split_once('/') {
        Some((first, rest)) => live_briefly(scratch, &parent.child(first), rest, marker),
        None => drop(parent.child(path).start(scratch, || drop(File::create(marker))).join()),
    }
}

#[test]
fn every_runtimes_cgroup_name_gives_the_container_id() {
    let scratch = Scratch::default();
    let agent = Agent::start(&scratch, &["--host-root", "."]);
    let slice = format!("kubepods-burstable-pod{}.slice", POD_UID.replace('-', "_"));
    let layouts = [
        ("ID".to_owned(), None),
        ("docker-ID.scope".to_owned(), None),
        ("libpod-ID.scope/container".to_owned(), None),
        (format!("docker-ID.scope/{}", id(99)), None),
        (format!("pod{POD_UID}/ID"), Some(POD_UID)),
        (format!("{slice}/crio-ID.scope"), Some(POD_UID)),
        (format!("{slice}/cri-containerd-ID.scope"), Some(POD_UID)),
        (format!("{slice}:cri-containerd:ID"), Some(POD_UID)),
    ];
    for (number, (layout, _)) in layouts.iter().enumerate() {
        live_briefly(&scratch, &agent.cgroup, &layout.replace("ID", &id(number)), &format!("marker-{number}"));
    }
    live_briefly(&scratch, &agent.cgroup, &format!("crio-conmon-{}.scope", id(0)), "conmon");
    let events = agent.finish();

    for (number, (_, pod_uid)) in layouts.iter().enumerate() {
        let path = scratch.text(&format!("marker-{number}"));
        events.one(&json!({"event": "openat", "path": path, "container": id(number), "pod_uid": pod_uid, "pod": null}));
    }
    events.one(&json!({"event": "openat", "path": scratch.text("conmon"), "container": null}));
}

#[test]
fn short_lived_containers_get_their_names_even_when_those_appear_afterwards() {
    let scratch = Scratch::default();
    let write = |path: String, contents: serde_json::Value| {
        std::fs::create_dir_all(scratch.path(&path).parent().unwrap()).unwrap();
        scratch.write(&path, contents.to_string());
    };
    let annotations = json!({"io.kubernetes.cri.container-name": "api", "io.kubernetes.cri.sandbox-name": "api-0", "io.kubernetes.cri.sandbox-namespace": "shop"});
    write(
        format!("run/containerd/io.containerd.runtime.v2.task/k8s.io/{}/config.json", id(1)),
        json!({"annotations": annotations}),
    );
    write(format!("var/lib/docker/containers/{}/config.v2.json", id(2)), json!({"Name": "/cache"}));
    write(
        "var/lib/containers/storage/overlay-containers/containers.json".into(),
        json!([{"id": id(3), "names": ["web"]}]),
    );
    write(format!("var/log/pods/batch_job-7_{POD_UID}/other/0.log"), json!(""));
    let agent = Agent::start(&scratch, &["--host-root", "."]);
    for number in 1..=5 {
        live_briefly(&scratch, &agent.cgroup, &format!("pod{POD_UID}/{}", id(number)), &format!("marker-{number}"));
    }
    write(format!("var/log/containers/job-7_batch_my-step-{}.log", id(4)), json!(""));
    let events = agent.finish();

    let named = |number: usize, name: Option<&str>, pod: Option<&str>, namespace: Option<&str>| {
        let path = scratch.text(&format!("marker-{number}"));
        events
            .one(&json!({"event": "openat", "path": path, "container_name": name, "pod": pod, "namespace": namespace}))
    };
    named(1, Some("api"), Some("api-0"), Some("shop"));
    named(2, Some("cache"), None, None);
    named(3, Some("web"), None, None);
    assert_eq!(named(4, Some("my-step"), Some("job-7"), Some("batch"))["names_late"], true);
    named(5, None, Some("job-7"), Some("batch"));
}
