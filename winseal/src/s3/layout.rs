//! Which objects of an archive stand for which files. A file that may still grow is stored as `NAME.LENGTH`.

use std::collections::BTreeMap;

use winseal_format::manifest::part_number;
use winseal_format::names::host_of;
use winseal_format::segment::MAX_SEGMENT_BYTES;

use crate::files::snapshot::is_log_file;

pub struct Object {
    /// Relative to the prefix.
    pub key: String,
    pub len: u64,
    /// Seconds since 1970.
    pub modified: i64,
}

/// By folder and name, the objects of each file. The last is the file: the whole one, or else the longest.
///
/// Whoever can write to the bucket must not choose our paths, so all other objects are left out.
pub fn files_of(objects: Vec<Object>) -> BTreeMap<(String, String), Vec<Object>> {
    let mut files = BTreeMap::<_, Vec<Object>>::new();
    for object in objects.into_iter().filter(|object| (1..=MAX_SEGMENT_BYTES as u64).contains(&object.len)) {
        let (folder, name) = object.key.split_once('/').unwrap_or(("", &object.key));
        let name = name.strip_suffix(&format!(".{}", object.len)).unwrap_or(name);
        if if folder.is_empty() { part_number(name).is_some() } else { host_of(folder).is_some() && is_log_file(name) }
        {
            files.entry((folder.to_owned(), name.to_owned())).or_default().push(object);
        }
    }
    for ((_, name), objects) in &mut files {
        objects.sort_by_key(|object| (object.key.ends_with(name), object.len));
    }
    files
}
