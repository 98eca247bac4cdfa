//! `winseal archive`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use tracing::{error, info, warn};
use winseal_format::text::{counted, human_size, printable, short_time};

use crate::cli::output::{print, print_json};
use crate::cli::{bucket, repeat, units};
use crate::files::now;
use crate::s3::{Access, Location, Lock, Locking};
use crate::server::retention::archive::{Transfer, restore, upload};
use crate::server::store::root::require_store;

const DEFAULT_RETENTION: Duration = Duration::from_secs(90 * 86400);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("direction").required(true))]
#[command(
    after_help = "The credentials come from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or with --credential-chain from a role.\n\
    Exit status: 0 done, 1 some file was left out, 2 an error."
)]
pub struct Args {
    /// The server's --dir, or with --from the folder to restore into
    #[arg(long)]
    dir: PathBuf,
    /// Upload what is not there yet. Give each server its own prefix
    #[arg(long, value_name = "s3://BUCKET/PREFIX", group = "direction")]
    to: Option<Location>,
    /// Download an archive, for `verify` and `show`
    #[arg(long, value_name = "s3://BUCKET/PREFIX", group = "direction")]
    from: Option<Location>,
    /// Only these hosts; * and ? match anything. Repeat it, or use commas
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = super::units::host_pattern)]
    host: Vec<String>,
    /// Lock each object for this long [default: the bucket's rule, or 90d if it has Object Lock and no rule]
    #[arg(long, value_name = "DURATION", value_parser = units::duration, conflicts_with = "from")]
    retain: Option<Duration>,
    /// Who can shorten the lock
    #[arg(long, value_enum, default_value = "governance", requires = "retain")]
    lock_mode: LockMode,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub repeat: repeat::Args,
    #[command(flatten)]
    bucket: bucket::Args,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LockMode {
    /// Users with a special permission
    Governance,
    /// Nobody
    Compliance,
}

pub fn run(args: &Args) -> Result<u8> {
    let access = args.bucket.access()?;
    args.repeat.run("archive", || round(args, &access).map(Into::into))
}

fn round(args: &Args, access: &Access) -> Result<u8> {
    let (verb, transfer) = match (&args.to, &args.from) {
        (Some(location), _) => ("archived", super::block_on(args.upload(access, location))?),
        (_, Some(location)) => {
            ("restored", super::block_on(restore(&args.dir, &args.host, &access.open(location, None)?))?)
        }
        _ => unreachable!("clap requires one"),
    };
    if args.json {
        print_json(&transfer)?;
    } else {
        let (files, size) = (counted(transfer.files, "file"), human_size(transfer.bytes));
        print(&format!("{verb} {files}, {size}; {} there already\n", transfer.skipped))?;
    }
    transfer.problems.iter().for_each(|problem| error!("{}", printable(problem)));
    Ok((!transfer.problems.is_empty()).into())
}

impl Args {
    async fn upload(&self, access: &Access, location: &Location) -> Result<Transfer> {
        require_store(&self.dir)?;
        let retention = match (access.locking(location).await?, self.retain) {
            (Locking::Unavailable, Some(_)) => {
                bail!("the bucket has no Object Lock; use one that has, or leave out --retain")
            }
            (Locking::Unavailable, None) => {
                warn!("the bucket has no Object Lock, so whoever has its credentials can delete the archive");
                None
            }
            (Locking::ByDefault, None) => None,
            (_, retain) => Some(retain.unwrap_or(DEFAULT_RETENTION)),
        };
        let lock = retention.map(|time| Lock {
            is_compliance: self.lock_mode == LockMode::Compliance,
            until: now().saturating_add(time.as_nanos() as i64),
        });
        lock.iter().for_each(|lock| info!("new objects are locked until {}", short_time(lock.until)));
        // Only a put may carry the lock's headers.
        upload(&self.dir, &self.host, &access.open(location, lock.as_ref())?, &access.open(location, None)?).await
    }
}
