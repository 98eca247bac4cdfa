//! Reading logs. Everything that shows a record gets it from the verifier.

pub mod address;
mod catalog;
mod chain;
mod custody;
pub mod decode;
mod expectations;
pub mod family;
pub mod feed;
pub mod filter;
pub mod inventory;
mod keys;
mod merge;
mod order;
pub mod page;
pub mod print;
pub mod report;
mod run;
mod scope;
mod segment;
pub mod trace;
mod verify;

pub use order::{Extent, RunIdentity, Sink};
pub use verify::{Progress, Request, verify};
