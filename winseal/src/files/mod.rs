//! What the agent, the server and readers all do with files.

pub mod accounts;
pub mod age_keys;
pub mod containers;
pub mod direct;
mod error;
pub mod folders;
pub mod manifest;
pub mod segment_file;
pub mod snapshot;
pub mod text_file;
pub mod timestamps;
pub mod watch;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

pub use error::{Doing, Error};

/// What a kill can leave behind of a file that was being created.
pub const DRAFT_EXTENSION: &str = "draft";

/// Who may read a new file or folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readers {
    #[default]
    Owner,
    Group,
}

/// A file that gets its name once it is whole, never over an existing one, and is removed otherwise.
pub struct Draft {
    pub file: File,
    path: PathBuf,
    name: DraftName,
}

struct DraftName(Option<PathBuf>);

/// Writes a file that only its owner can read, never over an existing one.
pub fn create_private(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let mut file = private_file().create_new(true).open(path).doing("create", path)?;
    let written = file.write_all(contents).and_then(|()| file.sync_all());
    if written.is_err() {
        std::fs::remove_file(path).ok();
    }
    written.doing("write", path)?;
    sync_parent(path)
}

/// A new file is one that only its owner can read.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let file = private_file().read(false).create(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(contents)).doing("write", path)
}

/// Creates a file that appears with all of `contents` or not at all, never over an existing one.
/// With `is_durable`, that holds after a power cut too.
pub fn create_whole(path: &Path, contents: &[u8], is_durable: bool) -> Result<File, Error> {
    create_whole_for(Readers::Owner, path, contents, is_durable)
}

pub fn create_whole_for(readers: Readers, path: &Path, contents: &[u8], is_durable: bool) -> Result<File, Error> {
    let draft = Draft::create_for(readers, path)?;
    (&draft.file).write_all(contents).doing("write", path)?;
    if is_durable { draft.finish() } else { draft.rename() }
}

impl Draft {
    pub fn create(path: &Path) -> Result<Self, Error> {
        if path.symlink_metadata().is_ok() {
            return Err(std::io::ErrorKind::AlreadyExists).doing("create", path);
        }
        Self::create_for(Readers::Owner, path)
    }

    fn create_for(readers: Readers, path: &Path) -> Result<Self, Error> {
        let name = path.with_added_extension(DRAFT_EXTENSION);
        let file = readers.file().create(true).truncate(true).open(&name).doing("create", path)?;
        Ok(Self { file, path: path.to_owned(), name: DraftName(Some(name)) })
    }

    /// Once it returns, a power cut does not undo it.
    pub fn finish(self) -> Result<File, Error> {
        let path = self.path.clone();
        self.file.sync_all().doing("write", &path)?;
        self.rename().and_then(|file| sync_parent(&path).map(|()| file))
    }

    fn rename(mut self) -> Result<File, Error> {
        self.name.0.iter().try_for_each(|name| rename_new(name, &self.path)).doing("create", &self.path)?;
        self.name.0 = None;
        Ok(self.file)
    }
}

impl Drop for DraftName {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(std::fs::remove_file(name)));
    }
}

impl Readers {
    pub fn file(self) -> OpenOptions {
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(if self == Self::Group { 0o640 } else { 0o600 });
        options
    }
}

/// The old contents stay until the new ones are on disk.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let draft = path.with_added_extension(DRAFT_EXTENSION);
    let mut file = File::create(&draft).doing("create", &draft)?;
    file.write_all(contents)
        .and_then(|()| file.sync_all())
        .and_then(|()| std::fs::rename(&draft, path))
        .doing("write", path)?;
    sync_parent(path)
}

fn rename_new(from: &Path, to: &Path) -> std::io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag.
        Err(Errno::INVAL) => std::fs::hard_link(from, to).and_then(|()| std::fs::remove_file(from)),
        renamed => Ok(renamed?),
    }
}

/// Nanoseconds since 1970.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}

/// The names and sizes of the files directly in a folder.
pub fn files_in(folder: &Path) -> Result<BTreeMap<String, u64>, Error> {
    Ok(metadata_in(folder)?
        .into_iter()
        .filter(|(_, file)| file.is_file())
        .map(|(name, file)| (name, file.len()))
        .collect())
}

/// Of its files and its symbolic links.
pub fn metadata_in(folder: &Path) -> Result<BTreeMap<String, Metadata>, Error> {
    let mut files = BTreeMap::new();
    for entry in folder.read_dir().doing("list", folder)? {
        let entry = entry.doing("list", folder)?;
        // One that has just been removed is no error.
        if let (Ok(name), Ok(metadata)) = (entry.file_name().into_string(), entry.metadata()) {
            files.extend((metadata.is_file() || metadata.is_symlink()).then_some((name, metadata)));
        }
    }
    Ok(files)
}

pub fn remove_file(path: &Path) -> Result<(), Error> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.doing("remove", path),
    }
}

pub fn private_file() -> OpenOptions {
    Readers::Owner.file()
}

pub fn create_folder(path: &Path) -> Result<(), Error> {
    create_folder_for(Readers::Owner, path)
}

pub fn create_folder_for(readers: Readers, path: &Path) -> Result<(), Error> {
    let mode = if readers == Readers::Group { 0o750 } else { 0o700 };
    DirBuilder::new().recursive(true).mode(mode).create(path).doing("create the folder", path)?;
    sync_parent(path)
}

pub fn sync_folder(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|folder| folder.sync_all()).doing("sync the folder", path)
}

pub fn sync_parent(path: &Path) -> Result<(), Error> {
    match sync_folder(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))) {
        // A folder can be usable by someone who may not list its parent.
        Err(error) if error.io_kind() == Some(std::io::ErrorKind::PermissionDenied) => Ok(()),
        result => result,
    }
}

/// Reads at most `most` bytes of a file.
pub fn read_start(path: &Path, most: usize) -> Result<Vec<u8>, Error> {
    read_part(path, 0, most)
}

pub fn read_part(path: &Path, offset: u64, most: usize) -> Result<Vec<u8>, Error> {
    // A FIFO in the place of a file must not hang the reader.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).doing("read", path)?;
    let left = file.metadata().doing("examine", path)?.len().saturating_sub(offset);
    let mut bytes = Vec::with_capacity(most.min(left as usize + 1));
    if offset > 0 {
        file.seek(SeekFrom::Start(offset)).doing("read", path)?;
    }
    file.take(most as u64).read_to_end(&mut bytes).doing("read", path)?;
    Ok(bytes)
}

/// Opens for reading a file that is open only as a place. Whoever holds a lease on the file would make a blocking open wait.
pub fn reopen(place: &impl std::os::fd::AsRawFd) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/self/fd/{}", place.as_raw_fd()))
}
