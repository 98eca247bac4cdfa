//! Reading logs. Everything that shows a record gets it from the verifier.

mod catalog;
pub mod decode;
mod keys;
mod order;
pub mod print;
pub mod report;
mod run;
mod segment;
mod verify;

pub use order::{RunIdentity, Sink};
pub use verify::{Request, verify};
