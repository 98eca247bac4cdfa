//! The options of every command that reads a log.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use jiff::civil::Date;
use winseal_format::Digest;
use winseal_format::acknowledgement::Acknowledgement;
use winseal_format::text::is_host_name;
use winseal_verify::period::Period;
use winseal_verify::request::{Progress, Request};
use winseal_verify::timestamps::{Timestamp, Timestamps};

use crate::cli::places::{self, Folders, Opened};
use crate::cli::units;
use crate::events::read::Inquiry;
use crate::files::age_keys::read_identities;
use crate::files::manifest::read_checkpoint;
use crate::files::{self, text_file, timestamps};
use crate::ssh::manifest_key::read_server_keys;

const NOT_A_CHAIN_ID: &str = "a chain id is the 64 hexadecimal digits that the agent printed at its first start";

#[derive(clap::Args)]
#[group(id = "reading")]
pub struct Args {
    #[command(flatten)]
    places: places::Args,
    /// An auditor's or reader's private key, or that of a bundle's recipient. Repeat for several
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
    /// A timestamping authority's certificate or its issuer's, to check timestamps with. Repeat for several
    #[arg(long, value_name = "FILE", requires = "server_key")]
    tsa_cert: Vec<PathBuf>,
    /// The timestamps that `witness --tsa` keeps [default: those of a bundle, or beside --checkpoint]
    #[arg(long, value_name = "DIR", requires = "tsa_cert")]
    timestamps: Option<PathBuf>,
    /// Only these hosts; * and ? match anything. Repeat it, or use commas
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = super::units::host_pattern)]
    host: Vec<String>,
    /// Only from this time on, as in 2026-03-01T12:30:00Z or 2h
    #[arg(long, value_name = "TIME", value_parser = time_text)]
    since: Option<String>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = time_text)]
    until: Option<String>,
    /// The file in which `winseal ack` records the findings that were looked into
    #[arg(long, value_name = "FILE")]
    pub acks: Option<PathBuf>,
    /// How old the heartbeat of a running agent may be
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = units::duration)]
    max_heartbeat_age: Duration,
}

#[derive(Clone, Copy)]
struct Until {
    time: i64,
    /// If no time of day was given.
    day: Option<Date>,
}

impl Args {
    /// For the commands that read events, which let a running agent's heartbeat stand for a close.
    pub fn inquiry(&self, progress: Option<Box<dyn Progress>>) -> Result<Inquiry> {
        let (mut inquiry, _) = self.open(true, Folders::AsTheyChange)?;
        inquiry.request.progress = progress;
        Ok(inquiry)
    }

    /// Also returns the timestamps that it has read.
    pub fn open(&self, is_live: bool, folders: Folders) -> Result<(Inquiry, Vec<Timestamp>)> {
        let mut request = self.request(is_live)?;
        let Opened { places, paths, archives, bundle } = self.places.open(folders)?;
        let beside = self.checkpoint.as_deref().map(timestamps::folder_beside).filter(|folder| folder.exists());
        let mut stamps = match self.timestamps.as_ref().or(beside.as_ref()) {
            Some(folder) => timestamps::read(folder, request.period)?,
            None => Vec::new(),
        };
        if let Some(bundle) = &bundle {
            winseal_verify::bundle::open(&mut request, &bundle.contents, &bundle.enclosure()?)
                .with_context(|| bundle.root.to_string())?;
            stamps.extend(bundle.timestamps()?);
        }
        ensure!(
            self.tsa_cert.is_empty() || !stamps.is_empty() || bundle.is_some(),
            "there is no timestamp for --tsa-cert to check; give the --checkpoint of `winseal witness --tsa`, or --timestamps"
        );
        let authorities = timestamps::read_authorities(&self.tsa_cert)?;
        request.timestamps = Timestamps::check(&stamps, &authorities, |subject| request.asks_for(subject));
        Ok((Inquiry { request: Request { paths, archives, ..request }, places: places.into() }, stamps))
    }

    fn request(&self, is_live: bool) -> Result<Request> {
        crate::kernel::keep_freed_memory();
        let mut pinned_chains = BTreeSet::new();
        for chain in &self.chain {
            pinned_chains.extend(read_chains(chain)?);
        }
        let (since, until) =
            (self.since.as_deref().map(units::time).transpose(), self.until.as_deref().map(until).transpose());
        let server_keys = read_server_keys(&self.server_key)?;
        Ok(Request {
            hosts: self.host.clone(),
            period: period(since.map_err(Error::msg)?, until.map_err(Error::msg)?)?,
            acknowledgements: self.acks.as_deref().map(read_acknowledgements).transpose()?.unwrap_or_default(),
            server_keys,
            checkpoint: self.checkpoint.as_deref().map(read_checkpoint).transpose()?.unwrap_or_default(),
            identities: read_identities(&self.key)?,
            pinned_chains,
            max_heartbeat_age: is_live.then_some(self.max_heartbeat_age),
            ..Request::default()
        })
    }
}

/// An age is kept as text, so that each round of `--every` counts it from its own start.
fn time_text(text: &str) -> Result<String, String> {
    units::time(text).map(|_| text.to_owned())
}

fn until(text: &str) -> Result<Until, String> {
    Ok(Until { time: units::time(text)?, day: units::day(text) })
}

fn period(since: Option<i64>, until: Option<Until>) -> Result<Period> {
    if let Some((since, until)) = since.zip(until) {
        ensure!(since <= until.time, "--since is after --until; swap them");
        // One instant may be asked about, but nobody who names a day means that.
        if let Some(day) = until.day.filter(|_| since == until.time) {
            bail!(
                "the period is empty, since --since and --until are both the start of {day}; for that whole day, give --until {day}T23:59:59.999999999Z"
            );
        }
    }
    Ok(Period { since, until: until.map(|until| until.time) })
}

fn read_acknowledgements(path: &Path) -> Result<Vec<Acknowledgement>, files::Error> {
    let parse = |(line, entry)| {
        let wrong = |_| {
            files::Error::invalid_line(path, line, "this is not a line that `winseal ack` wrote; mend or remove it")
        };
        serde_json::from_str(entry).map_err(wrong)
    };
    text_file::entries(&text_file::read(path)?).map(parse).collect()
}

/// Names with commas between them, or a file with such names at the start of each line.
pub fn read_hosts(names_or_file: &str) -> Result<Vec<String>> {
    let path = Path::new(names_or_file);
    if !path.exists() || path.is_dir() {
        let names: Vec<String> = names_or_file.split(',').map(|name| name.trim().to_owned()).collect();
        ensure!(
            names.iter().all(|name| is_host_name(name)),
            "--expect-hosts {names_or_file} is neither a file nor a list of hosts' names"
        );
        return Ok(names);
    }
    let text = text_file::read(path)?;
    let mut names = Vec::new();
    for (line, entry) in text_file::entries(&text) {
        let reason = "this is not a host's name; write one at the start of each line";
        ensure!(is_host_name(first_word(entry)), files::Error::invalid_line(path, line, reason));
        names.extend(hosts_on_line(entry).into_iter().map(str::to_owned));
    }
    ensure!(!names.is_empty(), "{names_or_file} lists no host");
    Ok(names)
}

/// The list ends at the first other word, so that a table's further columns are ignored.
fn hosts_on_line(entry: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for cell in text_file::without_comment(entry).split(',').filter(|cell| !cell.trim().is_empty()) {
        let name = first_word(cell.trim());
        let is_alone = name == cell.trim().trim_matches('"');
        // Several words straight after a comma are a cell of a CSV file.
        if is_host_name(name) && (is_alone || names.is_empty() || cell.starts_with(char::is_whitespace)) {
            names.push(name);
        }
        if !is_alone {
            break;
        }
    }
    names
}

/// Whatever follows it on its line is a comment.
fn first_word(entry: &str) -> &str {
    entry.split(|gap: char| gap.is_whitespace() || ",;#".contains(gap)).next().unwrap_or_default().trim_matches('"')
}

fn read_chains(id_or_file: &str) -> Result<Vec<Digest>> {
    if let Some(id) = parse_chain(id_or_file.trim()) {
        return Ok(vec![id]);
    }
    let path = Path::new(id_or_file);
    if !path.exists() {
        bail!("--chain {id_or_file} is neither a file nor a chain id: {NOT_A_CHAIN_ID}");
    }
    let text = text_file::read(path)?;
    let ids = text_file::entries(&text).map(|(line, entry)| {
        parse_chain(first_word(entry)).ok_or_else(|| files::Error::invalid_line(path, line, NOT_A_CHAIN_ID))
    });
    let ids = ids.collect::<Result<Vec<_>, _>>()?;
    ensure!(!ids.is_empty(), "{id_or_file} lists no chain: {NOT_A_CHAIN_ID}");
    Ok(ids)
}

fn parse_chain(text: &str) -> Option<Digest> {
    hex::decode(text).ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_in_a_list_is_expected_and_no_other_word() {
        for (line, expected) in [
            ("web-1, web-2", &["web-1", "web-2"][..]),
            ("\"web-1\",\"web-2\", # web-3, web-4", &["web-1", "web-2"]),
            ("web-1 , web-2 in Paris, France", &["web-1", "web-2"]),
            ("web-1\tnginx, redis", &["web-1"]),
            ("web-1,front end,Paris", &["web-1"]),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, line).unwrap();
            assert_eq!(read_hosts(file.path().to_str().unwrap()).unwrap(), expected, "{line}");
        }
    }

    #[test]
    fn a_period_from_a_day_to_itself_is_refused_with_the_way_to_ask_for_that_day() {
        let between = |start, end| period(units::time(start).ok(), until(end).ok());
        let message = between("2026-03-01", "2026-03-01").unwrap_err().to_string();
        assert!(message.contains("period is empty"), "{message}");
        let day = between("2026-03-01", message.rsplit(' ').next().unwrap()).unwrap();
        assert_eq!(day.until.unwrap() + 1, units::time("2026-03-02").unwrap());
        assert!(between("2026-03-01", "2026-03-02").is_ok());
        assert!(between("2026-03-01T00:00:00Z", "2026-03-01T00:00:00Z").is_ok());
    }
}
