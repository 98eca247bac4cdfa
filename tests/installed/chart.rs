//! What the chart does with values, and its alerts, which need no cluster.

use winseal_tests::{Ran, Scratch};

use crate::shell;

fn render(scratch: &Scratch, options: &str) -> Ran {
    let chart = "audit $DIST/winseal-$VERSION.tgz";
    shell(scratch, &format!("helm template {chart} --set 'auditors={{{}}}' {options}", scratch.auditor))
}

#[test]
fn auditors_are_all_that_it_needs_and_mistakes_are_refused() {
    let scratch = Scratch::default();
    let plain = render(&scratch, "").success();
    assert!(
        plain.contains("--preset=provenance") && !plain.contains("privileged") && !plain.contains("secret"),
        "{plain}"
    );
    shell(&scratch, &format!("helm lint --strict $DIST/winseal-$VERSION.tgz --set 'auditors={{{}}}'", scratch.auditor))
        .success();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/winseal/values-example.yaml");
    let example = render(&scratch, &format!("--values {example} --set agent.formatVersion=1")).success();
    assert!(example.contains("--preset=changes") && example.contains("--format-version=1"), "{example}");
    let options = "--set agent.preset=none,agent.seeContainerFiles=true,agent.redact={-p},agent.auditRules='-w /etc'";
    let ruled = render(&scratch, options).success();
    for text in ["--redact=-p", "--audit-rules=", "audit.rules: \"-w /etc\"", "checksum/audit-rules", "- SYS_PTRACE"] {
        assert!(ruled.contains(text) && !plain.contains(text), "{text} in {ruled}");
    }
    let external = render(&scratch, "--set 'remotes={ssh://a@one,ssh://a@two}'").success();
    let route = "--set remotes={ssh://a@one},agent.sshCert=true,agent.jump=ssh://a@gate,agent.proxy=http://proxy:3128";
    let routed = render(&scratch, route).success();
    assert!(["--ssh-cert=", "--jump=ssh://a@gate", "--proxy=http://proxy:3128"].iter().all(|it| routed.contains(it)));
    // Values from before the jobs existed, as `--reuse-values` keeps them.
    let earlier =
        "--set server.enabled=true,agent.enabled=null,witness=null,verify=null,server.archive=null,server.prune=null";
    assert_eq!(render(&scratch, earlier).success(), render(&scratch, "--set server.enabled=true").success());
    assert!(external.matches("--remote=").count() == 2 && !external.contains("StatefulSet"), "{external}");

    for (options, cause) in [
        ("--set auditors=null", "auditors"),
        ("--set auditors={$(grep SECRET auditor.key)}", "auditors"),
        ("--set agent.presset=full", "presset"),
        ("--set remotes={logs.example.com}", "remotes"),
        ("--set remotes={ssh://a@b},server.enabled=true", "either remotes or server.enabled"),
        ("--set remotes={ssh://a@b},agent.whenFull=expire", "before a server has them"),
        ("--set witness.enabled=true", "give remotes or server.enabled"),
        ("--set server.enabled=true,witness.enabled=true", "set server.readingKeys"),
        ("--set remotes={ssh://a@b},agent.proxy=http://user:password@proxy", "proxy"),
        ("--set server.enabled=true,server.archive.enabled=true", "give server.archive.to"),
        ("--set server.enabled=true,server.prune.enabled=true", "give server.prune.olderThan"),
        ("--set remotes={ssh://a@b},verify.enabled=true,verify.every=null", "--reset-then-reuse-values"),
    ] {
        let ran = render(&scratch, options);
        assert!(ran.status == Some(1) && ran.stderr.contains(cause), "{options}: {ran:#?}");
    }
}

#[test]
fn it_fits_the_cluster_that_it_finds() {
    let scratch = Scratch::default();
    let kinds = |options: &str| {
        let rendered = render(&scratch, options).success();
        let mut kinds: Vec<_> = rendered.lines().filter_map(|line| line.strip_prefix("kind: ")).collect();
        kinds.sort_unstable();
        kinds.join(" ")
    };
    let critical = "--set agent.priorityClassName=system-node-critical";
    assert_eq!(kinds(""), "DaemonSet PriorityClass ServiceAccount");
    assert_eq!(kinds(critical), "DaemonSet ResourceQuota ServiceAccount");
    assert_eq!(kinds(&format!("{critical},agent.serviceAccountName=ours -n kube-system")), "DaemonSet");
    let only_checks = "--set agent.enabled=false,witness.enabled=true,verify.enabled=true,remotes={ssh://a@b}";
    assert_eq!(kinds(only_checks), "ConfigMap Deployment ServiceAccount ServiceAccount StatefulSet");
    let without_auditors = |options| shell(&scratch, &format!("helm template $DIST/winseal-$VERSION.tgz {options}"));
    assert_eq!([only_checks, ""].map(|options| without_auditors(options).status), [Some(0), Some(1)]);
    let open_shift = "--api-versions security.openshift.io/v1";
    assert_eq!(kinds(open_shift), "DaemonSet PriorityClass Role RoleBinding SecurityContextConstraints ServiceAccount");
    assert_eq!(kinds("--set openShift=true"), kinds(open_shift));
    assert_eq!(kinds(&format!("{open_shift} --set openShift=false")), kinds(""));

    let has = |options: &str, text: &str| render(&scratch, options).success().matches(text).count();
    assert_eq!(has(&format!("{open_shift} --set server.enabled=true"), r#"resourceNames: ["nonroot-v2"]"#), 1);
    // The constraints allow what the pod asks for.
    assert_eq!([open_shift, "--set agent.sysAdminAtStart=false"].map(|options| has(options, "- SYS_ADMIN")), [2, 0]);
    assert_eq!(
        ["1.30.0", "1.31.2-gke.1"].map(|version| has(&format!("--kube-version {version}"), "IfPossible")),
        [0, 1]
    );
    let archive = "--set server.enabled=true,server.archive.enabled=true,server.archive.to=s3://logs";
    let by_role = format!("{archive},server.archive.credentialChain=true");
    assert_eq!([archive, &by_role].map(|it| [has(it, "secretRef"), has(it, "--credential-chain")]), [[1, 0], [0, 1]]);
    assert_eq!(["--set server.enabled=true", archive].map(|options| has(options, "egress:")), [0, 1]);
    assert_eq!(["", "--set agent.maxSurge=0"].map(|options| has(options, "maxUnavailable: 10%")), [0, 1]);
}

#[test]
fn promtool_accepts_the_rendered_alerts_and_they_fire_when_they_should() {
    let scratch = Scratch::default();
    let monitoring = "--show-only templates/monitoring.yaml --set podMonitor.enabled=true,prometheusRule.enabled=true";
    let rendered = render(&scratch, monitoring).success();
    let (monitor, rules) = rendered.rsplit_once("\nspec:\n").unwrap();
    assert!(monitor.contains("kind: PodMonitor"));
    scratch.write("alerts.yaml", rules);
    scratch.write("cases.yaml", include_str!("alert_cases.yaml"));
    shell(&scratch, "promtool check rules alerts.yaml; promtool test rules cases.yaml").success();
    let fewer = render(&scratch, &format!("{monitoring} --set 'prometheusRule.without={{WinsealDown}}'")).success();
    assert_eq!(fewer.matches("alert:").count() + 1, rendered.matches("alert:").count());

    let metrics = rules.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
    let documented = include_str!("../../docs/monitoring.md");
    let prefixes = ["winseal_agent_", "winseal_server_", "winseal_job_"];
    for name in metrics.filter_map(|word| prefixes.iter().find_map(|prefix| word.strip_prefix(prefix))) {
        assert!(documented.contains(&format!("`{}`", name.trim_end_matches("_bucket"))), "there is no metric {name}");
    }
}
