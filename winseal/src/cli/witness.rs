//! `winseal witness`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use tracing::error;
use url::Url;
use winseal_format::text::{counted, human_size, printable, rfc3339};
use winseal_verify::request::Request;
use winseal_verify::witness::{Outcome, Prune, Testimony, Witness};

use crate::cli::output::{print, print_json};
use crate::cli::places::{self, Folders};
use crate::cli::{repeat, units};
use crate::events::read::explained;
use crate::files::timestamps::read_authorities;
use crate::monitor::Round;
use crate::server::witness::{Authority, Notebook};
use crate::ssh::manifest_key::read_server_keys;

const UNDECIDED: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "It has no key that reads a record, so it gives no verdict on a log.\n\
    Exit status: 0 the store agrees with its manifests and extends the checkpoint, 1 it does not, \
    2 nothing could be checked, 3 it cannot yet tell, or got no timestamp.")]
pub struct Args {
    /// The server's public SSH key, or a file with it. Repeat for several
    #[arg(long, required = true, value_name = "KEY|FILE")]
    server_key: Vec<String>,
    /// Where the manifests ended at the last look. It is made at the first. Keep it out of the server's reach
    #[arg(long, value_name = "FILE")]
    checkpoint: PathBuf,
    /// Have each new checkpoint timestamped by this authority (RFC 3161), and keep both in FILE.timestamps
    #[arg(long, value_name = "URL")]
    tsa: Option<String>,
    /// The authority's certificate or its issuer's, to check each timestamp at once. Repeat for several
    #[arg(long, value_name = "FILE", requires = "tsa")]
    tsa_cert: Vec<PathBuf>,
    /// Only these hosts; * and ? match anything. Repeat it, or use commas
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = units::host_pattern)]
    host: Vec<String>,
    /// Print one JSON object for each round
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub repeat: repeat::Args,
    #[command(flatten)]
    places: places::Args,
}

/// The field names are those of `witness --json`.
#[derive(Serialize)]
struct Look {
    #[serde(flatten)]
    testimony: Testimony,
    saved: bool,
    timestamp: Option<String>,
}

pub fn run(args: &Args) -> Result<u8> {
    let (authority, opened) = (args.authority()?, args.places.open(Folders::AsListed)?);
    ensure!(opened.bundle.is_none(), "a bundle does not grow; check it with `winseal verify`");
    let server_keys = read_server_keys(&args.server_key)?;
    let (paths, archives) = (opened.paths, opened.archives);
    let mut request = Request { paths, archives, hosts: args.host.clone(), server_keys, ..Request::default() };
    let (notebook, mut witness) = (Notebook::open(&args.checkpoint)?, Witness::default());
    witness.is_thorough = args.repeat.every.is_none();

    args.repeat.run("witness", || {
        request.checkpoint = notebook.checkpoint()?;
        let testimony = witness.look(&request, &opened.places).map_err(explained)?;
        let mut round = Round { findings: Some(testimony.findings.len()), ..status_of(testimony.result).into() };
        // A checkpoint of a store that was interfered with would make the interference the new truth.
        let saved = testimony.result != Outcome::Disagrees && !testimony.checkpoint.0.is_empty();
        if let Some(authority) = authority.as_ref().filter(|_| saved) {
            let stamped = super::block_on(notebook.stamp(&testimony.checkpoint, authority));
            let place = authority.url.host_str().unwrap_or_default();
            round.stamped =
                stamped.inspect_err(|why| error!("{place} gave no timestamp: {}", printable(&why.to_string()))).ok();
            round.status = if round.stamped.is_some() { round.status } else { UNDECIDED };
        }
        let look = Look { testimony, saved, timestamp: round.stamped.map(rfc3339) };
        if args.json { print_json(&look) } else { print(&as_text(&look)) }?;
        // Last, since no later round tells of the prunes that it covers.
        if saved {
            notebook.save(&look.testimony.checkpoint)?;
        }
        Ok(round)
    })
}

impl Args {
    fn authority(&self) -> Result<Option<Authority>> {
        let Some(text) = &self.tsa else { return Ok(None) };
        let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| anyhow!("write --tsa as https://HOST/PATH or http://HOST/PATH"))?;
        Ok(Some(Authority { url, certificates: read_authorities(&self.tsa_cert)? }))
    }
}

fn status_of(outcome: Outcome) -> u8 {
    match outcome {
        Outcome::Agrees => 0,
        Outcome::Disagrees => 1,
        Outcome::Undecided => UNDECIDED,
    }
}

fn as_text(Look { testimony, saved, timestamp }: &Look) -> String {
    let result = match testimony.result {
        Outcome::Agrees => "agrees",
        Outcome::Disagrees => "disagrees",
        Outcome::Undecided => "undecided",
    };
    let [manifests, segments, findings] = [
        (testimony.manifests, "manifest"),
        (testimony.segments, "segment"),
        (testimony.findings.len() as u64, "finding"),
    ]
    .map(|(count, noun)| counted(count, noun));
    let mut text =
        format!("{result}: {manifests}, {segments}, {} read, {findings}\n", human_size(testimony.bytes_read));
    testimony.findings.iter().for_each(|finding| _ = writeln!(text, "  {finding}"));
    for Prune { host, time, chains } in &testimony.prunes {
        let extents: String = chains.iter().map(|pruning| format!(": {pruning}")).collect();
        _ = writeln!(text, "  {host} was pruned{}", if chains.is_empty() { format!(" at {time}") } else { extents });
    }
    text + &match (saved, timestamp) {
        (false, _) => "the checkpoint stays as it was\n".to_owned(),
        (true, None) => "the checkpoint is saved\n".to_owned(),
        (true, Some(time)) => format!("the checkpoint is saved, and has a timestamp of {time}\n"),
    }
}
