//! The installed files, and the Debian and RPM packages of them.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::dist::{VERSION, architecture, notices};
use crate::shell::{CommandExt, command, files_below};

const FILES: [(&str, &str); 4] = [
    ("packaging/systemd/winseal-agent.service", "usr/lib/systemd/system/winseal-agent.service"),
    ("packaging/systemd/sysusers.conf", "usr/lib/sysusers.d/winseal.conf"),
    ("LICENSE-MIT", "usr/share/doc/winseal/LICENSE-MIT"),
    ("LICENSE-APACHE", "usr/share/doc/winseal/LICENSE-APACHE"),
];
/// These units end with `sandbox.conf`. As a drop-in, it would override what a user's own copy of one allows.
const UNPRIVILEGED_UNITS: [&str; 5] = ["server", "archive", "prune", "witness", "verify"];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/winseal"),
    ("fish", "usr/share/fish/vendor_completions.d/winseal.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_winseal"),
];

pub fn lay_out(root: &Path, program: &Path) -> Result<()> {
    command("install -D").arg(program).arg(root.join("usr/bin/winseal")).run()?;
    for (source, place) in FILES {
        command("install -D --mode 644").arg(source).arg(root.join(place)).run()?;
    }
    let configuration = files_below(Path::new("packaging/config"))?;
    command("install -D --mode 644 --target-directory").arg(root.join("etc/winseal")).args(configuration).run()?;
    for unit in UNPRIVILEGED_UNITS.map(|name| format!("winseal-{name}.service")) {
        let read = |name: &str| fs::read_to_string(Path::new("packaging/systemd").join(name));
        fs::write(root.join("usr/lib/systemd/system").join(&unit), read(&unit)? + &read("sandbox.conf")?)?;
    }
    for (shell, place) in COMPLETIONS {
        command("install -D --mode 644 /dev/null").arg(root.join(place)).run()?;
        fs::write(root.join(place), Command::new(program).args(["completions", shell]).text()? + "\n")?;
    }
    let pages = root.join("usr/share/man/man1");
    Command::new(program).args(["manual", "--out"]).arg(&pages).run()?;
    command("gzip --no-name --best").args(files_below(&pages)?).run()?;
    fs::write(root.join("usr/share/doc/winseal/copyright"), notices::collect()?)?;
    command("chmod --recursive go=rX").arg(root).run()
}

pub fn make_deb(root: &Path, out: &Path) -> Result<()> {
    let bytes = files_below(root)?.iter().map(|path| Ok(path.metadata()?.len())).sum::<Result<u64>>()?;
    let scripts = root.join("DEBIAN");
    command("cp --recursive packaging/debian").arg(&scripts).run()?;
    command("chmod --recursive go=rX").arg(&scripts).run()?;
    let control = fs::read_to_string(scripts.join("control"))?;
    let known = format!("Version: {VERSION}\nArchitecture: {}\nInstalled-Size: {}\n", architecture(), bytes >> 10);
    fs::write(scripts.join("control"), control + &known)?;
    command("dpkg-deb --root-owner-group -Zxz --build").args([root, out]).text().map(drop)
}

pub fn make_rpm(root: &Path, out: &Path) -> Result<()> {
    let work = tempfile::tempdir()?;
    let mut rpmbuild = command("rpmbuild --quiet -bb packaging/rpm/winseal.spec");
    for (name, value) in
        [("_topdir", work.path()), ("_dbpath", &work.path().join("db")), ("_rpmdir", out), ("tree", root)]
    {
        rpmbuild.arg("--define").arg(format!("{name} {}", value.display()));
    }
    rpmbuild.arg("--define").arg(format!("winseal_version {VERSION}")).run()
}
