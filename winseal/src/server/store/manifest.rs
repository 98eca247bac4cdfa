//! Appends to a manifest. Several processes may do so, each under the folder's lock.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use winseal_format::manifest::{Cursor, Entry, FULL_PART_BYTES, MAX_ENTRIES, MAX_PART_BYTES, Rest, Signer, part_name};

use crate::files::manifest::parts_in;
use crate::files::{Doing, Error, Readers, create_whole_for, now, private_file};

/// It has files open only while it is locked, since a server has one for each connection.
pub struct ManifestWriter {
    folder: PathBuf,
    subject: String,
    signer: Arc<Signer>,
    readers: Readers,
    has_part: bool,
    cursor: Cursor,
    /// What follows the last sound record stays as it is, and the manifest goes on in a new part.
    rest: Rest,
}

/// A manifest that nobody else can append to.
pub struct Locked<'a> {
    writer: &'a mut ManifestWriter,
    /// The cursor's part, if that is there.
    file: Option<File>,
    _lock: File,
}

/// A record that a power cut could still undo.
#[must_use]
pub struct Unsynced {
    part: Option<(File, PathBuf)>,
    pub bytes: u64,
}

impl ManifestWriter {
    /// With `from_start`, the first lock goes through every part instead of only the last.
    pub fn open(
        folder: &Path,
        subject: &str,
        signer: Arc<Signer>,
        readers: Readers,
        from_start: bool,
    ) -> Result<Self, Error> {
        let parts = parts_in(folder)?;
        let cursor = Cursor::start_of(if from_start { parts.first() } else { parts.last() }.copied().unwrap_or(0));
        let (folder, subject) = (folder.to_owned(), subject.to_owned());
        Ok(Self { folder, subject, signer, readers, has_part: false, cursor, rest: Rest::Nothing })
    }

    /// `visit` gets what others have appended since this writer last looked.
    pub fn lock(&mut self, mut visit: impl FnMut(Entry)) -> Result<Locked<'_>, Error> {
        let lock = File::open(&self.folder).doing("open", &self.folder)?;
        lock.lock().doing("lock", &self.folder)?;
        Ok(Locked { file: self.catch_up(&mut visit)?, writer: self, _lock: lock })
    }

    /// Returns the last part.
    fn catch_up(&mut self, visit: &mut impl FnMut(Entry)) -> Result<Option<File>, Error> {
        loop {
            let file = if self.has_part { self.read_on(visit)? } else { None };
            if file.is_some() && !self.part_has_ended() {
                return Ok(file);
            }
            let next = self.cursor.mark.part + u64::from(self.has_part);
            let Some(number) = parts_in(&self.folder)?.into_iter().find(|number| *number >= next) else {
                return Ok(file);
            };
            (self.has_part, self.cursor, self.rest) = (true, Cursor::start_of(number), Rest::Nothing);
        }
    }

    /// `None` if the part is gone, as after a prune.
    fn read_on(&mut self, visit: &mut impl FnMut(Entry)) -> Result<Option<File>, Error> {
        let (path, offset) = (self.path(self.cursor.mark.part), self.cursor.mark.offset);
        let file = match private_file().open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file.doing("open", &path)?,
        };
        if self.rest == Rest::Nothing {
            let len = file.metadata().doing("examine", &path)?.len();
            let mut new = vec![0; len.saturating_sub(offset).min(MAX_PART_BYTES as u64) as usize];
            file.read_exact_at(&mut new, offset).doing("read", &path)?;
            let rest = self.cursor.read(&new, |_, _, entry| visit(entry));
            self.rest = if len < offset { Rest::Damaged } else { rest };
        }
        Ok(Some(file))
    }

    fn part_has_ended(&self) -> bool {
        self.rest != Rest::Nothing || self.cursor.mark.offset >= FULL_PART_BYTES
    }

    fn append(&mut self, part: &mut Option<File>, entries: &[Entry]) -> Result<u64, Error> {
        let path = self.path(self.cursor.mark.part);
        if let Some(file) = part.as_ref().filter(|_| !self.part_has_ended()) {
            let (mut cursor, offset) = (self.cursor.clone(), self.cursor.mark.offset);
            let record = cursor.write(&self.subject, &self.signer, now(), entries);
            file.write_all_at(&record, offset).inspect_err(|_| drop(file.set_len(offset))).doing("write", &path)?;
            self.cursor = cursor;
            return Ok(record.len() as u64);
        }
        part.iter().try_for_each(File::sync_data).doing("sync", &path)?;
        let mut cursor = if self.has_part { self.cursor.next_part() } else { self.cursor.clone() };
        if self.rest == Rest::Forged {
            // Going on from its hash would put our signature under the forgery.
            tracing::error!("{} bears a wrong signature; `winseal verify` will report it", path.display());
            cursor = Cursor::start_of(cursor.mark.part);
        }
        let record = cursor.write(&self.subject, &self.signer, now(), entries);
        *part = Some(create_whole_for(self.readers, &self.path(cursor.mark.part), &record, true)?);
        (self.has_part, self.cursor, self.rest) = (true, cursor, Rest::Nothing);
        Ok(record.len() as u64)
    }

    fn path(&self, part: u64) -> PathBuf {
        self.folder.join(part_name(part))
    }
}

impl Locked<'_> {
    pub fn is_signed_by_us(&self) -> bool {
        self.writer.cursor.is_signed_by(&self.writer.signer)
    }

    /// Unlocks, so that nobody waits for the sync.
    pub fn append(mut self, entries: &[Entry]) -> Result<Unsynced, Error> {
        let mut bytes = 0;
        for some in entries.chunks(MAX_ENTRIES).chain(entries.is_empty().then_some(entries)) {
            bytes += self.writer.append(&mut self.file, some)?;
        }
        Ok(Unsynced { part: self.file.map(|file| (file, self.writer.path(self.writer.cursor.mark.part))), bytes })
    }
}

impl Unsynced {
    pub fn sync(self) -> Result<(), Error> {
        self.part.map_or(Ok(()), |(file, path)| file.sync_data().doing("sync", &path))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use winseal_format::secret::SigningSeed;

    use super::*;
    use crate::files::manifest::read;

    #[test]
    fn two_writers_keep_one_chain_through_full_parts_and_torn_writes() {
        let folder = tempfile::tempdir().unwrap();
        let signer = Arc::new(Signer::new(&SigningSeed([1; 32]), |_| Ok::<_, ()>(String::new())).unwrap());
        let mut writers = [(); 2]
            .map(|()| ManifestWriter::open(folder.path(), "web", signer.clone(), Readers::Owner, false).unwrap());
        let (reason, mut seen) = ("x".repeat(100_000), 0);
        for turn in 0..40 {
            let locked =
                writers[turn % 2].lock(|entry| seen += usize::from(matches!(entry, Entry::Disconnected { .. })));
            locked.unwrap().append(&[Entry::Disconnected { reason: &reason }]).unwrap().sync().unwrap();
            if turn == 15 {
                let last = folder.path().join(part_name(*parts_in(folder.path()).unwrap().last().unwrap()));
                File::options().append(true).open(last).unwrap().write_all(&[9, 0]).unwrap();
            }
        }
        let mut entries = 0;
        let listing =
            read(folder.path(), |_, _, entry| entries += usize::from(matches!(entry, Entry::Disconnected { .. })));
        let listing = listing.unwrap().unwrap();
        assert_eq!((seen, entries, listing.flaws().count(), listing.end.mark.part), (39, 40, 0, 4));
    }
}
