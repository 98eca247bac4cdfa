//! What events say.

mod processes;
mod scope;
