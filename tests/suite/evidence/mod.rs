//! What an outsider can check: bundles, the witness and its timestamps.

mod cheating;
mod export;
mod timestamps;
mod witness;
