//! `cargo xtask demo`: the main job from end to end, in a folder that is removed afterwards.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::rig::{Rig, build_release};
use crate::shell::{CommandExt, command, require_root};

const SCRIPT: &str = "cat /etc/passwd > loot; tar -cf loot.tar loot; rm loot";

pub fn run() -> Result<()> {
    require_root("the demo")?;
    build_release()?;
    show()
}

pub fn show() -> Result<()> {
    println!("\n# Make keys and start `winseal serve` on loopback.");
    let rig = Rig::start()?;

    println!("\n# Record a command. Each syscall is sealed in the kernel and streamed to the server.");
    println!("$ winseal {} -- sh -c '{SCRIPT}'", rig.agent_line);
    rig.winseal(&rig.agent_line).args(["--", "sh", "-c", SCRIPT]).run()?;

    println!("\n# An intruder wipes the host's log. The server's copy still tells what happened.");
    fs::remove_dir_all(rig.path("host"))?;
    println!("$ rm -r host\n$ winseal show server --key auditor.key | grep loot");
    let events = rig.winseal("show server --key auditor.key").text()?;
    events.lines().filter(|line| line.contains("loot")).for_each(|line| println!("{line}"));
    println!();
    verify(&rig, "server", 0)?;

    println!("\n# Change one bit in a copy of it.");
    command("cp -r").args([rig.path("server"), rig.path("copy")]).run()?;
    let segment = rig.segments("copy")?.pop().context("the server holds no segment")?;
    let mut bytes = fs::read(&segment)?;
    let position = bytes.len() - 600;
    bytes[position] ^= 1;
    fs::write(segment, bytes)?;
    verify(&rig, "copy", 1)
}

fn verify(rig: &Rig, folder: &str, expected: i32) -> Result<()> {
    let line = format!("verify {folder} --key auditor.key");
    println!("$ winseal {line}");
    let status = rig.winseal(&line).status()?;
    ensure!(status.code() == Some(expected), "verify ended with {status}, not {expected}");
    println!("(exit status {expected})");
    Ok(())
}
