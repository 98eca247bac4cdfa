//! The server: takes agents' segments and can only append them. Only its operator can remove any.

pub mod archive;
pub mod board;
mod forced_command;
mod listener;
pub mod prune;
mod receiver;
mod workers;

use std::time::Duration;

pub use forced_command::receive_on_stdio;
pub use listener::serve;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
