//! `winseal serve` on loopback, with the files that an agent needs to reach it.

use std::fs::File;
use std::process::Child;

use crate::{Scratch, wait_until};

pub struct Server<'a> {
    scratch: &'a Scratch,
    process: Child,
    pub port: u16,
    remote: String,
}

impl<'a> Server<'a> {
    /// Makes `host.key`, `agent.key`, `authorized_keys` and `known_hosts`, and stores into `store`.
    pub fn start(scratch: &'a Scratch) -> Self {
        let host_key = scratch.run(&["keygen", "--ssh", "--out", "host.key"]).success();
        scratch.write("authorized_keys", scratch.run(&["keygen", "--ssh", "--out", "agent.key"]).success());
        let (process, port) = spawn(scratch, 0);
        scratch.write("known_hosts", format!("[127.0.0.1]:{port} {host_key}\n"));
        Self { scratch, process, port, remote: format!("ssh://logs@127.0.0.1:{port}") }
    }

    pub fn agent_options(&self) -> [&str; 6] {
        ["--remote", &self.remote, "--ssh-key", "agent.key", "--known-hosts", "known_hosts"]
    }

    pub fn kill(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.process = spawn(self.scratch, self.port).0;
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(scratch: &Scratch, port: u16) -> (Child, u16) {
    let mut command =
        scratch.winseal(&["serve", "--dir", "store", "--host-key", "host.key", "--authorized-keys", "authorized_keys"]);
    command.arg(format!("--listen=127.0.0.1:{port}")).stderr(File::create(scratch.path("server.err")).unwrap());
    let (mut process, mut port) = (command.spawn().unwrap(), None);
    wait_until("the server listens", || {
        let messages = scratch.read("server.err");
        assert!(process.try_wait().unwrap().is_none(), "the server ended: {messages}");
        port =
            messages.split_once("listening on 127.0.0.1:").and_then(|(_, rest)| rest.split_once(' ')?.0.parse().ok());
        port.is_some()
    });
    (process, port.unwrap())
}
