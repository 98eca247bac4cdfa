//! Events as text, JSON, ECS, CSV and Parquet, once or as a feed, and segments as a bundle.
//!
//! Recorded text is hostile, and stays text.

pub mod bundle;
mod columns;
mod csv;
mod ecs;
pub mod feed;
mod json;
pub mod output;
#[cfg(feature = "parquet")]
pub mod parquet;
pub mod printer;
mod text;
