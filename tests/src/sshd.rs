//! Debian's sshd on loopback, with `winseal receive` as the forced command.

use std::process::Command;

use crate::{Scratch, Service, binary, free_port, remote_options};

pub struct Sshd {
    pub service: Service,
    pub port: u16,
}

impl Sshd {
    /// Makes the files that [`Server::start`](crate::Server::start) does. `settings` go into sshd_config.
    pub fn start(scratch: &Scratch, settings: &str) -> Self {
        Self::authorize(scratch, &scratch.make_ssh_keys());
        Self::with_keys(scratch, settings)
    }

    /// The same, where those files are there.
    pub fn with_keys(scratch: &Scratch, settings: &str) -> Self {
        let (root, port) = (scratch.root().display(), free_port());
        let config = format!(
            "{settings}\nListenAddress 127.0.0.1:{port}\nHostKey {root}/host.key\nAuthorizedKeysFile {root}/authorized_keys\n\
             PidFile none\nStrictModes no\nPermitRootLogin forced-commands-only\nAuthenticationMethods publickey\n"
        );
        scratch.write("sshd_config", config);
        std::fs::create_dir_all("/run/sshd").unwrap();
        let mut command = Command::new("/usr/sbin/sshd");
        let mut service =
            Service::spawn(command.args(["-D", "-e", "-f", &scratch.text("sshd_config")]), scratch.path("sshd.err"));
        service.wait_for_message("Server listening");
        Self { service, port }
    }

    /// Writes authorized_keys with the line that the docs give.
    pub fn authorize(scratch: &Scratch, public_key: &str) {
        let (winseal, root) = (binary(), scratch.root().display());
        let command =
            format!("{} receive --dir {root}/store --authorized-keys {root}/authorized_keys", winseal.display());
        scratch.write("authorized_keys", format!("restrict,command=\"{command}\" {public_key}\n"));
    }

    pub fn agent_options(&self) -> Vec<String> {
        remote_options(self.port)
    }
}
