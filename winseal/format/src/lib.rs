//! The stored bytes of winseal's logs, and the keys that derive from a run's secret. docs/format.md is the
//! specification.
//!
//! It is `no_std`, so it has no files, clock or threads. It is not a public API.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

pub mod acknowledgement;
pub mod app;
pub mod bundle;
pub mod bytes;
mod checked_aes;
pub mod checkpoint;
pub mod cipher;
pub mod container;
pub mod epoch;
pub mod event;
pub mod frame;
pub mod listing;
pub mod manifest;
pub mod names;
pub mod note;
pub mod opening;
pub mod pack;
pub mod ratchet;
pub mod secret;
pub mod segment;
pub mod text;

/// What the standard prelude has of `alloc`.
pub mod prelude {
    pub use alloc::borrow::ToOwned;
    pub use alloc::boxed::Box;
    pub use alloc::string::{String, ToString};
    pub use alloc::vec::Vec;
    pub use alloc::{format, vec};
}

/// How a run's segments are stored. One chain can hold runs of both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One = 1,
    Two = 2,
}

impl Version {
    pub const LATEST: Self = Self::Two;

    pub fn from_number(number: u16) -> Option<Self> {
        [Self::One, Self::Two].into_iter().find(|version| *version as u16 == number)
    }
}

/// A SHA-256 digest.
pub type Digest = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Digest {
    let mut digest = [0; 32];
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    digest
}
