//! What the operator does with old segments.

#[cfg(feature = "s3")]
pub mod archive;
pub mod archived;
pub mod prune;
