//! The parts of the `winseal` binary. The library exists for its tests and is not a public API:
//! scripts and programs should use the command line and the formats in docs/.
//!
//! Imports point one way: `cli`, then the roles (`agent`, `server`, `inspect`), then the adapters
//! (`kernel`, `monitor`, `s3`, `ssh`, `store`), then `proto`.

#![doc(hidden)]

pub mod agent;
pub mod cli;
pub mod inspect;
#[expect(unsafe_code, reason = "the one module that talks to the kernel through raw memory")]
pub mod kernel;
pub mod monitor;
pub mod proto;
pub mod s3;
pub mod server;
pub mod ssh;
pub mod store;
