//! The options that are off by default. Held execs are tested in the guest.

mod entries;
mod lanes;
