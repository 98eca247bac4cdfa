//! Keeps a witness's checkpoint in a file, and its timestamps beside that.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use url::Url;
use winseal_format::checkpoint::Checkpoint;
use winseal_verify::timestamps::{Authorities, Timestamp, Token, request_for};

use crate::files::manifest::read_checkpoint;
use crate::files::{Doing, now, replace_file, timestamps};
use crate::kernel::secret::random;

pub struct Notebook {
    path: PathBuf,
    _lock: File,
}

/// A timestamping authority.
pub struct Authority {
    pub url: Url,
    /// With none, its signature is left for `verify` to check.
    pub certificates: Authorities,
}

impl Notebook {
    /// Two witnesses with one file would each take the other's checkpoint for a state that was rolled back.
    pub fn open(path: &Path) -> Result<Self> {
        let lock_path = path.with_added_extension("lock");
        let lock = File::options().create(true).append(true).open(&lock_path).doing("create", &lock_path)?;
        if lock.try_lock().is_err() {
            bail!("another witness is using {}; stop it, or give this one a file of its own", path.display());
        }
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    /// Empty at the first look.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        if self.path.try_exists().doing("examine", &self.path)? {
            return Ok(read_checkpoint(&self.path)?);
        }
        // Losing the file must not make the witness forget what it has seen.
        let stamped = self.newest_timestamp()?.map(|stamp| String::from_utf8_lossy(&stamp.checkpoint).into_owned());
        let parsed = stamped.map(|text| Checkpoint::parse((1..).zip(text.lines())).ok());
        parsed.unwrap_or(Some(Checkpoint::default())).context("the newest timestamp is not of a checkpoint")
    }

    pub fn save(&self, checkpoint: &Checkpoint) -> Result<()> {
        Ok(replace_file(&self.path, checkpoint.to_string().as_bytes())?)
    }

    /// Returns the time that the authority gives it. One that has a timestamp gets no second.
    pub async fn stamp(&self, checkpoint: &Checkpoint, authority: &Authority) -> Result<i64> {
        let (checkpoint, nonce) = (checkpoint.to_string().into_bytes(), random());
        if let Some(token) = self.newest_timestamp()?.and_then(|last| Token::parse(&last.reply, &checkpoint).ok()) {
            return Ok(token.time());
        }
        let reply = ask(&authority.url, request_for(&checkpoint, &nonce)).await?;
        let token = Token::parse(&reply, &checkpoint)?;
        token.check_nonce(&nonce)?;
        if !authority.certificates.is_empty() {
            token.signer(&authority.certificates)?;
        }
        let timestamp = Timestamp { name: timestamps::name_at(now()), checkpoint, reply };
        timestamps::save(&timestamps::folder_beside(&self.path), &timestamp)?;
        Ok(token.time())
    }

    fn newest_timestamp(&self) -> Result<Option<Timestamp>> {
        let folder = timestamps::folder_beside(&self.path);
        Ok(if folder.exists() { timestamps::read_newest(&folder)? } else { None })
    }
}

#[cfg(feature = "http")]
async fn ask(url: &Url, request: Vec<u8>) -> Result<Vec<u8>> {
    Ok(crate::http::post(url, "application/timestamp-query", request).await?)
}

#[cfg(not(feature = "http"))]
async fn ask(_: &Url, _: Vec<u8>) -> Result<Vec<u8>> {
    bail!("this winseal was built without HTTP; build it with the `http` feature")
}
