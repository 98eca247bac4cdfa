//! Writes a large new file past the page cache, which takes a tenth of the CPU time and evicts nothing.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

const BYTES_A_WRITE: usize = 8 << 20;
/// The largest block that a file system has.
const ALIGNMENT: usize = 64 << 10;

pub struct DirectWriter<'a> {
    file: &'a File,
    buffer: Vec<u8>,
    /// The part of the buffer that waits to be written.
    start: usize,
    end: usize,
}

impl<'a> DirectWriter<'a> {
    /// The file must be empty.
    pub fn new(file: &'a File) -> io::Result<Self> {
        // A file system that refuses takes the same writes through its cache.
        fcntl_setfl(file, fcntl_getfl(file)? | OFlags::DIRECT).ok();
        let buffer = vec![0; BYTES_A_WRITE + ALIGNMENT];
        let start = buffer.as_ptr().align_offset(ALIGNMENT);
        Ok(Self { file, buffer, start, end: start })
    }

    /// Returns how many bytes `source` had.
    pub fn append(&mut self, mut source: impl Read) -> io::Result<u64> {
        let (full, mut total) = (self.start + BYTES_A_WRITE, 0);
        while let len @ 1.. = source.read(&mut self.buffer[self.end..full])? {
            (self.end, total) = (self.end + len, total + len as u64);
            if self.end == full {
                self.file.write_all(&self.buffer[self.start..full])?;
                self.end = self.start;
            }
        }
        Ok(total)
    }

    /// After this, the file takes writes of any length again.
    pub fn finish(mut self) -> io::Result<()> {
        fcntl_setfl(self.file, fcntl_getfl(self.file)? - OFlags::DIRECT)?;
        self.file.write_all(&self.buffer[self.start..self.end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_length_are_written_whole_and_in_order() {
        let mut bytes = vec![0; 3 * BYTES_A_WRITE + 77];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for (len, piece) in [(5, 2), (BYTES_A_WRITE, 4096), (bytes.len(), 1_000_003), (bytes.len(), bytes.len())] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut writer = DirectWriter::new(file.as_file()).unwrap();
            assert_eq!(bytes[..len].chunks(piece).map(|it| writer.append(it).unwrap()).sum::<u64>(), len as u64);
            writer.finish().unwrap();
            assert!(std::fs::read(file.path()).unwrap() == bytes[..len]);
        }
    }
}
