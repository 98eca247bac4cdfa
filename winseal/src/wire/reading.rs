//! The messages between a reader and a server, inside one SSH channel. None of them changes the store.
//!
//! The server answers the questions in order, each with any number of `Data` and then `Done` or `Failed`.

use std::collections::BTreeMap;

use winseal_format::Digest;
use winseal_format::bytes::{ByteReader, Malformed, Put};

use crate::wire::message::put_message;

pub const READING_VERSION: u16 = 1;
/// What the reader asks the SSH server to run. A forced command replaces it.
pub const READING_COMMAND: &str = "winseal send";
const GREETING: &[u8; 8] = b"winseal\n";

/// By name.
pub type Files = BTreeMap<String, FileState>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileState {
    pub len: u64,
    /// It changes with any change to the file.
    pub version: (u64, i64, i64),
    /// It will not grow.
    pub is_whole: bool,
}

/// A run, as the header of any of its files has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredRun {
    pub predecessor: Digest,
    /// One more than the highest index. Zero if only its opening is left.
    pub segments: u64,
}

/// Paths are relative to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question<'a> {
    /// The names of the hosts' folders.
    Folders,
    /// The files of one of those, or with an empty name those of the store itself.
    Files {
        folder: &'a str,
    },
    Read {
        path: &'a str,
        offset: u64,
        most: u64,
    },
    /// The files that have come, gone or grown since it was last asked. The first answer is the empty path.
    Changes,
    /// The runs, as of the last `Changes`.
    Runs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer<'a> {
    Hello { version: u16 },
    Data(&'a [u8]),
    Done,
    Failed { is_absent: bool, reason: &'a str },
}

impl<'a> Question<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = ByteReader(message);
        let parsed = match reader.u8()? {
            32 => Self::Folders,
            33 => Self::Files { folder: reader.text()? },
            34 => Self::Read { offset: reader.u64()?, most: reader.u64()?, path: reader.text()? },
            35 => Self::Changes,
            36 => Self::Runs,
            _ => return Err(Malformed),
        };
        reader.finish().map(|()| parsed)
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        match self {
            Self::Folders => put_message(output, 32, &[], None, &[]),
            Self::Files { folder } => put_message(output, 33, &[], Some(folder.as_bytes()), &[]),
            Self::Read { path, offset, most } => {
                put_message(output, 34, &[&offset.to_le_bytes(), &most.to_le_bytes()], Some(path.as_bytes()), &[]);
            }
            Self::Changes => put_message(output, 35, &[], None, &[]),
            Self::Runs => put_message(output, 36, &[], None, &[]),
        }
    }
}

impl<'a> Answer<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = ByteReader(message);
        let parsed = match reader.u8()? {
            160 if reader.array()? == *GREETING => Self::Hello { version: reader.u16()? },
            161 => Self::Data(reader.string()?),
            162 => Self::Done,
            163 => Self::Failed { is_absent: reader.count(1)? == 1, reason: reader.text()? },
            _ => return Err(Malformed),
        };
        reader.finish().map(|()| parsed)
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        match self {
            Self::Hello { version } => put_message(output, 160, &[GREETING, &version.to_le_bytes()], None, &[]),
            Self::Data(bytes) => put_message(output, 161, &[], Some(bytes), &[]),
            Self::Done => put_message(output, 162, &[], None, &[]),
            Self::Failed { is_absent, reason } => {
                put_message(output, 163, &[&[u8::from(*is_absent)]], Some(reason.as_bytes()), &[]);
            }
        }
    }
}

pub fn encode_names(names: &[String]) -> Vec<u8> {
    let mut bytes = Vec::new();
    names.iter().for_each(|name| bytes.put_string(name.as_bytes()));
    bytes
}

pub fn parse_names(bytes: &[u8]) -> Result<Vec<String>, Malformed> {
    parse_list(bytes, |reader| Ok(reader.text()?.to_owned()))
}

pub fn encode_files(files: &Files) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, FileState { len, version, is_whole }) in files {
        bytes.put_string(name.as_bytes());
        bytes.extend([*len, version.0, version.1 as u64, version.2 as u64].map(u64::to_le_bytes).as_flattened());
        bytes.push(u8::from(*is_whole));
    }
    bytes
}

pub fn parse_files(bytes: &[u8]) -> Result<Files, Malformed> {
    parse_list(bytes, |reader| {
        let (name, len) = (reader.text()?.to_owned(), reader.u64()?);
        let version = (reader.u64()?, reader.u64()? as i64, reader.u64()? as i64);
        Ok((name, FileState { len, version, is_whole: reader.count(1)? == 1 }))
    })
}

pub fn encode_runs(runs: &BTreeMap<Digest, StoredRun>) -> Vec<u8> {
    let encode =
        |(digest, run): (&Digest, &StoredRun)| [digest, &run.predecessor, &run.segments.to_le_bytes()[..]].concat();
    runs.iter().flat_map(encode).collect()
}

pub fn parse_runs(bytes: &[u8]) -> Result<Vec<(Digest, StoredRun)>, Malformed> {
    parse_list(bytes, |reader| {
        Ok((reader.array()?, StoredRun { predecessor: reader.array()?, segments: reader.u64()? }))
    })
}

fn parse_list<T, List: FromIterator<T>>(
    bytes: &[u8],
    parse: impl Fn(&mut ByteReader) -> Result<T, Malformed>,
) -> Result<List, Malformed> {
    let mut reader = ByteReader(bytes);
    std::iter::from_fn(|| (!reader.0.is_empty()).then(|| parse(&mut reader))).collect()
}
