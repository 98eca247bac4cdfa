//! `winseal serve` on loopback, with the files that an agent needs to reach it.

use crate::{Scratch, Service, free_port};

pub struct Server<'a> {
    scratch: &'a Scratch,
    pub service: Service,
    folder: String,
    pub port: u16,
    options: Vec<String>,
}

/// The options of an agent that ships to a port of loopback.
pub fn remote_options(port: u16) -> Vec<String> {
    let line = format!("--remote ssh://root@127.0.0.1:{port} --ssh-key agent.key --known-hosts known_hosts");
    line.split(' ').map(str::to_owned).collect()
}

impl<'a> Server<'a> {
    pub fn start(scratch: &'a Scratch) -> Self {
        Self::start_with(scratch, &[])
    }

    /// Makes `host.key`, `host.pub`, `agent.key`, `authorized_keys` and `known_hosts`, and stores into `store`.
    pub fn start_with(scratch: &'a Scratch, options: &[&str]) -> Self {
        scratch.write("authorized_keys", scratch.make_ssh_keys());
        Self::with_keys(scratch, options)
    }

    /// The same, where those files are there.
    pub fn with_keys(scratch: &'a Scratch, options: &[&str]) -> Self {
        let (port, options) = (free_port(), options.iter().map(ToString::to_string).collect::<Vec<_>>());
        Self { scratch, service: spawn(scratch, "store", port, &options), folder: "store".to_owned(), port, options }
    }

    /// Another with the same keys, which stores into the given folder.
    pub fn sibling(&self, folder: &str) -> Self {
        let port = free_port();
        let service = spawn(self.scratch, folder, port, &self.options);
        Self { scratch: self.scratch, service, folder: folder.to_owned(), port, options: self.options.clone() }
    }

    pub fn agent_options(&self) -> Vec<String> {
        remote_options(self.port)
    }

    pub fn kill(&mut self) {
        self.service.kill();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.service = spawn(self.scratch, &self.folder, self.port, &self.options);
    }
}

fn spawn(scratch: &Scratch, folder: &str, port: u16, options: &[String]) -> Service {
    let mut command =
        scratch.winseal(&["serve", "--dir", folder, "--host-key", "host.key", "--authorized-keys", "authorized_keys"]);
    command.arg(format!("--listen=127.0.0.1:{port}")).args(options);
    let mut service = Service::spawn(&mut command, scratch.path(&format!("{}.err", folder.replace("store", "server"))));
    service.wait_for_message("listening on");
    service
}
