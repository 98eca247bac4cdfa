//! Reads the parts of a folder's manifest.

use alloc::collections::BTreeSet;

use winseal_format::listing::Listing;
use winseal_format::manifest::{Cursor, Entry, MAX_PART_BYTES, Mark, part_name, part_number};
use winseal_format::prelude::*;

use crate::source::{Failure, Location, Source, Stretch};

/// It goes on from where `earlier` ends. `None` if the folder has no manifest.
pub fn read_listing(
    source: &dyn Source,
    folder: &Location,
    earlier: Option<Listing>,
    mut visit: impl FnMut(&Cursor, i64, Entry),
) -> Result<Option<Listing>, Failure> {
    let mut listing = earlier;
    for (start, stretch) in unread_parts(source, folder, listing.as_ref())? {
        let (bytes, listing) = (source.read(&stretch)?, listing.get_or_insert_default());
        match start.offset {
            0 => listing.take_part(start.part, &bytes, &mut visit),
            _ => listing.take_more(&bytes, &mut visit),
        }
    }
    Ok(listing)
}

/// Each with where it starts.
pub fn unread_parts(
    source: &dyn Source,
    folder: &Location,
    earlier: Option<&Listing>,
) -> Result<Vec<(Mark, Stretch)>, Failure> {
    let end = earlier.map(|listing| listing.end.mark).unwrap_or_default();
    let parts = parts_in(source, folder)?.split_off(&end.part).into_iter();
    let starts = parts.map(|part| end.max(Mark { part, offset: 0 }));
    Ok(starts.map(|start| (start, rest_of_part(folder, start))).collect())
}

pub fn parts_in(source: &dyn Source, folder: &Location) -> Result<BTreeSet<u64>, Failure> {
    Ok(source.files_in(folder)?.keys().filter_map(|name| part_number(name)).collect())
}

pub fn rest_of_part(folder: &Location, Mark { part, offset }: Mark) -> Stretch {
    Stretch { file: folder.join(&part_name(part)), offset, most: MAX_PART_BYTES.saturating_sub(offset as usize) }
}
