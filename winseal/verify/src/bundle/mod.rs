//! Evidence for someone outside, who has the keys of some segments and none that checks a tag.
//!
//! The server's signed digests stand in for the tags. So a bundle is judged as a store is, with two more rules:
//! each segment must be exactly what its manifest lists, and each that is left out must be outside the period.

pub mod export;
pub(crate) mod extent;
pub(crate) mod grounds;

use alloc::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use winseal_format::bundle::Contents;
use winseal_format::prelude::*;
use winseal_format::text::printable;

use crate::period::Period;
use crate::report::FindingReport;
use crate::request::{Disclosure, Request};

/// What a bundle has for its recipient alone.
#[derive(Default, Serialize, Deserialize)]
pub struct Enclosure {
    /// In hex: by the digest of a segment's wrapped key, the key of that age file.
    pub keys: BTreeMap<String, String>,
    /// The exporter's, who could check the tags.
    pub findings: Vec<FindingReport>,
}

#[derive(Debug, thiserror::Error)]
#[error("the keys that it encloses are damaged or were changed; ask for another copy")]
pub struct DamagedEnclosure;

/// Makes a request one for a bundle. An auditor needs nothing of the `enclosure`.
pub fn open(request: &mut Request, contents: &Contents, enclosure: &[u8]) -> Result<(), DamagedEnclosure> {
    let mut findings = Vec::new();
    if request.identities.public_keys().contains(&contents.recipient) {
        let plaintext = request.identities.decrypt(enclosure).ok_or(DamagedEnclosure)?;
        let enclosure: Enclosure = serde_json::from_slice(&plaintext).map_err(|_| DamagedEnclosure)?;
        let keys = enclosure.keys.iter().map(|(file, key)| from_hex(file).zip(from_hex(key)));
        request.identities.file_keys = keys.collect::<Option<_>>().ok_or(DamagedEnclosure)?;
        findings = enclosure.findings.into_iter().map(as_hearsay).collect();
    }
    let hosts = contents.hosts.iter().map(|pattern| printable(pattern)).collect();
    let period = Period { since: contents.since, until: contents.until };
    request.disclosure = Some(Disclosure { hosts, period, exported: contents.exported, findings });
    // A bundle does not grow.
    request.max_heartbeat_age = None;
    Ok(())
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    hex::decode(text).ok()?.try_into().ok()
}

fn as_hearsay(finding: FindingReport) -> FindingReport {
    FindingReport {
        id: printable(&finding.id),
        host: finding.host.as_deref().map(printable),
        time: finding.time.as_deref().map(printable),
        message: format!("the exporter found: {}", printable(&finding.message)),
        ..finding
    }
}
