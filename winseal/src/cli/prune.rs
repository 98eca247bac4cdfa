//! `winseal prune`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::json;
use tracing::{error, warn};
use winseal_format::text::{counted, human_size};
use winseal_verify::server_keys::ServerKeys;

use crate::cli::output::{print, print_json, table};
use crate::cli::store::OperatorArgs;
use crate::cli::{bucket, repeat, units};
use crate::files::now;
use crate::server::retention::archived::Archived;
use crate::server::retention::prune::{Plan, Policy};
use crate::server::store::root::require_store;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rule").required(true).multiple(true))]
#[command(after_help = "It is safe while the server runs. Exit status: 0 done, 1 a folder was left alone, 2 an error.")]
pub struct Args {
    #[command(flatten)]
    store: OperatorArgs,
    /// Remove segments whose last bytes arrived longer ago than this, as in 90d
    #[arg(long, value_name = "DURATION", value_parser = units::duration, group = "rule")]
    older_than: Option<Duration>,
    /// Remove the oldest segments until all hosts together take no more than this
    #[arg(long, value_name = "SIZE", value_parser = units::size, group = "rule")]
    max_size: Option<u64>,
    /// The same for each host
    #[arg(long, value_name = "SIZE", value_parser = units::size, group = "rule")]
    max_host_size: Option<u64>,
    /// Never remove for its size what is younger than this, so that a flood cannot push evidence out
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    keep: Option<Duration>,
    /// Only these hosts; * and ? match anything. Repeat it, or use commas
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = super::units::host_pattern)]
    host: Vec<String>,
    /// Remove only what this archive holds, as `archive --to` names it
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    only_archived: Option<String>,
    /// Go on although the store's manifest is damaged, once you have checked that no hold was lost
    #[arg(long)]
    despite_damage: bool,
    /// Say what would go, and change nothing. It needs no key
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub repeat: repeat::Args,
    #[command(flatten)]
    bucket: bucket::Args,
}

pub fn run(args: &Args) -> Result<u8> {
    args.repeat.run("prune", || round(args).map(Into::into))
}

fn round(args: &Args) -> Result<u8> {
    let dir = &args.store.dir;
    require_store(dir)?;
    let archived = args.only_archived.as_deref().map(|archive| args.holdings(archive)).transpose()?;
    let (store, server_keys) = (!args.dry_run).then(|| args.store.open()).transpose()?.unzip();
    let policy = Policy { archived, ..args.policy(server_keys.unwrap_or_default()) };
    let _lock = store.as_ref().map(|store| store.lock_retention()).transpose()?;
    let plan = Plan::make(dir, &policy)?;
    store.iter().try_for_each(|store| plan.carry_out(store, &policy))?;

    let hosts = plan.outcomes();
    let (segments, bytes) =
        hosts.iter().fold((0, 0), |(segments, bytes), host| (segments + host.segments.len(), bytes + host.bytes));
    if args.json {
        print_json(&json!({"dry_run": args.dry_run, "segments": segments, "bytes": bytes, "hosts": hosts}))?;
    } else {
        let affected = hosts.iter().filter(|host| !host.segments.is_empty() || !host.held_by.is_empty());
        let rows: Vec<_> = affected
            .map(|host| {
                let [removed, left] = [host.bytes, host.bytes_left].map(human_size);
                [host.host.clone(), host.segments.len().to_string(), removed, left, host.held_by.join(", ")]
            })
            .collect();
        if !rows.is_empty() {
            print(&table(["HOST", "SEGMENTS", "SIZE", "LEFT", "HELD BY"], rows))?;
        }
        let verb = if args.dry_run { "would remove" } else { "removed" };
        print(&format!("{verb} {}, {}\n", counted(segments as u64, "segment"), human_size(bytes)))?;
    }
    if let count @ 1.. = hosts.iter().filter(|host| host.awaits_archive).count() {
        warn!(
            "older segments of {} stay, since the archive lacks them; run `winseal archive`",
            counted(count as u64, "host")
        );
    }
    let problems = hosts.iter().filter_map(|host| Some((&host.folder, host.problem.as_ref()?)));
    Ok((problems.inspect(|(folder, problem)| error!("{folder} was left alone: {problem}")).count() > 0).into())
}

impl Args {
    #[cfg(feature = "s3")]
    fn holdings(&self, archive: &str) -> Result<Archived> {
        let location = archive.parse().map_err(|error| anyhow!("--only-archived: {error}"))?;
        super::block_on(crate::server::retention::archive::holdings(&self.bucket.access()?.open(&location, None)?))
    }

    #[cfg(not(feature = "s3"))]
    fn holdings(&self, _: &str) -> Result<Archived> {
        Err(anyhow!(bucket::NO_S3))
    }

    fn policy(&self, server_keys: ServerKeys) -> Policy {
        let ago = |age: Duration| now().saturating_sub(age.as_nanos() as i64);
        let words = [
            self.older_than.map(|age| format!("older than {}", units::duration_text(age))),
            self.max_size.map(|size| format!("store over {}", human_size(size))),
            self.max_host_size.map(|size| format!("host over {}", human_size(size))),
        ];
        Policy {
            older_than: self.older_than.map(ago),
            max_bytes: self.max_size,
            max_bytes_a_host: self.max_host_size,
            keep_since: self.keep.map(ago),
            archived: None,
            hosts: self.host.clone(),
            server_keys,
            despite_damage: self.despite_damage,
            words: words.into_iter().flatten().collect::<Vec<_>>().join(", "),
        }
    }
}
