//! Reads the files of a manifest, and checkpoints of them.

use std::path::Path;

use winseal_format::checkpoint::Checkpoint;
use winseal_format::listing::Listing;
use winseal_format::manifest::{Cursor, Entry, MAX_PART_BYTES, part_name, part_number};

use crate::files::{Error, files_in, read_start, text_file};

/// The numbers of the parts in a folder, in order.
pub fn parts_in(folder: &Path) -> Result<Vec<u64>, Error> {
    let mut parts: Vec<u64> = files_in(folder)?.keys().filter_map(|name| part_number(name)).collect();
    parts.sort_unstable();
    Ok(parts)
}

/// `None` if the folder has no manifest.
pub fn read(folder: &Path, mut visit: impl FnMut(&Cursor, i64, Entry)) -> Result<Option<Listing>, Error> {
    let parts = parts_in(folder)?;
    let mut listing = Listing::default();
    for number in &parts {
        listing.take_part(*number, &read_part(folder, *number)?, &mut visit);
    }
    Ok((!parts.is_empty()).then_some(listing))
}

/// Only as many of the last parts as it takes to know the last contact and arrival.
pub fn read_latest(folder: &Path) -> Result<Listing, Error> {
    let mut latest = Listing::default();
    for number in parts_in(folder)?.into_iter().rev() {
        let mut listing = Listing::default();
        listing.take_part(number, &read_part(folder, number)?, |_, _, _| {});
        latest.contact = latest.contact.or(listing.contact);
        latest.last_arrival = listing.last_arrival;
        if latest.last_arrival.is_some() {
            break;
        }
    }
    Ok(latest)
}

pub fn read_part(folder: &Path, number: u64) -> Result<Vec<u8>, Error> {
    read_start(&folder.join(part_name(number)), MAX_PART_BYTES)
}

pub fn read_checkpoint(path: &Path) -> Result<Checkpoint, Error> {
    Checkpoint::parse(text_file::entries(&text_file::read(path)?))
        .map_err(|(line, cause)| Error::invalid_line(path, line, cause))
}
