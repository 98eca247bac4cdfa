//! What an archive holds of a store, so that `prune` removes nothing else.

use std::collections::BTreeMap;

use winseal_format::listing::Listed;
use winseal_format::manifest::{Mark, part_name};

/// By folder and name, the length of each file.
#[derive(Default)]
pub struct Archived(pub BTreeMap<(String, String), u64>);

impl Archived {
    /// Whether it has all of a segment, and the manifest as far as that is signed for.
    pub fn has_segment(&self, folder: &str, name: &str, listed: &Listed, bytes: u64) -> bool {
        let Mark { part, offset } = listed.last.mark;
        bytes == 0 || self.len_of(folder, name) == Some(bytes) && self.len_of(folder, &part_name(part)) >= Some(offset)
    }

    pub fn len_of(&self, folder: &str, name: &str) -> Option<u64> {
        self.0.get(&(folder.to_owned(), name.to_owned())).copied()
    }
}
