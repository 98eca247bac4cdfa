//! What recorded processes do.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A child process that must be joined.
#[must_use]
pub struct Forked(pub u32);

/// Runs `work` in a process of its own, which has one thread.
pub fn fork(work: impl FnOnce()) -> Forked {
    // SAFETY: glibc's allocator survives a fork, and the child never returns into the test harness.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    if pid > 0 {
        return Forked(pid as u32);
    }
    // The harness's capture of the message would die with this process.
    std::panic::set_hook(Box::new(|panic| drop(writeln!(std::io::stderr(), "the workload {panic}"))));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    // SAFETY: ends only this process, without the harness's exit handlers.
    unsafe { libc::_exit(outcome.is_err().into()) }
}

/// Other tests wait for the ends of their pipes to close.
pub(crate) fn close_inherited() {
    // SAFETY: workloads use only descriptors that they open themselves.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

impl Forked {
    /// Waits for it to succeed, and returns its pid.
    #[track_caller]
    pub fn join(self) -> u32 {
        let pid = self.0;
        assert_eq!(self.wait(), 0, "the workload failed");
        pid
    }

    /// Returns its wait status.
    pub fn wait(self) -> i32 {
        let pid = rustix::process::Pid::from_raw(self.0 as i32);
        rustix::process::waitpid(pid, rustix::process::WaitOptions::empty()).unwrap().unwrap().1.as_raw()
    }
}

/// A value that can be a syscall's argument.
pub trait Word {
    fn word(&self) -> u64;
}

macro_rules! integer_words {
    ($($integer:ty),*) => {$(
        impl Word for $integer {
            fn word(&self) -> u64 {
                *self as u64
            }
        }
    )*};
}
integer_words!(i32, u32, i64, u64, usize);

impl Word for &CStr {
    fn word(&self) -> u64 {
        // A probe cannot read a page that nobody has touched, and a refused call does not touch it.
        std::hint::black_box(CString::from(std::hint::black_box(*self)));
        self.as_ptr() as u64
    }
}

impl<T> Word for *const T {
    fn word(&self) -> u64 {
        *self as u64
    }
}

impl<T> Word for *mut T {
    fn word(&self) -> u64 {
        *self as u64
    }
}

/// Makes the syscall of this name, and returns its result or the negative errno.
#[macro_export]
macro_rules! sys {
    ($name:ident $(, $argument:expr)*) => {
        $crate::workload::syscall($crate::workload::number(stringify!($name)), &[$($crate::workload::Word::word(&$argument)),*])
    };
}

pub fn number(name: &str) -> i64 {
    name.parse::<syscalls::Sysno>().unwrap_or_else(|()| panic!("{name} is not a syscall here")).id().into()
}

/// Only for forked workloads: it passes on whatever addresses it is given.
pub fn syscall(number: i64, arguments: &[u64]) -> i64 {
    let argument = |position: usize| arguments.get(position).copied().unwrap_or(0);
    // SAFETY: tests pass addresses of live buffers, or bad ones for the kernel to refuse.
    match unsafe { libc::syscall(number, argument(0), argument(1), argument(2), argument(3), argument(4), argument(5)) }
    {
        -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap()),
        result => result,
    }
}

pub fn c_string(text: impl AsRef<std::ffi::OsStr>) -> CString {
    CString::new(text.as_ref().as_bytes()).unwrap()
}

/// Moves to the `nth` CPU that this process may use.
pub fn pin_to_cpu(nth: usize) {
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).nth(nth).expect("the tests need two CPUs");
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).unwrap();
}

/// Makes exactly `count` one-byte writes.
pub fn write_bytes(file: BorrowedFd, count: u64) {
    for _ in 0..count {
        assert_eq!(syscall(libc::SYS_write, &[file.as_raw_fd() as u64, c"x".word(), 1]), 1);
    }
}

/// Maps a file without touching it.
pub fn map_untouched(file: BorrowedFd) -> u64 {
    syscall(libc::SYS_mmap, &[0, 4096, libc::PROT_READ as u64, libc::MAP_PRIVATE as u64, file.as_raw_fd() as u64, 0])
        as u64
}

/// A copy of the bytes at an address that fits in 32 bits.
#[cfg(target_arch = "x86_64")]
pub fn in_low_memory(bytes: &[u8]) -> u32 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT;
    let page = syscall(libc::SYS_mmap, &[0, 4096, 3, flags as u64, u64::MAX, 0]);
    assert!(page > 0 && bytes.len() < 4096);
    // SAFETY: a fresh page that is large enough.
    unsafe { (page as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    page as u32
}

/// Makes an i386 call from this 64-bit process, with junk in the upper half of its first argument.
#[cfg(target_arch = "x86_64")]
pub fn int_0x80(number: u32, arguments: [u32; 5]) -> i32 {
    let result: i32;
    // SAFETY: as for `syscall`. LLVM keeps rbx for itself, so it is swapped in and out.
    unsafe {
        std::arch::asm!(
            "xchg rbx, {first}", "int 0x80", "xchg rbx, {first}",
            first = inout(reg) u64::from(arguments[0]) | 0xdead << 32 => _,
            inout("eax") number => result, in("ecx") arguments[1], in("edx") arguments[2], in("esi") arguments[3], in("edi") arguments[4],
            lateout("r8") _, lateout("r9") _, lateout("r10") _, lateout("r11") _,
        );
    }
    result
}

/// Submits one operation, and returns its result.
pub fn submit(ring: &mut io_uring::IoUring, operation: &io_uring::squeue::Entry) -> i32 {
    // SAFETY: the operation's buffers outlive this call, which waits for it to complete.
    unsafe { ring.submission().push(operation) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    ring.completion().next().unwrap().result()
}
