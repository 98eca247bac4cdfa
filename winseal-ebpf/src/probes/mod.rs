//! The programs' entry points, by family.

mod agent;
mod process;
mod syscall;
