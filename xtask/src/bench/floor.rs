//! The least that any recorder can cost: a `sys_exit` program that returns at once.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Result, ensure};

const PROG_LOAD: u32 = 5;
const RAW_TRACEPOINT_OPEN: u32 = 17;
const TYPE_RAW_TRACEPOINT: u64 = 17;

/// `r0 = 0; exit`
const PROGRAM: [u64; 2] = [0xb7, 0x95];

/// The program stays attached until the result is dropped.
pub fn attach() -> Result<OwnedFd> {
    let instructions = PROGRAM;
    let type_and_length = TYPE_RAW_TRACEPOINT | (instructions.len() as u64) << 32;
    let program = bpf(PROG_LOAD, &[type_and_length, instructions.as_ptr() as u64, c"GPL".as_ptr() as u64])?;
    bpf(RAW_TRACEPOINT_OPEN, &[c"sys_exit".as_ptr() as u64, program.as_raw_fd() as u64])
}

fn bpf(command: u32, attributes: &[u64]) -> Result<OwnedFd> {
    // SAFETY: both commands only read the attributes and the live memory that they point to.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    ensure!(fd >= 0, "cannot attach an empty BPF program: {}", std::io::Error::last_os_error());
    // SAFETY: the kernel has just given us this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
