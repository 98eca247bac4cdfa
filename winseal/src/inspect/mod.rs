//! Reading logs. Everything that shows a record gets it from the verifier.

mod catalog;
mod chain;
mod custody;
pub mod decode;
pub mod inventory;
mod keys;
mod order;
pub mod print;
pub mod report;
mod run;
mod segment;
mod verify;

pub use order::{RunIdentity, Sink};
pub use verify::{Request, verify};
