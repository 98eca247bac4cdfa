//! SeaweedFS's S3 server on loopback.

use std::process::Command;

use serde_json::json;

use crate::{Ran, Scratch, Service, free_port, run, wait_until};

const KEY_ID: &str = "test-key";
const SECRET: &str = "test-secret";

pub struct S3 {
    _service: Service,
    pub endpoint: String,
}

impl S3 {
    pub fn start(scratch: &Scratch) -> Self {
        let weed = std::env::var_os("WINSEAL_TEST_WEED")
            .expect("run the tests with `cargo xtask test`, which installs SeaweedFS");
        let identity = json!({"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin", "Read", "Write", "List"]});
        scratch.write("s3.json", json!({"identities": [identity]}).to_string());
        std::fs::create_dir(scratch.path("s3")).unwrap();
        let mut command = Command::new(weed);
        command.current_dir(scratch.root()).args(
            "-logtostderr server -dir=s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none -master.telemetry=false \
             -master.volumeSizeLimitMB=64 -volume.max=100 -volume.minFreeSpace=1MiB -s3 -s3.config=s3.json -s3.port.iceberg=0 \
             -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
                .split(' '),
        );
        let port = free_port();
        command.args([format!("-s3.port={port}"), format!("-s3.port.grpc={}", free_port())]);
        for part in ["master", "volume", "filer"] {
            command.args([format!("-{part}.port={}", free_port()), format!("-{part}.port.grpc={}", free_port())]);
        }
        let mut service = Service::spawn(&mut command, scratch.path("s3.err"));
        service.wait_for_message("Start Seaweed S3 API Server");
        let s3 = Self { _service: service, endpoint: format!("http://127.0.0.1:{port}") };
        wait_until("S3 answers", || s3.request("GET", "", &[]).contains("ListAllMyBucketsResult"));
        s3
    }

    /// Asks with curl, and returns the headers and body of the answer.
    pub fn request(&self, method: &str, path: &str, headers: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--include",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--request",
            method,
        ]);
        curl.args(["--user", &format!("{KEY_ID}:{SECRET}"), "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        curl.args(headers.iter().flat_map(|header| ["--header", header])).arg(format!("{}/{path}", self.endpoint));
        run(&mut curl).stdout
    }

    /// As lines of an environment file.
    pub fn credentials(&self) -> String {
        format!("AWS_ACCESS_KEY_ID={KEY_ID}\nAWS_SECRET_ACCESS_KEY={SECRET}\n")
    }

    pub fn command(&self, scratch: &Scratch, arguments: &[&str]) -> Command {
        let mut command = scratch.winseal(&[arguments, &["--endpoint", &self.endpoint]].concat());
        command.env_clear().env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", SECRET);
        command
    }

    pub fn archive_command(&self, scratch: &Scratch, options: &[&str]) -> Command {
        self.command(scratch, &[&["archive"], options].concat())
    }

    pub fn archive(&self, scratch: &Scratch, options: &[&str]) -> Ran {
        run(&mut self.archive_command(scratch, options))
    }
}
