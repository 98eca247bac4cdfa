//! The signals that stop the agent, with their sender.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// The last sender's pid and uid, or [`NO_SENDER`].
static SENDER: AtomicU64 = AtomicU64::new(NO_SENDER);
const NO_SENDER: u64 = u64::MAX;

pub struct StopSignals {
    terminate: tokio::signal::unix::Signal,
    interrupt: tokio::signal::unix::Signal,
}

pub struct Stop {
    pub signal: Signal,
    pub name: &'static str,
    /// Its pid and uid. `None` when a terminal sent the signal.
    pub sender: Option<(u32, u32)>,
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        for number in [libc::SIGTERM, libc::SIGINT] {
            // SAFETY: the handler only stores to an atomic. It is registered before tokio's, so it runs first.
            unsafe { signal_hook_registry::register_sigaction(number, remember_sender) }?;
        }
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) -> Stop {
        let (signal, name) = tokio::select! {
            _ = self.terminate.recv() => (Signal::TERM, "SIGTERM"),
            _ = self.interrupt.recv() => (Signal::INT, "SIGINT"),
        };
        let sender = SENDER.load(Ordering::SeqCst);
        Stop { signal, name, sender: (sender != NO_SENDER).then_some(((sender >> 32) as u32, sender as u32)) }
    }
}

fn remember_sender(info: &libc::siginfo_t) {
    // SAFETY: a signal from a process, which has a code of zero or less, has these fields.
    let sender = (info.si_code <= 0).then(|| unsafe { (info.si_pid() as u64) << 32 | u64::from(info.si_uid()) });
    SENDER.store(sender.unwrap_or(NO_SENDER), Ordering::SeqCst);
}
