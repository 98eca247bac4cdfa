//! The result of verifying, as JSON and as text.

use alloc::collections::{BTreeMap, BTreeSet};
use core::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use winseal_format::acknowledgement::Acknowledgement;
use winseal_format::checkpoint::Checkpoint;
use winseal_format::listing::Retention;
use winseal_format::note::RunInfo;
use winseal_format::prelude::*;
use winseal_format::text::{counted, printable, rfc3339};
use winseal_format::{Digest, sha256};

use crate::finding::{Finding, Kind, Verdict};
use crate::wording::Words;

pub const UNVERIFIED_RUNS: &str = "Some of these records could be forged: this key cannot check their tags, or nothing \
    links their run to the host's chain. `winseal show` marks them.";

const MOST_NAMES_SHOWN: usize = 20;

/// The field names are those of `verify --json`.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub records: u64,
    pub lost: u64,
    pub hosts: Vec<HostReport>,
    pub findings: Vec<FindingReport>,
    pub expected_hosts: BTreeSet<String>,
    pub not_checked: Vec<NotChecked>,
    pub bundle: Option<BundleReport>,
    /// Only for a bundle.
    pub rests_on: Vec<Ground>,
    /// Whether a reader was given events whose tags or whose run nothing vouches for.
    #[serde(skip)]
    pub has_unverified_runs: bool,
    #[serde(skip)]
    pub checkpoint: Checkpoint,
    #[serde(skip)]
    acknowledgements: Vec<Acknowledgement>,
}

/// What a bundle was made for, and the times of its first and last records.
#[derive(Debug, Serialize)]
pub struct BundleReport {
    pub hosts: Vec<String>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub exported: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// A part of a verdict, and whose word it is.
#[derive(Debug, Serialize)]
pub struct Ground {
    pub on: Voucher,
    pub what: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Voucher {
    Server,
    Timestamp,
    Exporter,
}

/// By when some of a chain's segments were as they are.
#[derive(Debug, Serialize)]
pub struct Timestamp {
    pub time: String,
    pub authority: String,
    pub segments: u64,
}

/// Something that the verdict does not cover, and the option that would.
#[derive(Debug, Serialize)]
pub struct NotChecked {
    pub what: String,
    pub how: &'static str,
}

/// One chain. A host that has started anew has several.
#[derive(Debug, Serialize)]
pub struct HostReport {
    pub host: String,
    pub chain: String,
    pub verdict: Verdict,
    pub from: Option<String>,
    pub to: Option<String>,
    pub runs: usize,
    pub records: u64,
    pub lost: u64,
    pub end: Words,
    /// What shows that no newer run was removed.
    pub end_vouched_by: Option<&'static str>,
    pub gaps: Vec<Gap>,
    /// With a server's folder among the others: how much only the others hold.
    pub unshipped_bytes: Option<u64>,
    /// On the server's clock.
    pub last_arrival: Option<String>,
    pub pruned: Option<Pruning>,
    /// The first run's, and each that differs from the one before.
    pub policies: Vec<Policy>,
    /// Those that were read.
    pub segments: u64,
    pub timestamp: Option<Timestamp>,
    /// The times of the first and the last record that was read.
    #[serde(skip)]
    pub read_span: Option<(i64, i64)>,
    #[serde(skip)]
    pub span: Option<(i64, i64)>,
    /// Whether it is shown to go on after the period.
    #[serde(skip)]
    pub goes_on: bool,
    /// The newest run, unless it goes on.
    #[serde(skip)]
    pub stopped_after_run: Option<u64>,
    /// Whether a run follows a pruned one that no key at hand opens.
    #[serde(skip)]
    pub has_retired_link: bool,
    /// Whether it is in a manifest whose signer neither `--server-key` nor the log names.
    #[serde(skip)]
    pub has_unauthenticated_manifest: bool,
}

/// What the agent sealed that it was recording, and for whom.
#[derive(Debug, Serialize)]
pub struct Policy {
    pub from_run: u64,
    pub settings: BTreeMap<String, Value>,
}

/// The last prune that a signed manifest has for a chain.
#[derive(Debug, Serialize)]
pub struct Pruning {
    pub before_run: u64,
    pub before_segment: u64,
    pub time: String,
    pub policy: String,
}

/// A time between two runs, when nothing was recorded.
#[derive(Debug, Serialize)]
pub struct Gap {
    pub after_run: u64,
    #[serde(skip)]
    pub span: (i64, i64),
    pub from: String,
    pub to: String,
    pub seconds: f64,
    pub cause: Words,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindingReport {
    pub id: String,
    pub verdict: Verdict,
    pub kind: Kind,
    pub host: Option<String>,
    pub run: Option<u64>,
    pub lane: Option<u8>,
    pub first_seq: Option<u64>,
    pub last_seq: Option<u64>,
    pub time: Option<String>,
    pub message: String,
    /// It then counts for no verdict.
    pub acknowledged: Option<Acknowledged>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acknowledged {
    pub reason: String,
    pub by: String,
    pub time: String,
}

/// The run that a finding is about, if that is known.
#[derive(Default)]
pub struct Place {
    pub host: Option<String>,
    pub run: Option<u64>,
    pub digest: Digest,
}

impl Policy {
    pub fn new(from_run: u64, info: &RunInfo) -> Self {
        let watches = info.watches.iter().map(|watch| {
            format!("{}:{}:{}", watch.paths.first().map_or("", String::as_str), watch.access, watch.label)
        });
        let more = [
            ("watch", json!(watches.collect::<Vec<_>>())),
            ("auditors", json!(info.auditors)),
            ("readers", json!(info.readers)),
        ];
        Self {
            from_run,
            settings: info
                .policy
                .clone()
                .into_iter()
                .chain(more.map(|(name, value)| (name.to_owned(), value)))
                .collect(),
        }
    }
}

impl From<&Retention> for Pruning {
    fn from(Retention { kept_from, time, policy }: &Retention) -> Self {
        Self { before_run: kept_from.0, before_segment: kept_from.1, time: rfc3339(*time), policy: printable(policy) }
    }
}

impl Voucher {
    pub fn words(self) -> &'static str {
        match self {
            Self::Server => "the server's signature",
            Self::Timestamp => "a timestamp",
            Self::Exporter => "only the exporter's word",
        }
    }
}

impl FindingReport {
    pub fn nanoseconds(&self) -> Option<i64> {
        Some(self.time.as_ref()?.parse::<jiff::Timestamp>().ok()?.as_nanosecond() as i64)
    }
}

impl Report {
    pub fn new(checkpoint: Checkpoint, acknowledgements: &[Acknowledgement]) -> Self {
        Self { checkpoint, acknowledgements: acknowledgements.to_vec(), ..Self::default() }
    }

    pub fn add_host(&mut self, host: HostReport) {
        self.records += host.records;
        self.lost = self.lost.saturating_add(host.lost);
        self.hosts.push(host);
    }

    /// Returns the verdict that it counts for.
    pub fn add(&mut self, place: Place, finding: Finding) -> Verdict {
        let Finding { verdict, kind, lane, records, time, message } = finding;
        let (first_seq, last_seq) = records.map(|records| records.into_inner()).unzip();
        // The same in every check of the same log. A finding that names no record goes by its first wording, less
        // the folders that this copy is in.
        let words = || {
            message
                .first
                .split(' ')
                .filter_map(|word| word.rsplit('/').next().filter(|_| !word.ends_with(':') || word.ends_with(".wseg:")))
        };
        let subject = match first_seq {
            Some(seq) => format!("{} {seq}", lane.unwrap_or(0)),
            None => place.host.as_deref().into_iter().chain(words()).collect::<Vec<_>>().join(" "),
        };
        let kind_name = serde_json::to_string(&kind).expect("a kind is a string");
        let id = hex::encode(&sha256(&[&place.digest, kind_name.as_bytes(), subject.as_bytes()].concat())[..8]);
        let (Place { host, run, .. }, time, message) = (place, time.map(rfc3339), message.shown);
        self.count(FindingReport {
            id,
            verdict,
            kind,
            host,
            run,
            lane,
            first_seq,
            last_seq,
            time,
            message,
            acknowledged: None,
        })
    }

    pub fn add_to_host(&mut self, host: Option<&str>, finding: Finding) {
        self.add(Place { host: host.map(str::to_owned), ..Place::default() }, finding);
    }

    /// For findings that were added after their hosts. One that names no host counts for all.
    pub fn raise_hosts_to_their_findings(&mut self) {
        for host in &mut self.hosts {
            let own = self.findings.iter().filter(|finding| finding.host.iter().all(|name| *name == host.host));
            host.verdict =
                own.filter(|it| it.acknowledged.is_none()).fold(host.verdict, |worst, it| worst.max(it.verdict));
        }
    }

    /// Adds what another check of the same log found, unless this one has found it too.
    pub fn add_known(&mut self, findings: impl IntoIterator<Item = FindingReport>) {
        let mut known: BTreeSet<_> =
            self.findings.iter().map(|finding| (finding.id.clone(), finding.verdict)).collect();
        for finding in findings.into_iter().filter(|finding| known.insert((finding.id.clone(), finding.verdict))) {
            self.count(finding);
        }
    }

    fn count(&mut self, mut finding: FindingReport) -> Verdict {
        let covers = |known: &&Acknowledgement| {
            known.id == finding.id && finding.last_seq <= known.last_seq && finding.verdict != Verdict::Tampered
        };
        let acknowledged = self.acknowledgements.iter().rfind(covers).cloned();
        finding.acknowledged =
            acknowledged.map(|Acknowledgement { reason, by, time, .. }| Acknowledged { reason, by, time });
        let counted_as = if finding.acknowledged.is_some() { Verdict::Intact } else { finding.verdict };
        self.verdict = self.verdict.max(counted_as);
        self.findings.push(finding);
        counted_as
    }
}

impl fmt::Display for Report {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let (records, findings) = (counted(self.records, "record"), counted(self.findings.len() as u64, "finding"));
        let acknowledged = match self.findings.iter().filter(|finding| finding.acknowledged.is_some()).count() {
            0 => String::new(),
            count => format!(", {count} acknowledged"),
        };
        writeln!(output, "{}: {records} verified, {} lost, {findings}{acknowledged}", self.verdict.name(), self.lost)?;
        for finding in &self.findings {
            writeln!(output, "  {finding} (id {})", finding.id)?;
            if let Some(Acknowledged { reason, by, time }) = &finding.acknowledged {
                writeln!(output, "    {}", printable(&format!("acknowledged by {by} at {time}: {reason}")))?;
            }
        }
        self.bundle.iter().try_for_each(|bundle| write!(output, "\n{bundle}"))?;
        self.hosts.iter().try_for_each(|host| write!(output, "\n{host}"))?;
        for grounds in self.rests_on.chunk_by(|one, other| one.on == other.on) {
            writeln!(output, "\non {}", grounds[0].on.words())?;
            grounds.iter().try_for_each(|ground| writeln!(output, "  {}", ground.what))?;
        }
        if !self.expected_hosts.is_empty() {
            let names: Vec<&str> = self.expected_hosts.iter().take(MOST_NAMES_SHOWN).map(String::as_str).collect();
            let more = if names.len() < self.expected_hosts.len() { " and more, which --json lists" } else { "" };
            let count = counted(self.expected_hosts.len() as u64, "host");
            writeln!(output, "\nexpected {count}: {}{more}", printable(&names.join(", ")))?;
        }
        if !self.not_checked.is_empty() {
            writeln!(output, "\nnot checked")?;
        }
        self.not_checked.iter().try_for_each(|NotChecked { what, how }| writeln!(output, "  {what} ({how})"))
    }
}

impl fmt::Display for BundleReport {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let hosts = if self.hosts.is_empty() { "every host".to_owned() } else { self.hosts.join(", ") };
        let (since, until) = (self.since.as_deref().unwrap_or("the start"), self.until.as_deref().unwrap_or("then"));
        writeln!(output, "a bundle, exported at {}\n  for     {hosts}, from {since} until {until}", self.exported)?;
        self.from.iter().zip(&self.to).try_for_each(|(from, to)| writeln!(output, "  holds   {from} to {to}"))
    }
}

impl fmt::Display for Pruning {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let Self { before_run, before_segment, time, policy } = self;
        write!(output, "all before run {before_run}, segment {before_segment}, at {time} ({policy})")
    }
}

impl fmt::Display for HostReport {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let (records, runs) = (counted(self.records, "record"), counted(self.runs as u64, "run"));
        writeln!(output, "{}: {}, {records} in {runs}", self.host, self.verdict.name())?;
        writeln!(output, "  chain   {}", self.chain)?;
        if let (Some(from), Some(to)) = (&self.from, &self.to) {
            writeln!(output, "  covers  {from} to {to}")?;
        }
        self.policies.iter().try_for_each(|policy| writeln!(output, "  policy  {policy}"))?;
        self.pruned.iter().try_for_each(|pruning| writeln!(output, "  pruned  {pruning}"))?;
        for Gap { after_run, from, seconds, cause, .. } in &self.gaps {
            writeln!(output, "  gap     {seconds:.3} s from {from}, after run {after_run} ({})", cause.shown)?;
        }
        writeln!(output, "  end     {}", self.end.shown)?;
        self.last_arrival.iter().try_for_each(|time| writeln!(output, "  arrived last at {time}"))?;
        if let Some(Timestamp { time, authority, segments }) = &self.timestamp {
            let all = counted(self.segments, "segment");
            writeln!(output, "  dated   {segments} of {all} by {time}, says {authority}")?;
        }
        writeln!(
            output,
            "  newest  {} vouches that no later run was removed",
            self.end_vouched_by.unwrap_or("nothing")
        )?;
        match self.unshipped_bytes {
            Some(bytes @ 1..) => writeln!(output, "  tail    {bytes} bytes are only on the host, not on the server"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Policy {
    /// Leaves out what is off or empty, and the tuning, which changes nothing that is recorded.
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        write!(output, "from run {}:", self.from_run)?;
        for (name, value) in self.settings.iter().filter(|(name, _)| !name.ends_with("_ns") && *name != "flush") {
            let text = match value {
                Value::Null | Value::Bool(false) => String::new(),
                Value::Array(items) => items.iter().map(word).collect::<Vec<_>>().join(","),
                value => word(value),
            };
            if !text.is_empty() {
                write!(output, " {}", printable(&format!("{name}={text}")))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for FindingReport {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "[{}]", self.verdict.name())?;
        self.host.iter().try_for_each(|host| write!(output, " {host}"))?;
        self.run.iter().try_for_each(|run| write!(output, ", run {run}"))?;
        self.lane.iter().filter(|lane| **lane > 0).try_for_each(|lane| write!(output, ", lane {lane}"))?;
        match self.first_seq.zip(self.last_seq) {
            Some((first, last)) if first == last => write!(output, ", record {first}")?,
            Some((first, last)) => write!(output, ", records {first} to {last}")?,
            None => {}
        }
        if let Some(time) = &self.time {
            write!(output, ", near {time}")?;
        }
        write!(output, "{} {}", if self.host.is_some() { ":" } else { "" }, self.message)
    }
}
