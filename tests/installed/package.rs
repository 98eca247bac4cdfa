//! The Debian and RPM packages under systemd, as docs/install.md describes them.

use serde_json::json;
use winseal_tests::{S3, Scratch, run, tsa};

use crate::guest::{BUCKET_IN_GUEST, Guest, forward};
use crate::shell;

const AUTHORITY_IN_GUEST: &str = "10.0.2.102:80";

#[test]
fn the_checksums_cover_the_release_and_its_binary_works_outside_the_checkout() {
    let scratch = Scratch::default();
    let checked = shell(&scratch, "cd $DIST; sha256sum --check SHA256SUMS | cut -d: -f1 | sort").success();
    assert_eq!(checked, shell(&scratch, "ls $DIST | grep -v SHA256SUMS | sort").success());
    let script = "tar -xf $DIST/*-linux.tar.gz; usr/bin/winseal run -- cat auditor.key > /dev/null
        usr/bin/winseal show winseal-log --key winseal-log.key";
    assert!(shell(&scratch, script).success().contains(&scratch.text("auditor.key")));
    let complete = r#"bash -c '. usr/share/bash-completion/completions/winseal
        COMP_WORDS=(winseal run --aud) COMP_CWORD=2; _winseal winseal --aud run; echo "$COMPREPLY"'"#;
    assert_eq!(shell(&scratch, complete).success(), "--auditor");
}

#[test]
fn the_units_record_and_ship_across_an_upgrade_and_a_kill() {
    let scratch = Scratch::default();
    let (s3, authority) = (S3::start(&scratch), tsa::start(&scratch, "authority", tsa::ELLIPTIC, ""));
    let forwards = forward(BUCKET_IN_GUEST, &s3.endpoint) + &forward(AUTHORITY_IN_GUEST, &authority.url());
    let guest = Guest::boot(&scratch, "kernel", &forwards);
    guest.upload("$DIST/*.deb $DIST/*.rpm");
    // On a host with other name services, a static glibc would try to load their libraries.
    let install = "sed -i 's/^hosts:.*/hosts: mymachines resolve [!UNAVAIL=return] compat/' /etc/nsswitch.conf
        dpkg -i winseal_*.deb > /dev/null; man winseal-run | grep -c -e --auditor";
    guest.run(install).success();
    let refused =
        guest.run("systemctl start winseal-agent || journalctl -u winseal-agent; systemctl stop winseal-agent");
    assert!(refused.success().contains("--auditor is needed"));

    let set_up = format!(
        r#"cd /etc/winseal
        winseal keygen --ssh --out ssh_key > authorized_keys
        winseal keygen --ssh --out reading_key > reading_keys
        winseal keygen --ssh --out host_key > server_keys
        echo "[guest]:2222 $(cat server_keys)" > known_hosts
        sed -i 's/^#reading-keys/reading-keys/' server.toml
        sed -i 's/^#\(auditor\|watch\|remote\|ssh-key\|known-hosts\)/\1/; s/age1\.\.\./{}/; s/logs.example.com/guest/' agent.toml
        systemctl enable --now winseal-server winseal-agent
        winseal doctor --config agent.toml
        ps -L -o cls,comm -p $(systemctl show --value -p MainPID winseal-agent) | grep 'FF watchdog'"#,
        scratch.auditor
    );
    guest.run(&set_up).success();
    guest.assert_attached_and_unprivileged();
    let script = "systemd-run --unit counter --remain-after-exit sh -c 'count=0; until [ -e /stop ]; do \
            true 2>&- > /counted/$$count; count=$$((count + 1)); sleep 0.1; done; echo $$count > /count'
        dpkg -i winseal_*.deb; systemctl kill --signal KILL winseal-agent";
    guest.run(script).success();
    guest.wait("the agent is back", "winseal status --json | grep '\"run\":3'; systemctl is-active winseal-agent");
    let total: u64 = guest.wait("it has counted", "head -c 1 /etc/shadow > /stop; cat /count").parse().unwrap();
    for (unit, most) in [("winseal-agent", 45), ("winseal-server", 15), ("winseal-verify", 15)] {
        println!(
            "{}",
            guest.run(&format!("systemd-analyze security --threshold {most} {unit} > s; tail -n 1 s")).success()
        );
    }
    let guide = include_str!("../../docs/options.md");
    let drop_in = guide.split_once("```ini\n").and_then(|(_, rest)| rest.split_once("```")).unwrap().0;
    let options = format!(
        r#"cd /etc/systemd/system; mkdir winseal-agent.service.d; echo '{drop_in}' > winseal-agent.service.d/override.conf
        sed -i 's/^#app-socket/app-socket/' /etc/winseal/agent.toml; systemctl daemon-reload; systemctl restart winseal-agent
        echo '{{"action":"export"}}' | runuser -u nobody -- winseal log --app-socket /run/winseal/app.sock --durable"#
    );
    guest.run(&options).success();
    the_jobs_run_on_a_schedule(&scratch, &guest, &s3);
    guest.run("winseal status; dpkg --purge winseal; ! pgrep winseal").success();

    guest.assert_no_probe_is_left();
    guest.download("/var/lib/winseal-server", "store");
    guest.download("/etc/winseal", "etc");
    let log = scratch.log("store");
    guest.download("/var/lib/winseal-witness", "witness");
    let trust = "--server-key etc/known_hosts --checkpoint witness/checkpoint --tsa-cert authority/root.pem";
    let host = &log.verify(&trust.split(' ').collect::<Vec<_>>()).is("intact", &[])["hosts"][0];
    assert!(host["timestamp"]["time"].is_string(), "{host}");
    let gaps = &host["gaps"];
    assert_eq!([&gaps[0]["seconds"], &gaps[1]["seconds"]], [&json!(0.0); 2], "{gaps}");
    let events = log.events();
    crate::assert_counted(&events, total);
    events.one(&json!({"event": "app", "action": "export", "euid": 65534}));
    events.one(&json!({"event": "exec_attempt", "path": "/usr/bin/dpkg"}));
    assert!(!events.like(&json!({"event": "read", "comm": "head", "label": "credentials"})).is_empty());

    // In the same guest, since one takes a minute to boot.
    the_rpm_installs_upgrades_and_leaves_the_log(&scratch, &guest);
}

fn the_jobs_run_on_a_schedule(scratch: &Scratch, guest: &Guest, s3: &S3) {
    assert!(s3.request("PUT", "audit", &["x-amz-bucket-object-lock-enabled: true"]).contains("200 OK"));
    scratch.write("bucket.env", format!("{}AWS_ENDPOINT_URL=http://{BUCKET_IN_GUEST}\n", s3.credentials()));
    guest.upload("bucket.env auditor.key");
    let script = format!(
        r#"install -m 600 bucket.env auditor.key /etc/winseal; cd /etc/winseal
        sed -i 's/^#\([A-Z]\)/\1/; s/^EVERY=.*/EVERY=10s/; s/logs.example.com/guest/' *.env
        sed -i 's,https://tsa.example.com,http://{AUTHORITY_IN_GUEST},' witness.env
        systemctl enable --now winseal-archive winseal-prune winseal-witness winseal-verify"#
    );
    guest.run(&script).success();
    for (command, port) in ["archive", "prune", "witness", "verify"].into_iter().zip(9479..) {
        guest.wait_for_success(command, "127.0.0.1", port);
    }
    assert!(run(&mut s3.command(scratch, &["ls", "s3://audit/logs-1"])).success().contains("guest"));
}

/// Debian's rpm knows of no installed package, so it cannot check the dependency on systemd.
fn the_rpm_installs_upgrades_and_leaves_the_log(scratch: &Scratch, guest: &Guest) {
    let script = format!(
        r#"rm -r /var/lib/winseal /etc/systemd/system/winseal-agent.service.d
        rpm --install --nodeps --force-debian winseal-*.rpm
        echo 'auditor = ["{}"]' >> /etc/winseal/agent.toml
        systemctl enable --now winseal-agent
        rpm --reinstall --nodeps --force-debian winseal-*.rpm
        systemctl is-enabled winseal-agent; true > /after-the-upgrade
        rpm --erase --force-debian winseal
        [ ! -e /usr/bin/winseal ]; [ -e /etc/winseal/ssh_key ]"#,
        scratch.auditor
    );
    guest.run(&script).success();
    guest.assert_no_probe_is_left();
    guest.download("/var/lib/winseal", "log");
    let host = &scratch.log("log").verify(&[]).is("intact", &[])["hosts"][0];
    assert_eq!((&host["runs"], &host["gaps"][0]["seconds"]), (&json!(2), &json!(0.0)), "{host}");
    assert_eq!(scratch.log("log").search(&["--path", "/after-the-upgrade"]).len(), 1);
}
