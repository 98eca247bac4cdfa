//! The options of every command that reads a log.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::cli::units;
use crate::inspect::Request;
use crate::proto::Digest;
use crate::proto::checkpoint::Checkpoint;
use crate::ssh::manifest_key::ServerKeys;
use crate::store::age_keys::Identities;
use crate::store::{self, text_file};

const NOT_A_CHAIN_ID: &str = "a chain id is the 64 hexadecimal digits that the agent printed at its first start";

#[derive(clap::Args)]
pub struct Args {
    /// An agent's folder, a server's, or one host's part of it. Copies count once
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// An auditor's or reader's private key. Repeat for several
    #[arg(long, required = true, value_name = "FILE")]
    key: Vec<PathBuf>,
    /// The chain that the log must be, or a file with one chain id a line. Repeat for several
    #[arg(long, value_name = "ID|FILE")]
    chain: Vec<String>,
    /// The server's public SSH key, or a file with it, to check its manifests with. Repeat for several
    #[arg(long, value_name = "KEY|FILE")]
    server_key: Vec<String>,
    /// What `verify --save-checkpoint` wrote earlier. The manifests must still have all that they had then
    #[arg(long, value_name = "FILE", requires = "server_key")]
    checkpoint: Option<PathBuf>,
    /// How old the heartbeat of a running agent may be
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = units::duration)]
    max_heartbeat_age: Duration,
}

impl Args {
    pub fn request(&self, is_live: bool) -> Result<Request> {
        let mut pinned_chains = BTreeSet::new();
        for chain in &self.chain {
            pinned_chains.extend(read_chains(chain)?);
        }
        let mut server_keys = ServerKeys::default();
        self.server_key.iter().try_for_each(|key| server_keys.add(key))?;
        Ok(Request {
            server_keys,
            checkpoint: self.checkpoint.as_deref().map(read_checkpoint).transpose()?.unwrap_or_default(),
            paths: self.dirs.clone(),
            identities: Identities::read(&self.key)?,
            pinned_chains,
            max_heartbeat_age: is_live.then_some(self.max_heartbeat_age),
        })
    }
}

fn read_checkpoint(path: &Path) -> Result<Checkpoint, store::Error> {
    Checkpoint::parse(text_file::entries(&text_file::read(path)?))
        .map_err(|(line, cause)| store::Error::invalid_line(path, line, cause))
}

fn read_chains(id_or_file: &str) -> Result<Vec<Digest>> {
    if let Some(id) = parse_chain(id_or_file.trim()) {
        return Ok(vec![id]);
    }
    let path = Path::new(id_or_file);
    if !path.exists() {
        bail!("--chain {id_or_file} is neither a file nor a chain id: {NOT_A_CHAIN_ID}");
    }
    // Whatever follows the id on its line, such as the host's name, is a comment.
    let text = text_file::read(path)?;
    let ids = text_file::entries(&text).map(|(line, entry)| {
        let first_word = entry.split(|gap: char| gap.is_whitespace() || ",;#".contains(gap)).next().unwrap_or_default();
        parse_chain(first_word.trim_matches('"')).ok_or_else(|| store::Error::invalid_line(path, line, NOT_A_CHAIN_ID))
    });
    let ids = ids.collect::<Result<Vec<_>, _>>()?;
    ensure!(!ids.is_empty(), "{id_or_file} lists no chain: {NOT_A_CHAIN_ID}");
    Ok(ids)
}

fn parse_chain(text: &str) -> Option<Digest> {
    hex::decode(text).ok()?.try_into().ok()
}
