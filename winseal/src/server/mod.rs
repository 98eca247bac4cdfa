//! The server: takes agents' segments and can only append them. Only its operator can remove any.

pub mod metrics;
pub mod receive;
pub mod retention;
mod send;
pub mod store;
pub mod witness;
