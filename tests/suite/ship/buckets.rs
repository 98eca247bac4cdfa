//! An archive that is read where it lies, that `prune` waits for, and whose credentials come from a role.

use std::fs::File;

use rustix::process::Signal;
use serde_json::json;
use winseal_tests::case::{Case, PERIOD};
use winseal_tests::{HttpServer, S3, Service, run, wait_until};

use super::SIGNED;

const ARCHIVE: &str = "s3://logs/site/a";

fn split(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn an_archive_is_read_in_place_and_prune_removes_only_what_it_holds() {
    let mut case = Case::default();
    let s3 = S3::start(&case.scratch);
    assert!(s3.request("PUT", "logs", &[]).contains("200 OK"));
    let with_s3 = |case: &Case, line: &str, more: &[&str]| run(s3.command(&case.scratch, &split(line)).args(more));
    let prune = format!("prune --dir store --host-key host.key --max-size 1 --only-archived {ARCHIVE}");
    let waiting = with_s3(&case, &prune, &[]);
    assert!(waiting.stderr.contains("the archive lacks them") && waiting.success().contains("removed 0 segments"));

    s3.archive(&case.scratch, &["--dir", "store", "--to", ARCHIVE]).success();
    for (command, options) in [
        ("verify", &SIGNED[..]),
        ("show", &PERIOD),
        ("show", &["--host", "db-*", "--format", "json", SIGNED[0], SIGNED[1]]),
    ] {
        let far = with_s3(&case, &format!("{command} {ARCHIVE}/ --key auditor.key"), options).success();
        assert_eq!(far, case.scratch.log("store").run(command, options).success());
    }
    with_s3(&case, &format!("witness {ARCHIVE} --checkpoint seen"), &SIGNED).success();
    case.grow();
    let pruned: serde_json::Value = serde_json::from_str(&with_s3(&case, &prune, &["--json"]).success()).unwrap();
    assert_eq!(json!([pruned["segments"], pruned["hosts"][1]["awaits_archive"]]), json!([9, true]));
    assert_eq!(case.scratch.log("store").segments().len(), 1);

    // On a schedule, each waits for the other.
    let start = |name: &str, line: &str| {
        let mut command = s3.command(&case.scratch, &split(&format!("{line} --every 200ms --metrics 127.0.0.1:0")));
        let output = File::create(case.scratch.path(&format!("{name}.out"))).unwrap();
        let mut service = Service::spawn(command.stdout(output), case.scratch.path(&format!("{name}.err")));
        service.wait_for_message("metrics are at");
        service
    };
    let verify = format!("verify {ARCHIVE} --key auditor.key --server-key host.pub --checkpoint seen");
    let mut jobs = [("prune", prune), ("archive", format!("archive --dir store --to {ARCHIVE}")), ("verify", verify)]
        .map(|(name, line)| (name, start(name, &line)));
    wait_until("the last segment has gone", || case.scratch.log("store").segments().is_empty());
    wait_until("the archive is whole", || case.scratch.read("verify.out").contains("intact, 70 records in 4 runs"));
    for (name, job) in &mut jobs {
        wait_until("it succeeds", || {
            job.metric(&format!("winseal_job_exit_status{{command=\"{name}\"}}")) == Some(0.0)
        });
    }
    assert_eq!(jobs[2].1.metric(r#"winseal_job_host_status{command="verify",host="web-1"}"#), Some(0.0));
    jobs.iter_mut().for_each(|(_, job)| job.stop_with(Signal::TERM));

    // What the server no longer has can still be handed over.
    let export = format!("export {ARCHIVE} --key auditor.key --out case.wsb --to {}", case.outsider);
    with_s3(&case, &export, &[&PERIOD[..], &SIGNED].concat()).success();
    assert_eq!(case.verify(&SIGNED).is("intact", &[])["records"], 18);
    with_s3(&case, "verify s3://logs/elsewhere --key auditor.key", &[]).refusal(&["no log in s3://logs/elsewhere"]);

    // On a machine with no certificates, plain HTTP works, and HTTPS says what it lacks.
    let without_certificates = |endpoint: &str| {
        let mut list = case.scratch.winseal(&["ls", ARCHIVE, "--endpoint", endpoint]);
        list.env_clear().envs(s3.credentials().lines().filter_map(|line| line.split_once('=')));
        run(list.env("SSL_CERT_FILE", "/dev/null"))
    };
    without_certificates(&s3.endpoint).success();
    without_certificates(&s3.endpoint.replace("http", "https")).refusal(&["certificates"]);

    let folder = case.scratch.shell("cd store; ls -d web-1-*").success();
    let key = format!("logs/site/a/{folder}/{}-00000003.wseg", case.runs[1].run.opening.name());
    assert!(s3.request("DELETE", &key, &[]).contains("204"));
    for command in ["verify --key auditor.key", "witness --checkpoint seen"] {
        let ran = with_s3(&case, &format!("{command} {ARCHIVE}"), &SIGNED);
        assert!(ran.status == Some(3) && ran.stdout.contains("absent from the archive"), "{ran:?}");
    }
}

#[test]
fn a_role_is_asked_for_only_with_the_option() {
    let case = Case::default();
    let scratch = &case.scratch;
    let role = json!({"AccessKeyId": "role-key", "SecretAccessKey": "secret", "Token": "token", "Expiration": "2100-01-01T00:00:00Z"});
    let metadata = HttpServer::start(move |head, _| match head.split(' ').nth(1).unwrap() {
        "/latest/api/token" | "/latest/meta-data/iam/security-credentials/" => (200, b"name".to_vec()),
        _ => (200, role.to_string().into_bytes()),
    });
    let script = "openssl req -x509 -newkey rsa:2048 -nodes -keyout sts.key -out sts.pem -subj /CN=sts \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false; echo -n signed-token > token";
    scratch.shell(script).success();
    let assumed = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>web-key</AccessKeyId>\
        <SecretAccessKey>secret</SecretAccessKey><SessionToken>token</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>\
        </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";
    let sts =
        HttpServer::start_with_tls(&scratch.path("sts.pem"), &scratch.path("sts.key"), |_, _| (200, assumed.into()));
    let storage = HttpServer::start(|_, _| (403, Vec::new()));

    let (sts_url, storage_url) = (sts.url().replace("http", "https"), storage.url());
    // Every source has an address on loopback, whether or not it should be used.
    let ask = |line: &str, variables: &[(&str, &str)]| {
        let mut command = scratch.winseal(&split(line));
        command.env_clear().env("AWS_ENDPOINT_URL", &storage_url).env("SSL_CERT_FILE", scratch.path("sts.pem"));
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url() + "/").env("AWS_ENDPOINT_URL_STS", &sts_url);
        run(command.envs(variables.iter().copied()))
    };
    let commands = [
        "archive --dir store --to s3://logs",
        "verify s3://logs --key auditor.key",
        "prune --dir store -n --max-size 1 --only-archived s3://logs",
    ];
    let web_identity = [("AWS_WEB_IDENTITY_TOKEN_FILE", "token"), ("AWS_ROLE_ARN", "arn:aws:iam::1:role/logs")];
    commands
        .iter()
        .for_each(|line| ask(line, &web_identity).refusal(&["AWS_ACCESS_KEY_ID is not set", "--credential-chain"]));
    assert_eq!([&metadata, &sts, &storage].map(|server| server.heads().len()), [0; 3]);

    let pod_url = metadata.url() + "/pod";
    let pod_identity =
        [("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*pod_url), ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token")];
    let fixed = [("AWS_ACCESS_KEY_ID", "fixed-key"), ("AWS_SECRET_ACCESS_KEY", "secret")];
    for (variables, key) in
        [(&fixed[..], "fixed-key"), (&web_identity, "web-key"), (&pod_identity, "role-key"), (&[], "role-key")]
    {
        assert_eq!(metadata.heads().is_empty(), !variables.is_empty());
        for line in commands {
            let before = storage.heads().len();
            ask(&format!("{line} --credential-chain"), variables).refusal(&["403"]);
            assert!(storage.heads()[before].contains(&format!("Credential={key}/")), "{:?}", storage.heads());
        }
    }
    assert!(sts.heads()[0].contains("WebIdentityToken=signed-token") && metadata.heads()[0].starts_with("GET /pod"));
}
