//! Reading logs. Everything that shows a record gets it from the verifier.

mod catalog;
mod chain;
mod custody;
pub mod decode;
mod expectations;
pub mod inventory;
mod keys;
mod order;
pub mod print;
pub mod report;
mod run;
mod scope;
mod segment;
mod verify;

pub use order::{RunIdentity, Sink};
pub use verify::{Progress, Request, verify};
