//! Copies a store to a bucket and back. No object is ever written twice.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tracing::warn;
use winseal_format::listing::Listing;
use winseal_format::manifest::{part_name, part_number};
use winseal_format::{Digest, sha256};

use crate::files::snapshot::is_small_file;
use crate::files::{Doing, create_folder, create_whole, files_in, manifest, now, read_start};
use crate::s3::layout::files_of;
use crate::s3::{Bucket, Object};
use crate::server::retention::archived::Archived;
use crate::server::retention::prune::is_named;
use crate::server::store::root::node_folders;
use crate::wire::message::{is_segment_name, name_of_copy};

const TRANSFERS_AT_ONCE: usize = 4;
/// An agent writes every second. The last segment of one that has stopped is evidence like no other.
const STALLED_AFTER_NS: i64 = 600_000_000_000;

/// The field names are those of `archive --json`.
#[derive(Debug, Default, Serialize)]
pub struct Transfer {
    pub files: u64,
    pub bytes: u64,
    /// Files that the other side had already.
    pub skipped: u64,
    pub problems: Vec<String>,
}

struct Upload {
    key: String,
    path: PathBuf,
    len: u64,
    digest: Option<Digest>,
}

enum Moved {
    Bytes(u64),
    Skipped,
    Problem(String),
}

/// Each manifest is read before what it lists is uploaded, and is uploaded after it.
pub async fn upload(store: &Path, hosts: &[String], bucket: &Bucket, lister: &Bucket) -> Result<Transfer> {
    let mut transfer = Transfer::default();
    let top = manifest::read(store, |_, _, _| {})?.unwrap_or_default();
    let folders = node_folders(store)?.into_iter().filter(|folder| hosts.is_empty() || is_named(hosts, folder));
    let folders: Vec<String> = folders.collect();
    ensure!(hosts.is_empty() || !folders.is_empty(), "no host matches --host; `winseal ls` lists them");
    for folder in folders {
        let path = store.join(&folder);
        let listing = manifest::read(&path, |_, _, _| {})?.unwrap_or_default();
        let (files, archived) = (files_in(&path)?, lengths(lister.list(&folder).await?));
        let prefix = format!("{folder}/");
        for uploads in [segments(&path, &prefix, &listing, &files), parts(&path, &prefix, &listing, &files)] {
            transfer.put_all(uploads, &archived, bucket).await?;
        }
    }
    if hosts.is_empty() {
        let archived = lengths(lister.list_top().await?.0);
        transfer.put_all(parts(store, "", &top, &files_in(store)?), &archived, bucket).await?;
    }
    Ok(transfer)
}

fn segments(folder: &Path, prefix: &str, listing: &Listing, files: &BTreeMap<String, u64>) -> Vec<Upload> {
    let has_left = listing.contact.as_ref().is_some_and(|contact| !contact.is_connected);
    let kept = listing.segments.iter().filter(|(_, listed)| !listed.is_pruned && listed.len > 0);
    let segments = kept.filter_map(|(name, listed)| {
        // After a crash of the server, an unfinished one can be longer than the manifest says.
        let found = files.get(name).copied().filter(|_| listed.digest.is_none());
        let len = listed.len.max(found.unwrap_or(0));
        let key = match listed.digest {
            Some(_) => format!("{prefix}{name}"),
            None if has_left || listed.last_time() < now() - STALLED_AFTER_NS => format!("{prefix}{name}.{len}"),
            None => return None,
        };
        Some(Upload { key, path: folder.join(name), len, digest: listed.digest })
    });
    let small = files.iter().filter(|(name, _)| is_small_file(name));
    let small = small.map(|(name, len)| Upload {
        key: format!("{prefix}{name}"),
        path: folder.join(name),
        len: *len,
        digest: None,
    });
    segments.chain(small).collect()
}

fn parts(folder: &Path, prefix: &str, listing: &Listing, files: &BTreeMap<String, u64>) -> Vec<Upload> {
    let end = listing.end.mark;
    let parts =
        files.iter().filter_map(|(name, len)| Some((part_number(name).filter(|part| *part <= end.part)?, *len)));
    let uploads = parts.map(|(part, len)| {
        let (name, len) = (part_name(part), if part == end.part { end.offset } else { len });
        Upload { key: format!("{prefix}{name}.{len}"), path: folder.join(name), len, digest: None }
    });
    uploads.filter(|upload| upload.len > 0).collect()
}

fn lengths(objects: Vec<Object>) -> BTreeMap<String, u64> {
    objects.into_iter().map(|object| (object.key, object.len)).collect()
}

pub async fn holdings(bucket: &Bucket) -> Result<Archived> {
    let files = files_of(bucket.list("").await?).into_iter();
    Ok(Archived(files.filter_map(|(file, objects)| Some((file, objects.last()?.len))).collect()))
}

/// With only some hosts, the store's manifest is left out: it would call the others vanished.
pub async fn restore(target: &Path, hosts: &[String], bucket: &Bucket) -> Result<Transfer> {
    let mut files = files_of(bucket.list("").await?);
    files.retain(|(folder, _), _| hosts.is_empty() || !folder.is_empty() && is_named(hosts, folder));
    ensure!(
        !files.is_empty(),
        "no archived log{} is there; check the prefix",
        if hosts.is_empty() { "" } else { " of such a host" }
    );
    let mut transfer = Transfer::default();
    transfer
        .count(
            files
                .into_iter()
                .map(|((folder, name), versions)| get_all(target.join(folder).join(name), versions, bucket)),
        )
        .await?;
    Ok(transfer)
}

async fn put(upload: Upload, archived: &BTreeMap<String, u64>, bucket: &Bucket) -> Result<Moved> {
    let Upload { key, path, len, digest } = upload;
    match archived.get(&key) {
        Some(found) if *found == len => return Ok(Moved::Skipped),
        Some(_) => {
            return Ok(Moved::Problem(format!("the archive has another {key}; give each server its own prefix")));
        }
        None => {}
    }
    let bytes = match read_start(&path, len as usize) {
        Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => Vec::new(),
        bytes => bytes?,
    };
    if bytes.len() as u64 != len || digest.is_some_and(|digest| digest != sha256(&bytes)) {
        return Ok(Moved::Problem(format!("{} is not what the manifest lists; run `winseal verify`", path.display())));
    }
    bucket.put(&key, bytes).await?;
    Ok(Moved::Bytes(len))
}

/// A host can use a name again once it is pruned. What it sends then must not hide the original, so
/// each version of a segment that is not the start of the best one is restored beside it.
async fn get_all(path: PathBuf, mut versions: Vec<Object>, bucket: &Bucket) -> Result<Moved> {
    let best = versions.pop().expect("each file has one");
    let moved = get(&path, &best.key, best.len, bucket).await?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    for Object { key, len, .. } in versions.iter().filter(|_| is_segment_name(&name)) {
        let (bytes, beside) = (bucket.get(key, 0..*len).await?, path.with_file_name(name_of_copy(&name, *len as u32)));
        if read_start(&path, bytes.len())? != bytes && !beside.exists() {
            create_whole(&beside, &bytes, false)?;
            warn!("the archive has a different version of {name} too; it is restored as {}", beside.display());
        }
    }
    Ok(moved)
}

/// A file from an earlier restore is extended, and never changed.
async fn get(path: &Path, key: &str, len: u64, bucket: &Bucket) -> Result<Moved> {
    let present = path.metadata().ok().map(|file| file.len());
    if present >= Some(len) {
        return Ok(Moved::Skipped);
    }
    let bytes = bucket.get(key, 0..len).await?;
    if present.is_none() {
        path.parent().filter(|folder| !folder.exists()).map_or(Ok(()), create_folder)?;
        create_whole(path, &bytes, false)?;
    } else if let Some(rest) = bytes.strip_prefix(&read_start(path, bytes.len())?[..]) {
        std::fs::File::options()
            .append(true)
            .open(path)
            .and_then(|mut file| file.write_all(rest))
            .doing("write", path)?;
    } else {
        return Ok(Moved::Problem(format!(
            "{} differs from the archive's; restore into an empty folder",
            path.display()
        )));
    }
    Ok(Moved::Bytes(len))
}

impl Transfer {
    async fn put_all(&mut self, uploads: Vec<Upload>, archived: &BTreeMap<String, u64>, bucket: &Bucket) -> Result<()> {
        self.count(uploads.into_iter().map(|upload| put(upload, archived, bucket))).await
    }

    async fn count(&mut self, moves: impl Iterator<Item: Future<Output = Result<Moved>>>) -> Result<()> {
        let mut moves = stream::iter(moves).buffer_unordered(TRANSFERS_AT_ONCE);
        while let Some(moved) = moves.try_next().await? {
            match moved {
                Moved::Bytes(len) => (self.files, self.bytes) = (self.files + 1, self.bytes + len),
                Moved::Skipped => self.skipped += 1,
                Moved::Problem(problem) => self.problems.push(problem),
            }
        }
        Ok(())
    }
}
