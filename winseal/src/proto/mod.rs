//! Keys, formats and checks, with no I/O, clock or randomness. docs/format.md is the specification.

pub mod acknowledgement;
pub mod app;
pub mod bytes;
pub mod chain;
pub mod checkpoint;
pub mod container;
pub mod epoch;
pub mod event;
pub mod finding;
pub mod ledger;
pub mod listing;
pub mod manifest;
pub mod note;
pub mod opening;
pub mod pack;
pub mod period;
pub mod presence;
pub mod ratchet;
pub mod segment;
pub mod ship;
pub mod text;
pub mod wire;

/// The version of everything that is stored.
pub const FORMAT_VERSION: u16 = 1;

/// A SHA-256 digest.
pub type Digest = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Digest {
    let mut digest = [0; 32];
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    digest
}
