//! The programs' entry points, by family.

mod agent;
mod module;
mod process;
mod snapshot;
mod syscall;
mod uring;
