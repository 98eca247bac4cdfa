//! Takes the connections of agents and readers, by itself or behind OpenSSH.

mod admission;
mod connection;
mod forced_command;
mod link;
mod listener;
mod reader;
mod workers;

pub use forced_command::{receive_on_stdio, send_on_stdio};
pub use listener::serve;
