//! Asks the scheduler to run the calling thread soon after it wakes.

use std::io;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The shortest that Linux allows. From 6.12 on, a thread with a shorter slice goes first when it wakes.
const SHORT_SLICE_NS: u64 = 100_000;
const FAVOURED_NICE: i32 = -10;

/// Ahead of every ordinary thread, in whatever cgroup, and behind every other real-time one.
pub fn make_realtime() -> io::Result<()> {
    set(libc::sched_attr { sched_policy: libc::SCHED_FIFO as u32, sched_priority: 1, ..ordinary(0) })
}

/// A large share of its cgroup's time, which still leaves some to others.
pub fn make_favoured() -> io::Result<()> {
    set(ordinary(FAVOURED_NICE))
}

/// The same share as before, in shorter turns. It needs no privilege.
pub fn make_prompt() -> io::Result<()> {
    set(ordinary(rustix::process::getpriority_process(None)?))
}

/// False if whoever started us chose a policy.
pub fn has_default_policy() -> bool {
    // SAFETY: takes no memory.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) == libc::c_long::from(libc::SCHED_OTHER) }
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn ordinary(nice: i32) -> libc::sched_attr {
    libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        // Neither the threads that sync nor a recorded command may inherit any of this.
        sched_flags: libc::SCHED_FLAG_RESET_ON_FORK as u64,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: SHORT_SLICE_NS,
        sched_deadline: 0,
        sched_period: 0,
    }
}

fn set(attributes: libc::sched_attr) -> io::Result<()> {
    // SAFETY: the kernel reads `size` bytes of the attributes, which outlive the call.
    let result = unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
