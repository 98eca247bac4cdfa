//! Everything that touches BPF, and all `unsafe` code in user space.

pub mod btf;
pub mod cgroup;
pub mod clock;
mod error;
pub mod frame;
mod load;
mod plans;
mod probes;
pub mod secret;
pub mod shared;
pub mod signal;

use std::io;
use std::os::fd::AsRawFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use error::{Error, check_privileges};
pub use load::{Scope, Selection};
pub use probes::Probes;

/// Lets tokio wait for something that owns one descriptor for its whole life.
fn watch_readable<T: AsRawFd>(owner: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: the callers here pass a timer or a ring buffer, whose descriptor stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(owner, Interest::READABLE) }?)
}
