//! The server's files: a folder for each node, and the manifests.

pub mod group;
pub mod manifest;
pub mod node_folder;
pub mod refusal;
pub mod root;
pub mod segment;
