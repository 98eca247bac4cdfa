//! The signals that stop the agent, with their sender.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// The last sender's pid and uid, or [`NO_SENDER`].
static SENDER: AtomicU64 = AtomicU64::new(NO_SENDER);
const NO_SENDER: u64 = u64::MAX;

pub struct StopSignals {
    terminate: tokio::signal::unix::Signal,
    interrupt: tokio::signal::unix::Signal,
    hand_over: Option<tokio::signal::unix::Signal>,
}

pub struct Stop {
    pub signal: Signal,
    pub name: &'static str,
    /// Its pid and uid. `None` when a terminal sent the signal.
    pub sender: Option<(u32, u32)>,
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self { terminate: listen_for(libc::SIGTERM)?, interrupt: listen_for(libc::SIGINT)?, hand_over: None })
    }

    pub fn listen_for_usr1_too(&mut self) -> io::Result<()> {
        listen_for(libc::SIGUSR1).map(|signal| self.hand_over = Some(signal))
    }

    pub async fn next(&mut self) -> Stop {
        let (signal, name) = tokio::select! {
            _ = self.terminate.recv() => (Signal::TERM, "SIGTERM"),
            _ = self.interrupt.recv() => (Signal::INT, "SIGINT"),
            Some(()) = async { self.hand_over.as_mut()?.recv().await } => (Signal::USR1, "SIGUSR1"),
        };
        let sender = SENDER.load(Ordering::SeqCst);
        Stop { signal, name, sender: (sender != NO_SENDER).then_some(((sender >> 32) as u32, sender as u32)) }
    }
}

fn listen_for(number: libc::c_int) -> io::Result<tokio::signal::unix::Signal> {
    // SAFETY: the handler only stores to an atomic. It is registered before tokio's, so it runs first.
    unsafe { signal_hook_registry::register_sigaction(number, remember_sender) }?;
    signal(SignalKind::from_raw(number))
}

fn remember_sender(info: &libc::siginfo_t) {
    // SAFETY: a signal from a process, which has a code of zero or less, has these fields.
    let sender = (info.si_code <= 0).then(|| unsafe { (info.si_pid() as u64) << 32 | u64::from(info.si_uid()) });
    SENDER.store(sender.unwrap_or(NO_SENDER), Ordering::SeqCst);
}

/// For a command with no runtime: the flag is set at SIGTERM or SIGINT, and a second one ends the process.
pub fn stop_flag() -> io::Result<&'static AtomicBool> {
    static IS_STOPPING: AtomicBool = AtomicBool::new(false);
    for number in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the handler only uses an atomic and `_exit`, which are safe in one.
        unsafe {
            signal_hook_registry::register(number, move || {
                if IS_STOPPING.swap(true, Ordering::SeqCst) {
                    libc::_exit(128 + number);
                }
            })
        }?;
    }
    Ok(&IS_STOPPING)
}
