//! Checks winseal's logs: bytes and keys in, verified records and findings out. Start at [`verify`].
//!
//! A log passes through these modules in this order:
//!
//! 1. `catalog` sorts the files of a [`source`] into chains, runs and segments.
//! 2. `manifests` holds each server's folder against what the server signed.
//! 3. `scope` leaves out what is provably outside the period.
//! 4. `segment` turns the copies of a segment into spans of blocks, and `run` gives those to a `checker`.
//! 5. For each record, `run_keys` checks the tag, and [`ledger`] that every number is there once.
//! 6. `chain` judges how the runs follow each other, and what vouches for the last.
//! 7. [`report`] collects the findings, and a [`sink`] gets the records in order.
//!
//! A [`tail`] and [`read_again`] use the same checker to hand records on sooner. Neither gives a verdict.
//! A [`bundle`] goes the same way with no key that checks tags. A [`witness`] takes only the second step.
//!
//! It is `no_std`, so it has no files, clock, network or threads of its own. It is not a public API.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

pub mod bundle;
mod catalog;
mod chain;
mod checker;
mod chosen;
mod expectations;
pub mod finding;
mod from_std;
pub mod identities;
pub mod ledger;
mod linkage;
mod links;
pub mod listings;
mod logs;
mod manifests;
mod merge;
mod not_checked;
mod order;
pub mod period;
mod presence;
pub mod report;
pub mod request;
mod run;
mod run_keys;
mod scope;
mod segment;
pub mod server_keys;
pub mod sink;
pub mod source;
pub mod tail;
pub mod timestamps;
pub mod witness;
pub mod wording;
pub mod workers;

pub use chosen::{Chosen, read_again};
pub use logs::{Error, export, verify};

#[cfg(test)]
mod tests;
