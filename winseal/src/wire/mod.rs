//! The two ends of a connection, as state machines that take messages and hand out tasks.

pub mod message;
pub mod reading;
mod receiver;
mod sender;
#[cfg(test)]
mod simulation;

pub use receiver::{Receiver, StoreTask, SyncTask, Violation};
pub use sender::{SendError, SendTask, Sender, Spooled};
