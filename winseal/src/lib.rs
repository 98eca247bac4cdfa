//! The parts of the `winseal` binary. The library exists for its tests and is not a public API:
//! scripts and programs should use the command line and the formats in docs/.
//!
//! Imports point one way, which `cargo xtask check` enforces. docs/architecture.md has the map.

#![doc(hidden)]

pub mod agent;
pub mod cli;
pub mod events;
pub mod export;
pub mod files;
#[cfg(feature = "http")]
pub mod http;
pub mod investigate;
#[expect(unsafe_code, reason = "the one module that talks to the kernel through raw memory")]
pub mod kernel;
pub mod monitor;
pub mod places;
#[cfg(feature = "s3")]
pub mod s3;
pub mod server;
pub mod ssh;
pub mod wire;
