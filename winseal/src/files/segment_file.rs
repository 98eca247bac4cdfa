//! What agent, server and reader all do with a segment's file, without any key.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::{Context, SHA256};
use winseal_format::Digest;
use winseal_format::frame::ends_with_end_mark;
use winseal_format::segment::{HeaderError, OPENING_EXTENSION, SegmentHeader};

use crate::files::{Doing, Error, Readers, create_whole_for, read_part, read_start};

pub fn read_header(path: &Path) -> Result<Result<SegmentHeader, HeaderError>, Error> {
    winseal_verify::source::read_header(|most| read_start(path, most))
}

/// Whether it ends with an end mark, and so grows no more.
pub fn is_ended(path: &Path) -> bool {
    const END_MARK_BYTES: u64 = 20;
    let len = path.metadata().map_or(0, |file| file.len());
    read_part(path, len.saturating_sub(END_MARK_BYTES), END_MARK_BYTES as usize)
        .is_ok_and(|end| ends_with_end_mark(&end))
}

/// Call it before removing a segment: without its opening, the next run could not be tied to the chain.
pub fn keep_opening(folder: &Path, header: &SegmentHeader, readers: Readers) -> Result<(), Error> {
    let path = folder.join(opening_name(header));
    if path.exists() {
        return Ok(());
    }
    create_whole_for(readers, &path, &SegmentHeader::of_opening(&header.opening).encode(), true).map(drop)
}

/// Removes a segment and keeps its opening, with no need for free space.
pub fn reduce_to_opening(segment: &Path, header: &SegmentHeader) -> Result<(), Error> {
    let path = segment.with_file_name(opening_name(header));
    std::fs::rename(segment, &path).doing("rename", segment)?;
    File::options()
        .write(true)
        .open(&path)
        .and_then(|file| file.set_len(header.encode().len() as u64))
        .doing("shorten", &path)
}

fn opening_name(header: &SegmentHeader) -> String {
    format!("{}.{OPENING_EXTENSION}", header.opening.name())
}

/// Hashes a file's first `len` bytes, which is how agent and server compare their copies.
pub fn hash_start(file: &File, len: u64) -> io::Result<Context> {
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; 64 << 10];
    for offset in (0..len).step_by(buffer.len()) {
        let chunk = &mut buffer[..(len - offset).min(64 << 10) as usize];
        file.read_exact_at(chunk, offset)?;
        context.update(chunk);
    }
    Ok(context)
}

pub fn digest_of(hash: Context) -> Digest {
    hash.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes")
}
