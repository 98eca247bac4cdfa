//! Finds out what each `DIR` of a reader is, and opens it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use winseal_verify::source::Location;

use crate::cli::{bucket, route};
use crate::files::folders::location_of;
use crate::places::Places;
use crate::places::bundle::{Bundle, is_bundle};
use crate::places::server::ServerTree;

#[derive(clap::Args)]
#[group(id = "places")]
pub struct Args {
    /// An agent's folder, a server's or one host's part of it; ssh://USER@HOST:PORT; s3://BUCKET/PREFIX; or a bundle
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// For ssh://, the OpenSSH private key to log in with. The server must list it as a reading key
    #[arg(long, value_name = "FILE", help_heading = "Server")]
    ssh_key: Option<PathBuf>,
    /// For ssh://, an OpenSSH known_hosts file with the server's key [default: ~/.ssh/known_hosts]
    #[arg(long, value_name = "FILE", help_heading = "Server")]
    known_hosts: Option<PathBuf>,
    #[command(flatten)]
    route: route::Args,
    #[command(flatten)]
    bucket: bucket::Args,
}

#[derive(Default)]
pub struct Opened {
    pub places: Places,
    pub paths: Vec<Location>,
    pub archives: Vec<Location>,
    pub bundle: Option<Arc<Bundle>>,
}

/// How a folder of this machine is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Folders {
    AsTheyChange,
    AsListed,
}

impl Args {
    pub fn open(&self, folders: Folders) -> Result<Opened> {
        let mut opened = Opened::default();
        for (position, dir) in self.dirs.iter().enumerate() {
            let path = match dir.to_str().unwrap_or_default() {
                _ if self.dirs[..position].contains(dir) => continue,
                text if text.starts_with("ssh://") => self.add_server(text, &mut opened.places)?,
                text if text.starts_with("s3://") => {
                    let root = self.add_archive(text, &mut opened.places)?;
                    opened.archives.push(root.clone());
                    root
                }
                _ if is_bundle(dir) => {
                    ensure!(self.dirs.len() == 1, "a bundle is checked alone; give {} and nothing else", dir.display());
                    let bundle = opened.bundle.insert(Bundle::open(dir)?.into());
                    opened.places.add(bundle.root.clone(), bundle.clone());
                    bundle.root.clone()
                }
                _ if folders == Folders::AsListed => {
                    ensure!(!dir.is_file(), "{} is one file; give the server's whole folder", dir.display());
                    opened.places.add_still_folder(location_of(dir));
                    location_of(dir)
                }
                _ => location_of(dir),
            };
            opened.paths.push(path);
        }
        Ok(opened)
    }

    fn add_server(&self, text: &str, places: &mut Places) -> Result<Location> {
        let remote = text.parse().map_err(|error| anyhow!("the address of a server is wrong: {error}"))?;
        let key = self.ssh_key.as_ref().context("ssh:// needs --ssh-key, a key that the server lists for reading")?;
        let known_hosts = self.known_hosts.clone().or_else(|| Some(std::env::home_dir()?.join(".ssh/known_hosts")));
        let known_hosts = known_hosts.context("ssh:// needs --known-hosts, to check the server's key")?;
        let server = ServerTree::new(self.route.client(remote, key, &known_hosts)?)?;
        let root = server.root.clone();
        places.add_server(server);
        Ok(root)
    }

    #[cfg(feature = "s3")]
    fn add_archive(&self, text: &str, places: &mut Places) -> Result<Location> {
        let location = text.parse().map_err(|error| anyhow!("the address of an archive is wrong: {error}"))?;
        let archive =
            crate::places::archive::ArchiveTree::new(&location, self.bucket.access()?.open(&location, None)?)?;
        let root = archive.root.clone();
        places.add(root.clone(), Arc::new(archive));
        Ok(root)
    }

    #[cfg(not(feature = "s3"))]
    fn add_archive(&self, _: &str, _: &mut Places) -> Result<Location> {
        Err(anyhow!(bucket::NO_S3))
    }
}
