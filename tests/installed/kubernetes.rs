//! The chart and the image on a real node, from `helm install` to `helm uninstall`.

use serde_json::{Value, json};
use winseal_tests::{Events, S3, Scratch, run};

use crate::assert_counted;
use crate::cluster::{Cluster, NODE, SHELL_IMAGE};
use crate::guest::{BUCKET_IN_GUEST, forward};

const SERVERS: u32 = 2;
const READ: &str = "volumes/0/store volumes/1/store --key auditor.key --server-key host_key.pub";
const AGENTS: &str = "kubectl -n winseal get pods -l app.kubernetes.io/component=agent";
const UPGRADE: &str = "helm upgrade winseal $DIST/winseal-$VERSION.tgz -n winseal --reuse-values";
const SERVER_USER: u32 = 64222;

#[test]
fn the_chart_records_pods_and_misses_nothing_across_an_upgrade_and_an_outage() {
    let scratch = Scratch::default();
    let s3 = S3::start(&scratch);
    let cluster = Cluster::start(&scratch, &forward(BUCKET_IN_GUEST, &s3.endpoint));
    install(&cluster, &scratch);

    cluster.apply(&pod("brief", "reader", "cat /etc/hostname"));
    cluster.wait("it has ended", "kubectl -n shop wait pod/brief --for jsonpath={.status.phase}=Succeeded");
    let count = "count=0; until [ -e /stop ]; do true 2>&- < /counted/$count; count=$((count + 1)); \
        sleep 0.2; done; echo $count";
    cluster.apply(&pod("counter", "counter", count));
    cluster.wait("it counts", "kubectl -n shop wait pod/counter --for condition=Ready");

    upgrade_on_a_full_node(&cluster);
    let first_agent = the_only_agent(&cluster);
    let options =
        "--set agent.holdExec=true,agent.appSocketDir=/run/winseal,agent.priorityClassName=system-node-critical";
    cluster.run(&format!("{UPGRADE} {options}")).success();
    cluster.wait("the old agent is gone", &format!("{AGENTS} -o name > agents; ! grep {first_agent} agents"));
    let second_agent = the_only_agent(&cluster);
    cluster.node.run("cat /etc/shadow > /dev/null").success();

    let logs = format!("kubectl -n winseal logs {second_agent}");
    cluster.wait("it ships", &format!("{logs} | grep 'shipping to'"));
    let log = format!("kubectl -n winseal exec -i {second_agent} -- winseal log --app-socket /run/winseal/app.sock");
    cluster.run(&format!(r#"echo '{{"action":"export"}}' | {log} --durable"#)).success();
    cluster.node.run("test -S /run/winseal/app.sock").success();
    // That replaces the servers' pods.
    schedule_the_jobs(&cluster, &scratch, &s3);
    cluster.wait("it ships again", &format!("{logs} | tail -n 1 | grep 'shipping to' && {logs} | grep 'cannot ship'"));
    let restarts = cluster.run(&format!("{AGENTS} -o jsonpath={{..restartCount}}")).success();
    assert_eq!((the_only_agent(&cluster), restarts.as_str()), (second_agent, "0"));

    let second_user = "kubectl --token $(cat token)-2 -n shop exec counter --";
    cluster.run(&format!("{second_user} sh -c 'cat /etc/hosts; true'")).success();
    cluster.run(&format!("{second_user} sleep 6 & kubectl -n shop exec counter -- sleep 6; wait $!")).success();
    cluster.run("kubectl -n shop exec counter -- touch /stop").success();
    let total: u64 = cluster.wait("it has counted", "kubectl -n shop logs counter | grep .").parse().unwrap();
    let events = fetch_until(&cluster, &format!("/counted/{}", total - 1));
    assert_counted(&events.like(&json!({"pod": "counter"})), total);
    let read = json!({"event": "openat", "path": "/etc/hostname", "comm": "cat", "host": NODE});
    let read = events.one(&read);
    assert_eq!([&read["namespace"], &read["pod"], &read["container_name"]], ["shop", "brief", "reader"], "{read}");
    events.one(&json!({"event": "openat", "path": "/etc/shadow", "comm": "cat", "label": "credentials"}));
    assert_attributed(&events.like(&json!({"event": "exec", "pod": "counter"})));
    let of_node = events.like(&json!({"event": "exec", "label": "from-the-chart", "user": "root", "container": null}));
    assert!(!of_node.is_empty() && of_node[0]["exe_sha256"].is_string(), "{of_node:?}");
    events.one(&json!({"event": "app", "action": "export"}));
    assert!(!events.like(&json!({"event": "exec_attempt", "pod": "counter"})).is_empty(), "a pod's execs are held");
    assert!(!events.like(&json!({"event": "write", "uid": SERVER_USER})).is_empty(), "the server is recorded too");
    println!("{total} counted calls among {} events", events.len());

    assert_the_jobs_succeed(&cluster, &scratch, &s3);

    cluster.run("helm uninstall winseal -n winseal --wait").success();
    cluster.wait("the pods are gone", "[ -z \"$(kubectl -n winseal get pods -o name)\" ]");
    cluster.node.assert_no_probe_is_left();
    cluster.node.download("/var/lib/winseal", "log");
    let host = &scratch.log("log").verify(&[]).is("intact", &[])["hosts"][0];
    let gaps = [0, 1].map(|gap| host["gaps"][gap]["seconds"].as_f64());
    assert_eq!((&host["runs"], gaps), (&json!(3), [Some(0.0); 2]), "{host}");
    assert_eq!(host["policies"][0]["settings"]["server_user"], SERVER_USER);
}

/// As docs/kubernetes.md says.
fn schedule_the_jobs(cluster: &Cluster, scratch: &Scratch, s3: &S3) {
    assert!(s3.request("PUT", "logs", &[]).contains("200 OK"));
    scratch.write("bucket.env", s3.credentials());
    let bucket = BUCKET_IN_GUEST.split(':').next().unwrap();
    cluster.node.run(&format!("iptables -t nat -A POSTROUTING -d {bucket} -j MASQUERADE")).success();
    add_volume(cluster, SERVERS, "10Gi");
    let script = format!(
        r#"reader='--from-file ssh_key=reading_key --from-file known_hosts --from-file server_keys=host_key.pub'
        kubectl -n winseal create secret generic winseal-witness $reader
        kubectl -n winseal create secret generic winseal-verify $reader --from-file auditor.key
        kubectl -n winseal create secret generic winseal-bucket --from-env-file bucket.env
        {UPGRADE} --set server.readingKeys=true,witness.enabled=true,witness.every=20s,verify.enabled=true,verify.every=30s \
            --set server.archive.enabled=true,server.archive.every=20s,server.archive.to=s3://logs/site \
            --set server.archive.endpoint=http://{BUCKET_IN_GUEST} \
            --set server.prune.enabled=true,server.prune.every=20s,server.prune.olderThan=90d"#
    );
    cluster.run(&script).success();
    cluster.wait("the servers run", "kubectl -n winseal rollout status statefulset/winseal-server --timeout 30s");
}

fn assert_the_jobs_succeed(cluster: &Cluster, scratch: &Scratch, s3: &S3) {
    for (command, component, port) in [
        ("archive", "server", 9479),
        ("prune", "server", 9480),
        ("witness", "witness", 9479),
        ("verify", "verify", 9479),
    ] {
        let pods = format!("kubectl -n winseal get pods -l app.kubernetes.io/component={component}");
        let addresses = cluster.wait("it has an address", &format!("{pods} -o jsonpath={{..podIP}} | grep ."));
        addresses.split(' ').for_each(|address| cluster.node.wait_for_success(command, address, port));
    }
    let stores = ["ls", "s3://logs/site/winseal-server-0", "s3://logs/site/winseal-server-1"];
    assert!(run(&mut s3.command(scratch, &stores)).success().contains(NODE));
}

/// Only what `kubectl exec` started, and its descendants, have a Kubernetes user.
fn assert_attributed(execs: &Events) {
    execs.one(
        &json!({"argv": ["touch", "/stop"], "entered": true, "kube_user": "admin", "from_outside": ["kube_user"]}),
    );
    execs.one(&json!({"argv": ["cat", "/etc/hosts"], "entered": null, "kube_user": "second"}));
    let both =
        json!({"argv": ["sleep", "6"], "kube_user": null, "kube_ambiguous": true, "kube_users": ["admin", "second"]});
    assert_eq!(execs.like(&both).len(), 2, "{:#?}", execs.like(&json!({"entered": true})));
    assert_eq!(execs.like(&json!({"entered": true})).len(), 4, "the container's own first process is not marked");
    let own = execs.like(&json!({"argv": ["sleep", "0.2"]}));
    assert!(!own.is_empty() && own.iter().all(|exec| exec["kube_user"].is_null()));
    assert!(own.iter().any(|exec| exec["exe_sha256"].is_string()), "a container's programs are hashed");
}

/// The new agent waits for room instead of evicting a pod, and the old one goes on recording.
fn upgrade_on_a_full_node(cluster: &Cluster) {
    let old_agent = the_only_agent(cluster);
    let mut ballast = pod("ballast", "ballast", "sleep 1d");
    ballast["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "1400m"}});
    ballast["spec"]["terminationGracePeriodSeconds"] = 0.into();
    cluster.apply(&ballast);
    cluster.wait("the node is full", "kubectl -n shop wait pod/ballast --for condition=PodScheduled");
    cluster.node.run("mkdir -p /sys/fs/cgroup/user.slice").success();
    let options =
        r#"--set-json 'agent.watch=["/etc/shadow:r:credentials"]' --set-json 'agent.exclude=["cgroup=/user.slice"]'"#;
    cluster.run("echo '-w /usr/bin/cat -p x -k from-the-chart' > audit.rules").success();
    cluster
        .run(&format!("{UPGRADE} {options} --set agent.hashExe=true --set-file agent.auditRules=audit.rules"))
        .success();
    cluster.wait("the new agent waits", &format!("{AGENTS} -o yaml | grep 'preemptionPolicy=Never'"));
    cluster.run("kubectl -n shop delete pod ballast").success();
    cluster.wait("the old agent is gone", &format!("{AGENTS} -o name > agents; ! grep {old_agent} agents"));

    let pid = cluster.node.assert_attached_and_unprivileged();
    let mounts = cluster.node.run(&format!("cut -d ' ' -f 5,6 /proc/{pid}/mountinfo | grep ^/host")).success();
    assert!(mounts.contains("/host/run ") && mounts.lines().all(|mount| mount.contains(" ro")), "{mounts}");
    let weight = cluster.node.run(&format!("cat /sys/fs/cgroup$(cut -d : -f 3 /proc/{pid}/cgroup)/../cpu.weight"));
    assert!(weight.success().parse::<u32>().unwrap() >= 10);
    assert_eq!(cluster.run(&format!("{AGENTS} -o jsonpath={{..serviceAccountName}}")).success(), "winseal-agent");
}

/// As docs/kubernetes.md says, after making the volumes that a cloud would.
fn install(cluster: &Cluster, scratch: &Scratch) {
    (0..SERVERS).for_each(|number| add_volume(cluster, number, "100Gi"));
    let script = format!(
        r#"kubectl create namespace shop; kubectl create namespace winseal
        kubectl label namespace winseal pod-security.kubernetes.io/enforce=privileged
        winseal keygen --ssh --out ssh_key > authorized_keys
        winseal keygen --ssh --out host_key > host_key.pub
        winseal keygen --ssh --out reading_key > reading_keys
        echo "[*]:2222 $(cat host_key.pub)" > known_hosts
        kubectl -n winseal create secret generic winseal-ssh --from-file ssh_key --from-file known_hosts
        kubectl -n winseal create secret generic winseal-server --from-file host_key --from-file authorized_keys \
            --from-file reading_keys
        helm install winseal $DIST/winseal-$VERSION.tgz -n winseal --set 'auditors={{{}}}' \
            --set server.enabled=true,server.replicas=2"#,
        scratch.auditor
    );
    cluster.run(&script).success();
    cluster.wait("the servers run", "kubectl -n winseal rollout status statefulset/winseal-server --timeout 30s");
    the_only_agent(cluster);
}

fn add_volume(cluster: &Cluster, number: u32, size: &str) {
    cluster.node.run(&format!("mkdir -p /volumes/{number}")).success();
    let on_the_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("disk-{number}")},
        "spec": {"capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"], "local": {"path": format!("/volumes/{number}")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_the_node]}]}}}}));
}

fn the_only_agent(cluster: &Cluster) -> String {
    cluster.wait("the agent runs", "kubectl -n winseal rollout status daemonset/winseal-agent --timeout 30s");
    let agents = cluster.run(&format!("{AGENTS} -o name")).success();
    assert_eq!(agents.lines().count(), 1, "{agents}");
    agents
}

fn pod(name: &str, container: &str, script: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "shop"}, "spec": {
        "restartPolicy": "Never", "automountServiceAccountToken": false,
        "containers": [{"name": container, "image": SHELL_IMAGE, "command": ["sh", "-c", script]}],
    }})
}

/// Copies the servers' volumes, until together they are intact and hold the text.
fn fetch_until(cluster: &Cluster, text: &str) -> Events {
    let fetch = format!(
        "rm -rf volumes; ssh -F ssh_config guest tar -c -C / volumes | tar -x
        winseal verify {READ} --live --max-heartbeat-age 10m --expect-hosts {NODE}
        winseal show {READ} --max-heartbeat-age 10m --kube-audit kube-audit.log --format json > events; grep -q '\"{text}\"' events"
    );
    println!("{}", cluster.wait("the servers have it all", &fetch));
    Events::parse(&cluster.run("cat events").success())
}
