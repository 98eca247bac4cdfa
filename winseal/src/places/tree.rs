//! What it takes to read a store that is not simply a folder.

use std::collections::{BTreeMap, BTreeSet};

use winseal_format::names::host_of;
use winseal_format::text::matches_any;
use winseal_verify::source::{Failure, Location, Stretch};

use crate::wire::reading::Files;

/// By folder.
pub type Snapshot = BTreeMap<Location, Files>;
/// Waits for bytes that have been asked for.
pub type Pending = Box<dyn FnOnce() -> Result<Vec<u8>, Failure> + Send>;

pub trait Tree: Send + Sync {
    /// It may leave out the folders that [`folders_for`] does.
    fn list(&self, hosts: &[String]) -> Result<Snapshot, Failure>;

    fn start_read(&self, stretch: &Stretch) -> Pending;

    /// Whether a read takes so long that it pays to ask early.
    fn is_far(&self) -> bool {
        false
    }

    /// Whether its locations are paths of this machine.
    fn is_on_disk(&self) -> bool {
        false
    }
}

/// Of these names of folders, those that a question about these hosts needs.
///
/// A host that changes its name or loses its node key goes on in a second folder, which shares the other with the first.
pub fn folders_for(hosts: &[String], names: impl IntoIterator<Item = String>) -> BTreeSet<String> {
    let is_asked_for = |name: &String| hosts.is_empty() || host_of(name).is_none_or(|host| matches_any(hosts, host));
    let (mut chosen, mut others): (BTreeSet<String>, BTreeSet<String>) = names.into_iter().partition(is_asked_for);
    loop {
        let (names, nodes): (BTreeSet<&str>, BTreeSet<&str>) =
            chosen.iter().filter_map(|it| it.rsplit_once('-')).unzip();
        let is_akin =
            |other: &String| other.rsplit_once('-').is_some_and(|it| names.contains(it.0) || nodes.contains(it.1));
        let mut akin: BTreeSet<String> = others.extract_if(.., is_akin).collect();
        if akin.is_empty() {
            return chosen;
        }
        chosen.append(&mut akin);
    }
}

/// The rest of a path that is `root` or below it.
pub fn below<'a>(root: &Location, path: &'a Location) -> Option<&'a [u8]> {
    let rest = path.0.strip_prefix(root.0.strip_suffix(b"/").unwrap_or(&root.0))?;
    rest.strip_prefix(b"/").or(rest.is_empty().then_some(rest))
}

/// The same, of a path that is known to be below it.
pub fn relative(root: &Location, path: &Location) -> String {
    String::from_utf8_lossy(below(root, path).unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_folders_are_found_through_a_new_name_and_then_a_new_key() {
        let folder = |host: &str, node: u8| format!("{host}-{node:032x}");
        let all = [folder("old", 1), folder("new", 1), folder("new", 2), folder("other", 3), "copies".to_owned()];
        let chosen = folders_for(&["OLD".to_owned(), "ol?".to_owned()], all.clone());
        assert_eq!(Vec::from_iter(all.iter().map(|name| chosen.contains(name))), [true, true, true, false, true]);
    }
}
