//! What a check of a log has to report. Tampering is a finding, not an error.

use core::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use winseal_format::prelude::*;

use crate::wording::{self, Words};

/// In the order in which one overrides another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Intact,
    Lossy,
    Incomplete,
    Tampered,
}

impl Verdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Intact => 0,
            Self::Tampered => 1,
            Self::Incomplete => 3,
            Self::Lossy => 4,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Intact => "intact",
            Self::Lossy => "lossy",
            Self::Incomplete => "incomplete",
            Self::Tampered => "tampered",
        }
    }

    /// For damage that a crash could have caused, unless something rules that out.
    pub fn tampered_if(no_crash_explains_it: bool) -> Self {
        if no_crash_explains_it { Self::Tampered } else { Self::Incomplete }
    }
}

/// The names are part of `verify --json`; docs/verify.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    BadTag,
    BadLink,
    Replayed,
    Misplaced,
    Missing,
    Damaged,
    Unannounced,
    MissingRun,
    MissingStart,
    Unclosed,
    BadHead,
    Fork,
    Unreadable,
    WrongChain,
    Backlog,
    BadManifest,
    Vanished,
    Altered,
    Unlisted,
    RolledBack,
    Gap,
    MissingHost,
    Lost,
    Withheld,
    Unsigned,
    BadTimestamp,
}

impl Kind {
    /// Whether a check finds it again although it leaves out the segments that were read before.
    pub fn needs_no_records(self) -> bool {
        matches!(self, Self::BadHead | Self::BadManifest | Self::WrongChain | Self::Gap)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub verdict: Verdict,
    pub kind: Kind,
    pub lane: Option<u8>,
    pub records: Option<RangeInclusive<u64>>,
    /// Nanoseconds since 1970, from the nearest record that verifies.
    pub time: Option<i64>,
    pub message: Words,
}

impl Finding {
    pub fn new(verdict: Verdict, kind: Kind, message: Words) -> Self {
        Self { verdict, kind, lane: None, records: None, time: None, message }
    }

    #[must_use]
    pub fn on(self, lane: u8, records: RangeInclusive<u64>) -> Self {
        Self { lane: Some(lane), records: Some(records), ..self }
    }

    #[must_use]
    pub fn at(self, time: Option<i64>) -> Self {
        Self { time, ..self }
    }
}

/// The findings of one run: neighbours merge, and a flood of them cannot exhaust memory.
#[derive(Debug, Default)]
pub struct Findings {
    list: Vec<Finding>,
    /// How many did not fit, and the worst of them.
    left_out: Option<(u64, Finding)>,
}

impl Findings {
    const MOST: usize = 1000;

    pub fn push(&mut self, finding: Finding) {
        if let Some(last) = self.list.last_mut()
            && (last.verdict, last.kind, last.lane, &last.message)
                == (finding.verdict, finding.kind, finding.lane, &finding.message)
            && let (Some(known), Some(new)) = (&mut last.records, &finding.records)
            && known.end().checked_add(1) == Some(*new.start())
        {
            *known = *known.start()..=*new.end();
        } else if self.list.len() < Self::MOST {
            self.list.push(finding);
        } else {
            self.left_out = Some(match self.left_out.take() {
                Some((count, worst)) if worst.verdict >= finding.verdict => (count + 1, worst),
                other => (other.map_or(1, |(count, _)| count + 1), finding),
            });
        }
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    /// Whether a finding of this kind already names all of these records.
    pub fn covers(&self, kind: Kind, lane: u8, records: &RangeInclusive<u64>) -> bool {
        let names = |known: &RangeInclusive<u64>| known.contains(records.start()) && known.contains(records.end());
        self.list
            .iter()
            .any(|found| found.kind == kind && found.lane == Some(lane) && found.records.as_ref().is_some_and(names))
    }

    pub fn into_vec(mut self) -> Vec<Finding> {
        if let Some((count, worst)) = self.left_out {
            let message = wording::worst_of_more(worst.message, count);
            self.list.push(Finding { message, lane: None, records: None, ..worst });
        }
        self.list
    }
}
