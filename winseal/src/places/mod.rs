//! Where a reader's logs are: in folders, on a server, in a bucket or in a bundle.

#[cfg(feature = "s3")]
pub mod archive;
pub mod bundle;
mod link;
mod local;
mod mirror;
mod read_ahead;
pub mod server;
mod tree;
pub mod watcher;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use winseal_verify::source::{Failure, Folder, Location, Source, Stretch, Version};

pub use tree::Tree;

use crate::files::folders::{Disk, path_of};
use crate::files::segment_file::is_ended;
use crate::places::mirror::Mirror;
use crate::places::server::ServerTree;

/// What is below none of its roots is on this machine's disk.
#[derive(Default)]
pub struct Places {
    mirrors: Vec<(Location, Mirror)>,
    servers: Vec<Arc<ServerTree>>,
}

impl Places {
    pub fn add(&mut self, root: Location, tree: Arc<dyn Tree>) {
        self.mirrors.push((root, Mirror::new(tree)));
    }

    pub fn add_server(&mut self, server: ServerTree) {
        let server = Arc::new(server);
        self.add(server.root.clone(), server.clone());
        self.servers.push(server);
    }

    /// The folder is then read as it was when it was listed, however long that takes.
    pub fn add_still_folder(&mut self, root: Location) {
        self.add(root.clone(), Arc::new(local::LocalTree(root)));
    }

    pub fn is_on_disk(&self, path: &Location) -> bool {
        self.mirror_of(path).is_none_or(|mirror| mirror.tree.is_on_disk())
    }

    /// Whether a segment will not grow.
    pub fn is_ended(&self, file: &Location) -> bool {
        match self.mirror_of(file) {
            Some(mirror) => mirror.state(file).is_some_and(|state| state.is_whole),
            None => is_ended(path_of(file)),
        }
    }

    /// Reads the files as they are now, with one wait for all. A file that is shorter than the offset is an error.
    pub fn read_now(&self, stretches: &[Stretch]) -> Vec<Result<Vec<u8>, Failure>> {
        let from_disk = |stretch: &Stretch| match Disk.read(stretch)? {
            bytes if bytes.is_empty() && Disk.size(&stretch.file) < Some(stretch.offset) => {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
            }
            bytes => Ok(bytes),
        };
        let start = |stretch: &Stretch| self.mirror_of(&stretch.file).map(|mirror| mirror.tree.start_read(stretch));
        let started: Vec<_> = stretches.iter().map(start).collect();
        let finish =
            |(started, stretch): (Option<tree::Pending>, _)| started.map_or_else(|| from_disk(stretch), |it| it());
        started.into_iter().zip(stretches).map(finish).collect()
    }

    fn mirror_of(&self, path: &Location) -> Option<&Mirror> {
        let holders = self.mirrors.iter().filter(|(root, _)| tree::below(root, path).is_some());
        holders.max_by_key(|(root, _)| root.0.len()).map(|(_, mirror)| mirror)
    }
}

impl Source for Places {
    fn folders(&self, paths: &[Location]) -> Result<Vec<Folder>, Failure> {
        self.folders_of(paths, &[])
    }

    fn folders_of(&self, paths: &[Location], hosts: &[String]) -> Result<Vec<Folder>, Failure> {
        let on_disk: Vec<Location> = paths.iter().filter(|path| self.mirror_of(path).is_none()).cloned().collect();
        let mut folders = Disk.folders(&on_disk)?;
        for (_, mirror) in &self.mirrors {
            for (path, names) in mirror.list(hosts)? {
                let mut folder = Folder { path: path.clone(), ..Folder::default() };
                names.iter().try_for_each(|name| folder.add(path.join(name), self))?;
                folders.extend((!folder.is_empty()).then_some(folder));
            }
        }
        Ok(folders)
    }

    fn files_in(&self, folder: &Location) -> Result<BTreeMap<String, u64>, Failure> {
        self.mirror_of(folder).map_or_else(|| Disk.files_in(folder), |mirror| mirror.files_in(folder))
    }

    fn size(&self, file: &Location) -> Option<u64> {
        self.mirror_of(file).map_or_else(|| Disk.size(file), |mirror| Some(mirror.state(file)?.len))
    }

    fn version(&self, file: &Location) -> Version {
        self.mirror_of(file).map_or_else(|| Disk.version(file), |mirror| mirror.state(file).unwrap_or_default().version)
    }

    fn read(&self, stretch: &Stretch) -> Result<Vec<u8>, Failure> {
        self.mirror_of(&stretch.file).map_or_else(|| Disk.read(stretch), |mirror| mirror.read(stretch))
    }

    fn expect(&self, stretches: &mut dyn Iterator<Item = Stretch>) {
        let far = || self.mirrors.iter().filter(|(_, mirror)| mirror.tree.is_far());
        if far().count() > 0 {
            let stretches: Vec<Stretch> = stretches.collect();
            far().for_each(|(_, mirror)| mirror.expect(&stretches));
        }
    }

    fn now(&self) -> i64 {
        Disk.now()
    }
}
