//! `cargo xtask install-test`: what `dist` built, installed in a Debian guest that is also a Kubernetes node.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::dist::image::Image;
use crate::shell::{CommandExt, command, require_root, target_dir};
use crate::tools::{HELM, SEAWEEDFS, cache_dir, conda_program, debian_packages, unpacked_debian_package};
use crate::vm::kernel::{self, Kernel};
use crate::vm::matrix::{AMD64, SID};
use crate::vm::{TIME_LIMIT, fault};
use crate::{dist, rig};

const GUEST_PACKAGES: &str = "bpftool,containerd,containernetworking-plugins,dbus,iproute2,iptables,kmod,man-db,\
    openssh-server,procps,rpm,runc,systemd-sysv";
/// Raise it with any change to the disk.
const DISK_VERSION: u32 = 2;
const HOST_PROGRAMS: [(&str, &str); 7] = [
    ("etcd=3", "etcd"),
    ("kubernetes-client=1.34", "kubectl"),
    ("kubernetes-server=1.34", "kube-apiserver"),
    ("kubernetes-server=1.34", "kube-controller-manager"),
    ("kubernetes-server=1.34", "kube-scheduler"),
    (HELM, "helm"),
    (SEAWEEDFS, "weed"),
];
const GUEST_PROGRAMS: [(&str, &str); 2] = [("kubernetes-node=1.34", "kubelet"), ("coredns=1", "coredns")];

pub fn run(names: &[&str]) -> Result<()> {
    require_root("building the guest")?;
    install_packages()?;
    let (is_on_sid, names) = names.strip_prefix(&["sid"]).map_or((false, names), |names| (true, names));
    test(&make_kit(is_on_sid)?, names)
}

/// All that [`make_kit`] needs from apt, which only one process at a time can use.
pub fn install_packages() -> Result<()> {
    debian_packages(&[AMD64.packages, dist::PACKAGES, &["mmdebstrap", "openssh-client", "openssl"]].concat())
}

/// A folder with the release, the guest, and the programs of a cluster.
pub fn make_kit(node_is_on_sid: bool) -> Result<PathBuf> {
    // The newest preempts probes and restricts perf events, so it asks the most of the unit and the chart. But an
    // emulated node takes three times as long on it, so the chart gets it only on request.
    let (stable, newest) = (kernel::fetch(&AMD64, AMD64.guests[0].source)?, kernel::fetch(&AMD64, SID)?);
    let node_kernel = if node_is_on_sid { &newest } else { &stable };

    let kit = target_dir().join("vm/kit");
    fs::remove_dir_all(&kit).ok();
    fs::create_dir_all(&kit)?;
    let busybox = kernel::userland(&AMD64)?.join("bin/busybox");
    let mut links = vec![("disk", disk([&stable, &newest])?), ("dist", dist::folder())];
    links.extend([("kernel", newest.image.clone()), ("node-kernel", node_kernel.image.clone())]);
    links.push(("promtool", unpacked_debian_package("prometheus")?.join("usr/bin/promtool")));
    for (package, program) in HOST_PROGRAMS {
        links.push((program, conda_program(package, program)?));
    }
    for (name, target) in links.into_iter().chain([("busybox", busybox.clone())]) {
        std::os::unix::fs::symlink(target, kit.join(name))?;
    }
    shell_image(&busybox, &kit.join("shell-image.tar"))?;
    dist::run().map(|()| kit)
}

pub fn test(kit: &Path, names: &[&str]) -> Result<()> {
    rig::checked_cargo("build").run()?;
    let cargo = rig::checked_cargo("test");
    let mut tests = command(&format!("timeout {} cargo", TIME_LIMIT.as_secs()));
    tests
        .args(cargo.get_args())
        .envs(cargo.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .args(["--test", "installed", "--"])
        .args(["--test-threads", "1", "--nocapture"])
        .args(names)
        .env("WINSEAL_TEST_KIT", kit)
        .env("WINSEAL_TEST_WEED", kit.join("weed"));
    fault::run_tests(&mut tests, &kit.join("test.log"))
}

/// For the tests' pods, and for the container that holds each pod's namespaces.
fn shell_image(busybox: &Path, archive: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    command("install -D").arg(busybox).arg(root.path().join("bin/busybox")).run()?;
    for applet in ["cat", "sh", "sleep", "tar", "touch"] {
        std::os::unix::fs::symlink("busybox", root.path().join("bin").join(applet))?;
    }
    Image { name: "localhost/shell:1", entrypoint: &["/bin/sleep", "1d"], user: "0" }.write(root.path(), archive)
}

/// Debian 12 with a later kernel and containerd, and nothing set up but its network. The tests boot copies of it.
fn disk(kernels: [&Kernel; 2]) -> Result<PathBuf> {
    let disk = cache_dir()?.join(format!("debian-{}-{}-{DISK_VERSION}.img", kernels[0].release, kernels[1].release));
    if disk.exists() {
        return Ok(disk);
    }
    eprintln!("building a Debian system in {}", disk.display());
    let work = tempfile::tempdir_in(cache_dir()?)?;
    let root = work.path().join("root");
    command("mmdebstrap --quiet --variant=apt --include")
        .args([GUEST_PACKAGES, "bookworm"])
        .arg(&root)
        .arg(kernel::mirror()?)
        .run()?;
    fs::create_dir_all(root.join("usr/lib/modules"))?;
    command("cp --archive").args(kernels.map(|kernel| &kernel.modules)).arg(root.join("usr/lib/modules")).run()?;
    // Debian 12's cannot make a mount read-only all the way down.
    command("cp --archive").arg(kernel::from_sid(&AMD64, "containerd")?.join("usr/bin")).arg(root.join("usr")).run()?;
    for (package, program) in GUEST_PROGRAMS {
        fs::copy(conda_program(package, program)?, root.join("usr/local/bin").join(program))?;
    }
    for (place, text) in [
        ("etc/fstab", "/dev/nvme0n1 / ext4 defaults 0 0\n"),
        ("etc/hostname", "guest\n"),
        ("etc/hosts", "127.0.0.1 localhost guest\n"),
        ("etc/resolv.conf", ""),
        ("etc/modules", "virtio_pci\nvirtio_net\noverlay\n"),
        ("etc/systemd/system/guest-network.service", NETWORK_UNIT),
    ] {
        fs::write(root.join(place), text)?;
    }
    let inside = |line: &str| command("chroot").arg(&root).args(line.split(' ')).run();
    kernels.iter().try_for_each(|kernel| inside(&format!("depmod {}", kernel.release)))?;
    inside("systemctl --quiet disable containerd apt-daily.timer apt-daily-upgrade.timer man-db.timer")?;
    inside("systemctl --quiet mask serial-getty@ttyS0 getty@tty1 getty-static")?;
    inside("mkdir -p -m 700 /root/.ssh")?;
    inside("systemctl --quiet enable guest-network")?;
    let partial = work.path().join("disk");
    command("/usr/sbin/mke2fs -q -t ext4 -d").args([&root, &partial]).arg("8G").run()?;
    fs::rename(partial, &disk)?;
    Ok(disk)
}

/// QEMU's user network, which the tests cut off from everything but their own ports.
const NETWORK_UNIT: &str = "[Unit]
Before=network.target
[Service]
Type=oneshot
ExecStart=sh -c 'ip address add 10.0.2.15/24 dev eth0 && ip link set eth0 up && ip route add default via 10.0.2.2'
[Install]
WantedBy=multi-user.target
";
