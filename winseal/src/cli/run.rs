//! `winseal run`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use tracing::{info, warn};
use winseal_format::Version;
use winseal_format::pack::Tagging;
use winseal_format::text::{MAX_HOST_NAME_BYTES, escape, is_host_name, shell_word};

use crate::agent::state::folder::AgentFolder;
use crate::agent::state::spool::Bound;
use crate::agent::{self, FlushPolicy, Flushing};
use crate::cli::{name_of, route, selection, units};
use crate::files::age_keys::{self, MAX_RECIPIENTS, Recipient, recipients_of};
use crate::kernel::gate::Holding;
use crate::kernel::{self, Selection};
use crate::ssh::Remote;
use crate::ssh::client::Client;

pub const SERVICE_DIR: &str = "/var/lib/winseal";
const COMMAND_DIR: &str = "winseal-log";
/// With a server. Without one, the host has the only copy, and nothing bounds it unless asked to.
const DEFAULT_MAX_SPOOL: u64 = 4 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// Where to keep the log and the agent's state [default: /var/lib/winseal, or ./winseal-log with a command]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Who can read and verify the log: a public key from `winseal keygen`. Repeat for several
    #[arg(long, value_name = "PUBLIC_KEY")]
    auditor: Vec<String>,
    /// Who can read the log, but neither check nor forge its tags. Repeat for several
    #[arg(long, value_name = "PUBLIC_KEY")]
    reader: Vec<String>,
    /// The host's name in the log [default: its host name]
    #[arg(long, value_name = "HOST")]
    name: Option<String>,
    /// Where the host's files are, for an agent in a container: the names of containers and users, and the paths of rules, watches and filters
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// The most disk that the log may take here. Shipped segments make room, oldest first [default: 4GiB with a server, else no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    max_spool: Option<u64>,
    /// What to do at --max-spool when there is no server
    #[arg(long, value_enum, default_value = "lose")]
    when_full: WhenFull,
    /// Pin the probes in this folder of a BPF file system, so that they go on sealing if the agent is killed or gets SIGUSR1
    #[arg(long, value_name = "DIR")]
    pin: Option<PathBuf>,
    /// Take over from a running agent with another such name, and give way to a later one. For pods that overlap. Needs --pin
    #[arg(long, value_name = "NAME")]
    instance: Option<String>,
    /// Serve /metrics, /healthz and /readyz over HTTP here, as in 127.0.0.1:9477
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// Seal the entries that applications write to this Unix socket, as JSON lines or with `winseal log`
    #[arg(long, value_name = "PATH")]
    app_socket: Option<PathBuf>,

    #[command(flatten)]
    selection: selection::Args,

    /// The server to stream the log to. Of several, the agent picks one and stays with it
    #[arg(long, value_name = "ssh://USER@HOST:PORT", help_heading = "Server")]
    remote: Vec<Remote>,
    /// The OpenSSH private key to log in with
    #[arg(long, value_name = "FILE", help_heading = "Server")]
    ssh_key: Option<PathBuf>,
    /// An OpenSSH known_hosts file with the server's key
    #[arg(long, value_name = "FILE", help_heading = "Server")]
    known_hosts: Option<PathBuf>,
    #[command(flatten)]
    route: route::Args,
    /// How long to wait for the server when stopping
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = units::duration, help_heading = "Server")]
    drain_timeout: Duration,
    /// How much is sent before the SSH session's keys are renewed
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = units::size, help_heading = "Server")]
    rekey_limit: u64,

    /// Start no program until the server has all earlier records and the attempt. Needs CAP_SYS_ADMIN
    #[arg(long, help_heading = "Held execs")]
    hold_exec: bool,
    /// Hold only the programs on this path's file system. Repeat for several [default: every local one]
    #[arg(long, value_name = "PATH", help_heading = "Held execs")]
    hold_exec_on: Vec<PathBuf>,
    /// How long an exec waits at most. After that it goes ahead, and the log says so
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = units::duration, help_heading = "Held execs")]
    hold_timeout: Duration,

    /// How many counters number the records
    #[arg(long, value_enum, default_value = "one", help_heading = "Tuning")]
    lanes: Lanes,
    /// Which tags are stored [default: block with the presets changes, flows and none, else record]
    #[arg(long, value_enum, help_heading = "Tuning")]
    tags: Option<Tags>,
    /// How the log is stored
    #[arg(long, value_enum, value_name = "VERSION", default_value = "2", help_heading = "Tuning")]
    format_version: FormatVersion,
    /// Who moves records out of the per-CPU caches
    #[arg(long, value_enum, default_value = "hybrid", help_heading = "Tuning")]
    flush: Flush,
    /// How long a record may wait in a cache before that is due for flushing
    #[arg(long, value_name = "DURATION", default_value = "0.2ms", value_parser = units::duration, help_heading = "Tuning")]
    cache_age: Duration,
    /// How often the agent sweeps caches that hold records. A busy agent also writes and ships this often, or each 10ms
    #[arg(long, value_name = "DURATION", default_value = "0.8ms", value_parser = units::duration, help_heading = "Tuning")]
    sweep_interval: Duration,
    /// The priority of the thread that moves records out of the kernel
    #[arg(long, value_enum, default_value = "realtime", help_heading = "Tuning")]
    scheduling: Scheduling,
    /// The size at which a new segment file is started
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = units::size, help_heading = "Tuning")]
    segment_size: u64,

    /// Record only this command and its descendants, and exit with its status
    #[arg(last = true, help_heading = "Arguments")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Lanes {
    /// It puts the events of all CPUs in one sealed order
    One,
    /// Busy CPUs do not slow each other down. Between them, order goes by the clock
    PerCpu,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Tags {
    /// That of each record, so that a finding names the record
    Record,
    /// The sum for each block, which saves 8 bytes a record. One changed record spoils its whole block
    Block,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum FormatVersion {
    /// For readers that are not upgraded yet
    #[value(name = "1")]
    One,
    /// Far smaller
    #[value(name = "2")]
    Two,
}

#[derive(Clone, Copy, ValueEnum)]
enum Flush {
    /// Each CPU flushes its own cache
    #[value(name = "self")]
    Own,
    /// Each event also checks another CPU's cache
    Community,
    /// The agent sweeps the caches
    Daemon,
    /// Community flushing, with sweeps when events are too few for it
    Hybrid,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Scheduling {
    /// Ahead of ordinary processes, as far as that is permitted
    Realtime,
    /// As it was started
    Normal,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum WhenFull {
    /// Keep the old records, and count new events as lost
    Lose,
    /// Remove the oldest segments
    Expire,
}

pub fn run(args: Args) -> Result<u8> {
    let mut options = args.options()?;
    ensure!(
        !options.auditors.is_empty() || !args.is_service(),
        "--auditor is needed, or nobody could read the log: run `winseal keygen --out FILE` on another machine, and give the public key that it prints"
    );
    let folder = options.folder.clone();
    let server = args.server()?;
    kernel::check_privileges()?;
    let made_key = options.auditors.is_empty().then(|| key_beside(&folder));
    if let Some(path) = &made_key {
        options.auditors = if path.exists() { recipients_of(path)? } else { vec![age_keys::generate(path)?] };
        warn!(
            "with no --auditor, the key is {}. It must leave this host, or whoever gets root here can forge the log",
            path.display()
        );
    }

    let status = super::block_on(agent::run(options, server));
    if let (Some(key), Ok(_)) = (&made_key, &status) {
        let [folder, key] = [&folder, key].map(|path| shell_word(&path.to_string_lossy()));
        info!("check the log with: winseal verify {folder} --key {key}");
    }
    status
}

impl Args {
    pub fn is_service(&self) -> bool {
        self.command.is_empty()
    }

    pub fn options(&self) -> Result<agent::Options> {
        let (mut options, rules) = (self.options_but_selection()?, self.selection.audit_rules(&self.host_root)?);
        if !rules.lines.is_empty() {
            options
                .policy
                .insert("audit_rules".to_owned(), json!({"lines": rules.lines.len(), "sha256": rules.digest()}));
        }
        let selection = Selection {
            by_descent: !self.is_service(),
            cache_age: self.cache_age,
            community_flush: options.flushing.has_community(),
            lane_per_cpu: self.lanes == Lanes::PerCpu,
            ..self.selection.selection(&self.host_root, &rules)?
        };
        Ok(agent::Options { selection, first_notes: rules.notes(), ..options })
    }

    /// For a command that records nothing, and must work although a cgroup is gone.
    pub fn options_but_selection(&self) -> Result<agent::Options> {
        let (auditors, readers) = (recipients("--auditor", &self.auditor)?, recipients("--reader", &self.reader)?);
        ensure!(
            self.is_service() || self.selection.cgroup.is_empty(),
            "--cgroup and a command each say what to record; give one of them"
        );
        ensure!(self.host_root.is_dir(), "--host-root {} is not a folder; check the path", self.host_root.display());
        ensure!(
            auditors.len() + readers.len() <= MAX_RECIPIENTS,
            "there can be at most {MAX_RECIPIENTS} auditors and readers; give fewer"
        );
        for (option, value) in [("--cache-age", self.cache_age), ("--sweep-interval", self.sweep_interval)] {
            ensure!(
                (Duration::from_micros(50)..=Duration::from_secs(1)).contains(&value),
                "{option} must be from 50us to 1s"
            );
        }
        ensure!((256 << 10..=64 << 20).contains(&self.segment_size), "--segment-size must be from 256KiB to 64MiB");
        ensure!(
            self.is_service() || self.pin.is_none(),
            "--pin is for a service; a command's run ends with the command"
        );
        if let Some(instance) = &self.instance {
            ensure!(self.pin.is_some(), "--instance needs --pin, which keeps recording between two agents");
            ensure!(is_host_name(instance), "--instance takes letters, digits, dots, dashes and underscores");
        }
        ensure!(self.hold_exec || self.hold_exec_on.is_empty(), "--hold-exec-on narrows --hold-exec; give that too");
        ensure!(
            (Duration::from_millis(1)..=Duration::from_secs(60)).contains(&self.hold_timeout),
            "--hold-timeout must be from 1ms to 60s"
        );
        let spool = self.spool()?;

        let policy = match self.flush {
            Flush::Own => FlushPolicy::Own,
            Flush::Community => FlushPolicy::Community,
            Flush::Daemon => FlushPolicy::Daemon,
            Flush::Hybrid => FlushPolicy::Hybrid,
        };
        let flushing = Flushing { policy, cache_age: self.cache_age, sweep_interval: self.sweep_interval };
        Ok(agent::Options {
            folder: self.folder(),
            host_root: self.host_root.clone(),
            host: self.host()?,
            realtime: self.scheduling == Scheduling::Realtime,
            auditors,
            readers,
            selection: Selection::default(),
            flushing,
            format: if self.format_version == FormatVersion::One { Version::One } else { Version::Two },
            tagging: if self.tags() == Tags::Block { Tagging::Block } else { Tagging::Record },
            policy: self.sealed_policy(),
            first_notes: Vec::new(),
            // Room is made a segment at a time.
            segment_bytes: self.segment_size.min(spool.max_bytes.map_or(u64::MAX, |most| most / 8)),
            spool,
            pin: self.pin.clone(),
            instance: self.instance.clone(),
            metrics: self.metrics.clone(),
            app_socket: self.app_socket.clone(),
            holding: self
                .hold_exec
                .then(|| Holding { file_systems: self.hold_exec_on.clone(), timeout: self.hold_timeout }),
            drain_timeout: self.drain_timeout,
            command: self.command.clone(),
        })
    }

    fn tags(&self) -> Tags {
        self.tags.unwrap_or(if self.selection.preset().is_lean() { Tags::Block } else { Tags::Record })
    }

    fn folder(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(|| if self.is_service() { SERVICE_DIR } else { COMMAND_DIR }.into())
    }

    fn remote(&self) -> Option<&Remote> {
        Remote::choose(
            &self.remote,
            &self.host().unwrap_or_default(),
            AgentFolder::server_of(&self.folder()).as_deref(),
        )
    }

    fn spool(&self) -> Result<Bound> {
        let may_expire = self.when_full == WhenFull::Expire;
        ensure!(self.max_spool.is_none_or(|most| most >= 1 << 20), "--max-spool must be at least 1MiB");
        ensure!(
            !may_expire || self.remote.is_empty(),
            "--when-full expire would remove records before the server has them; with --remote, leave it out"
        );
        ensure!(!may_expire || self.max_spool.is_some(), "--when-full expire needs --max-spool, to say when");
        Ok(Bound { max_bytes: self.max_spool.or(self.remote.first().map(|_| DEFAULT_MAX_SPOOL)), may_expire })
    }

    fn host(&self) -> Result<String> {
        let name =
            self.name.clone().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        ensure!(
            is_host_name(&name),
            "{name:?} cannot name a host; give --name up to {MAX_HOST_NAME_BYTES} letters, digits, dots, dashes and underscores"
        );
        Ok(name)
    }

    pub fn server(&self) -> Result<Option<Client>> {
        match (self.remote(), &self.ssh_key, &self.known_hosts) {
            (Some(remote), Some(key), Some(known_hosts)) => {
                ensure!((1 << 20..=1 << 30).contains(&self.rekey_limit), "--rekey-limit must be from 1MiB to 1GiB");
                let mut client = self.route.client(remote.clone(), key, known_hosts)?;
                client.rekey_bytes = self.rekey_limit as usize;
                Ok(Some(client))
            }
            (Some(_), ..) => {
                bail!("--remote needs --ssh-key to log in with, and --known-hosts to check the server's key")
            }
            (None, None, None) if self.route.is_empty() => Ok(None),
            (None, ..) => bail!(
                "--ssh-key, --known-hosts, --ssh-cert, --jump and --proxy are for a server; add --remote ssh://USER@HOST:PORT"
            ),
        }
    }

    fn sealed_policy(&self) -> BTreeMap<String, Value> {
        let scope = if !self.is_service() {
            "command"
        } else if self.selection.cgroup.is_empty() {
            "host"
        } else {
            "cgroup"
        };
        let escaped = |path: &Path| escape(path.as_os_str().as_encoded_bytes());
        let policy = [
            ("scope", json!(scope)),
            ("remote", json!(self.remote().map(ToString::to_string))),
            ("max_spool", json!(self.spool().ok().and_then(|bound| bound.max_bytes))),
            ("when_full", name_of(&self.when_full).into()),
            ("pinned", self.pin.is_some().into()),
            ("app_socket", json!(self.app_socket.as_deref().map(escaped))),
            ("hold_exec", self.hold_exec.into()),
            ("hold_exec_on", self.hold_exec_on.iter().map(|path| escaped(path)).collect()),
            ("hold_timeout_ns", json!(self.hold_exec.then_some(self.hold_timeout.as_nanos() as u64))),
            ("lanes", name_of(&self.lanes).into()),
            ("tags", name_of(&self.tags()).into()),
            ("flush", name_of(&self.flush).into()),
            ("cache_age_ns", json!(self.cache_age.as_nanos() as u64)),
            ("sweep_interval_ns", json!(self.sweep_interval.as_nanos() as u64)),
        ];
        policy
            .into_iter()
            .chain(self.selection.sealed_policy(&self.host_root))
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }
}

/// Parsed here, since clap would repeat a private key given by mistake.
fn recipients(option: &str, keys: &[String]) -> Result<Vec<Recipient>> {
    keys.iter().map(|key| age_keys::parse_recipient(key).map_err(|why| anyhow!("{option}: {why}"))).collect()
}

/// Outside the log's folder, so that copying or deleting the log does not take the key along.
fn key_beside(folder: &Path) -> PathBuf {
    let named = if folder.file_name().is_some() {
        folder.components().collect()
    } else {
        folder.canonicalize().unwrap_or_default()
    };
    named.with_added_extension("key")
}
