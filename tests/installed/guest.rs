//! A Debian system in QEMU. Its network reaches only the ports that a test forwards.

use std::process::Command;

use winseal_tests::{Ran, Scratch, Service, free_port};

use crate::{eventually, kit, shell};

pub const ADDRESS: &str = "10.0.2.15";
pub const BUCKET_IN_GUEST: &str = "10.0.2.101:9000";

/// An option of QEMU's user network that leads from an address in the guest to one on loopback.
pub fn forward(in_guest: &str, to: &str) -> String {
    let port = to.rsplit(':').next().unwrap();
    format!(",guestfwd=tcp:{in_guest}-cmd:{} nc 127.0.0.1 {port}", kit("busybox").display())
}

pub struct Guest<'a> {
    scratch: &'a Scratch,
    _qemu: Service,
}

impl<'a> Guest<'a> {
    /// `forwards` are options of QEMU's user network, each after a comma.
    pub fn boot(scratch: &'a Scratch, kernel: &str, forwards: &str) -> Self {
        let port = free_port();
        let config = format!(
            "Host guest\nHostName 127.0.0.1\nPort {port}\nUser root\nIdentityFile login\nIdentitiesOnly yes\nBatchMode yes
            UserKnownHostsFile guest_hosts\nStrictHostKeyChecking accept-new\nConnectTimeout 20\nLogLevel error
            KexAlgorithms curve25519-sha256\nControlMaster auto\nControlPath control\nControlPersist 60"
        );
        scratch.write("ssh_config", config);
        let script = format!(
            "cp --sparse=always {} disk; winseal keygen --ssh --out login > login.pub
            debugfs -w -R 'write login.pub /root/.ssh/authorized_keys' disk",
            kit("disk").display()
        );
        shell(scratch, &script).success();

        let machine = "-cpu max -smp 2 -accel tcg,thread=multi -m 3072 -display none -monitor none -serial file:console.log \
            -no-reboot -drive file=disk,format=raw,if=none,id=disk,cache=unsafe -device nvme,drive=disk,serial=1 \
            -device virtio-net-pci,netdev=net -netdev";
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(machine.split(' ')).current_dir(scratch.root());
        qemu.arg(format!("user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:22{forwards}"));
        qemu.arg("-kernel").arg(kit(kernel));
        qemu.args(["-append", "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 mitigations=off"]);
        let guest = Self { scratch, _qemu: Service::spawn(&mut qemu, scratch.path("qemu.err")) };
        guest.wait("the guest is up", "systemctl is-system-running");
        guest
    }

    pub fn run(&self, script: &str) -> Ran {
        self.scratch.write("script", script);
        // The script is read whole first, so that its commands cannot swallow the rest of it.
        shell(self.scratch, r#"ssh -F ssh_config guest 'sh -ec "$(cat)"' < script"#)
    }

    #[track_caller]
    pub fn wait(&self, what: &str, script: &str) -> String {
        eventually(what, || self.run(script))
    }

    /// Copies files, named as in a shell, to root's home.
    pub fn upload(&self, files: &str) {
        shell(self.scratch, &format!("scp -q -F ssh_config {files} guest:")).success();
    }

    /// Copies a folder into the scratch folder, in the place of an earlier copy.
    pub fn download(&self, folder: &str, name: &str) {
        // Status 1 says that a file grew meanwhile.
        let pack = format!("ssh -F ssh_config guest 'tar -C {folder} -c . || [ $? = 1 ]' > {name}.tar");
        shell(self.scratch, &format!("{pack}; rm -rf {name}; mkdir {name}; tar -C {name} -xf {name}.tar")).success();
    }

    /// Linux 7 preempts raw probes, and Debian keeps perf events for CAP_SYS_ADMIN. Returns the agent's pid.
    pub fn assert_attached_and_unprivileged(&self) -> String {
        const SYS_ADMIN: u64 = 1 << 21;
        assert_eq!(self.run("sysctl -n kernel.perf_event_paranoid").success(), "3");
        let expected = if self.run("uname -r").success().starts_with("6.") { 0 } else { 6 };
        let classic = "$(bpftool prog | grep -c ': tracepoint  name winseal')";
        self.wait("the right probes are attached", &format!("[ {classic} = {expected} ]"));
        let pid = self.run("pgrep -f '^/usr/bin/winseal run'").success();
        let permitted = self.run(&format!("grep CapPrm /proc/{pid}/status | cut -f 2")).success();
        assert_eq!(u64::from_str_radix(&permitted, 16).unwrap() & SYS_ADMIN, 0);
        pid
    }

    /// Waits until the last round of a command with `--every` has ended with status 0.
    pub fn wait_for_success(&self, command: &str, host: &str, port: u16) {
        let scrape = format!(r#"exec 3<> /dev/tcp/{host}/{port}; printf "GET /metrics HTTP/1.0\r\n\r\n" >&3; cat <&3"#);
        let success = format!(r#"winseal_job_exit_status{{command="{command}"}} 0"#);
        self.wait(&format!("{command} succeeds"), &format!("bash -c '{scrape}' | grep '{success}'"));
    }

    pub fn assert_no_probe_is_left(&self) {
        self.wait("no probe is left", "bpftool prog > programs; ! grep winseal programs");
        assert_eq!(self.run("find /sys/fs/bpf -name 'run-*'").success(), "");
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "systemctl --failed; journalctl -n 60 | cut -c -400; tail -n 20 /var/log/containers/winseal*";
            eprintln!("{}\n{}", self.scratch.read("console.log"), self.run(logs).stdout);
        }
    }
}
