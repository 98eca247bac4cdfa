//! An archive, read where it lies.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, oneshot};
use tracing::warn;
use winseal_verify::source::{Failure, Location, Stretch};

use crate::places::tree::{Pending, Snapshot, Tree, folders_for};
use crate::s3::{self, Bucket, Object, layout};
use crate::wire::message::{is_segment_name, name_of_copy};
use crate::wire::reading::FileState;

const REQUESTS_AT_ONCE: usize = 32;

pub struct ArchiveTree {
    pub root: Location,
    bucket: Arc<Bucket>,
    runtime: Runtime,
    requests: Arc<Semaphore>,
    /// The key of each file that has been listed.
    keys: Mutex<HashMap<Location, String>>,
}

impl ArchiveTree {
    pub fn new(location: &s3::Location, bucket: Bucket) -> io::Result<Self> {
        Ok(Self {
            root: Location(location.to_string().into()),
            bucket: bucket.into(),
            runtime: tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
            requests: Semaphore::new(REQUESTS_AT_ONCE).into(),
            keys: Mutex::default(),
        })
    }

    /// By folder and name.
    async fn files(&self, hosts: &[String]) -> Result<Vec<(String, String, Object)>, s3::Error> {
        let (mut objects, folders) = self.bucket.list_top().await?;
        let folders = folders_for(hosts, folders);
        let mut lists = stream::iter(&folders).map(|folder| self.bucket.list(folder)).buffered(REQUESTS_AT_ONCE);
        while let Some(list) = lists.try_next().await? {
            objects.extend(list);
        }
        let mut files = Vec::new();
        for ((folder, name), mut versions) in layout::files_of(objects) {
            let best = versions.pop().expect("each file has one");
            // A host can use a name again once it is pruned. What it sends then must not hide the original.
            for other in versions.into_iter().filter(|_| is_segment_name(&name)) {
                let start = self.bucket.get(&best.key, 0..other.len.min(best.len)).await?;
                if self.bucket.get(&other.key, 0..other.len).await? != start {
                    let beside = name_of_copy(&name, other.len as u32);
                    warn!("the archive has a different version of {name} too; it is read as {beside}");
                    files.push((folder.clone(), beside, other));
                }
            }
            files.push((folder, name, best));
        }
        Ok(files)
    }
}

impl Tree for ArchiveTree {
    fn list(&self, hosts: &[String]) -> Result<Snapshot, Failure> {
        let (files, mut snapshot) = (self.runtime.block_on(self.files(hosts))?, Snapshot::new());
        let mut keys = self.keys.lock().expect("no holder panics");
        for (folder, name, Object { key, len, modified }) in files {
            let folder = if folder.is_empty() { self.root.clone() } else { self.root.join(&folder) };
            let state = FileState { len, version: (len, modified, 0), is_whole: key.ends_with(&name) };
            keys.insert(folder.join(&name), key);
            snapshot.entry(folder).or_default().insert(name, state);
        }
        Ok(snapshot)
    }

    fn start_read(&self, Stretch { file, offset, most }: &Stretch) -> Pending {
        let key = self.keys.lock().expect("no holder panics").get(file).cloned().unwrap_or_default();
        let (bucket, requests, range) = (self.bucket.clone(), self.requests.clone(), *offset..offset + *most as u64);
        let (answer, answered) = oneshot::channel();
        self.runtime.spawn(async move {
            let _turn = requests.acquire().await;
            if !answer.is_closed() {
                answer.send(bucket.get(&key, range).await).ok();
            }
        });
        Box::new(|| Ok(answered.blocking_recv()??))
    }

    fn is_far(&self) -> bool {
        true
    }
}
