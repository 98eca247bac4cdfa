//! Folders of this machine, for a reader that needs them to hold still.

use winseal_verify::source::{Failure, Location, Source, Stretch};

use crate::files::folders::{Disk, all_folders, path_of};
use crate::files::snapshot::snapshot;
use crate::places::tree::{Pending, Snapshot, Tree, folders_for};

pub struct LocalTree(pub Location);

impl Tree for LocalTree {
    fn list(&self, hosts: &[String]) -> Result<Snapshot, Failure> {
        let mut folders: Vec<Location> = all_folders(&self.0)?.into_iter().map(|folder| folder.path).collect();
        let wanted = folders_for(hosts, folders.iter().map(Location::name));
        folders.retain(|folder| wanted.contains(&folder.name()));
        // A store's own manifest goes first, since it must list no host that has come since the search.
        folders.into_iter().rev().map(|folder| Ok((folder.clone(), snapshot(path_of(&folder))?))).collect()
    }

    fn start_read(&self, stretch: &Stretch) -> Pending {
        let stretch = stretch.clone();
        Box::new(move || Disk.read(&stretch))
    }

    fn is_on_disk(&self) -> bool {
        true
    }
}
