//! The files of a store's folder at one moment, so that a reader who takes long still sees one state of it.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use winseal_format::manifest::part_number;
use winseal_format::names::NODE_FILE;
use winseal_format::segment::OPENING_EXTENSION;
use winseal_format::text::is_plain_name;
use winseal_verify::source::Version;

use crate::files::{Error, metadata_in};
use crate::wire::message::is_segment_name;
use crate::wire::reading::{FileState, Files};

/// Files come and go seldom, unless an agent floods its folder with them.
const MOST_TRIES: usize = 8;

/// The manifest knows of every file, and every file is as long as the manifest says.
pub fn snapshot(folder: &Path) -> Result<Files, Error> {
    let (mut before, mut tries) = (metadata_in(folder)?, 0);
    loop {
        let (manifest, mut after) = (metadata_in(folder)?, metadata_in(folder)?);
        tries += 1;
        if before.keys().eq(after.keys()) || tries == MOST_TRIES {
            after.extend(manifest.into_iter().filter(|(name, _)| part_number(name).is_some()));
            // A segment that is a link counts as there, as it does for a reader of the folder.
            let follow = |(name, file): (String, Metadata)| match file.is_symlink() {
                true => folder.join(&name).metadata().ok().filter(Metadata::is_file).map(|file| (name, file)),
                false => Some((name, file)),
            };
            return Ok(states(after.into_iter().filter_map(follow).collect()));
        }
        before = after;
    }
}

pub fn version_of(file: &Metadata) -> Version {
    (file.ino(), file.ctime(), file.ctime_nsec())
}

/// Whether a file of this name belongs to the log in a host's folder. The signing key is no such file.
pub fn is_log_file(name: &str) -> bool {
    is_segment_name(name) || is_small_file(name) || part_number(name).is_some()
}

/// One that is neither a segment nor part of a manifest, and that never changes.
pub fn is_small_file(name: &str) -> bool {
    name == NODE_FILE || is_plain_name(name) && name.rsplit_once('.').is_some_and(|(_, end)| end == OPENING_EXTENSION)
}

fn states(files: BTreeMap<String, Metadata>) -> Files {
    let state = |file: Metadata| FileState {
        len: file.len(),
        version: version_of(&file),
        is_whole: file.permissions().readonly(),
    };
    files.into_iter().map(|(name, file)| (name, state(file))).collect()
}
