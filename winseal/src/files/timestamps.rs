//! A folder of timestamps: `TIME.checkpoint` and `TIME.tsr` for each, as `openssl ts -verify` takes them.

use std::path::{Path, PathBuf};

use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use winseal_verify::period::Period;
use winseal_verify::timestamps::{Authorities, Timestamp};

use crate::files::{Error, create_folder, create_whole, files_in, read_start, text_file};

const REPLY_SUFFIX: &str = ".tsr";
const CHECKPOINT_SUFFIX: &str = ".checkpoint";
const NAME_FORMAT: &str = "%Y%m%dT%H%M%S%.3fZ";
/// Each covers all that those before it do, so more would only date a segment more closely.
const MOST_USED: usize = 64;
/// A segment that has the end of a period is whole within an hour.
const SETTLING_NS: i64 = 3_700_000_000_000;
/// The checkpoint of 100,000 hosts fits.
const MAX_FILE_BYTES: usize = 32 << 20;

pub fn folder_beside(checkpoint: &Path) -> PathBuf {
    checkpoint.with_added_extension("timestamps")
}

pub fn name_at(time: i64) -> String {
    jiff::Timestamp::from_nanosecond(time.into()).expect("any i64 is in range").strftime(NAME_FORMAT).to_string()
}

/// With the names of its two files.
pub fn files_of(Timestamp { name, checkpoint, reply }: &Timestamp) -> [(String, &[u8]); 2] {
    [(format!("{name}{CHECKPOINT_SUFFIX}"), checkpoint), (format!("{name}{REPLY_SUFFIX}"), reply)]
}

/// The reply comes last, since readers go by that.
pub fn save(folder: &Path, timestamp: &Timestamp) -> Result<(), Error> {
    create_folder(folder)?;
    files_of(timestamp).iter().try_for_each(|(name, bytes)| create_whole(&folder.join(name), bytes, true).map(drop))
}

/// Those that matter for a period.
pub fn read(folder: &Path, period: Period) -> Result<Vec<Timestamp>, Error> {
    let files = files_in(folder)?;
    read_chosen(files.keys().map(String::as_str), period, |name| read_start(&folder.join(name), MAX_FILE_BYTES))
}

pub fn read_newest(folder: &Path) -> Result<Option<Timestamp>, Error> {
    Ok(read(folder, Period { since: Some(i64::MAX), until: None })?.pop())
}

/// `files` are names, in order. They are hints: only the authority's word dates a checkpoint.
pub fn read_chosen<'a>(
    files: impl Iterator<Item = &'a str>,
    period: Period,
    read: impl Fn(&str) -> Result<Vec<u8>, Error>,
) -> Result<Vec<Timestamp>, Error> {
    let names: Vec<&str> = files.filter_map(|name| name.strip_suffix(REPLY_SUFFIX)).collect();
    let read_pair = |name: &str| {
        let (checkpoint, reply) =
            (read(&format!("{name}{CHECKPOINT_SUFFIX}"))?, read(&format!("{name}{REPLY_SUFFIX}"))?);
        Ok(Timestamp { name: name.to_owned(), checkpoint, reply })
    };
    choose(&names, period).map(read_pair).collect()
}

/// Evenly spread from the period's start to the first one that has surely seen all of it, or else the newest.
fn choose<'a>(names: &[&'a str], period: Period) -> impl Iterator<Item = &'a str> {
    let count_before = |time: i64| names.partition_point(|name| **name < *name_at(time));
    let end =
        period.until.map_or(names.len(), |until| names.len().min(count_before(until.saturating_add(SETTLING_NS)) + 1));
    let within = &names[period.since.map_or(0, count_before).min(end.saturating_sub(1))..end];
    within.iter().rev().step_by(within.len().div_ceil(MOST_USED).max(1)).rev().copied()
}

/// Each file has certificates in PEM, or one in DER.
pub fn read_authorities(paths: &[PathBuf]) -> Result<Authorities, Error> {
    let mut authorities = Authorities::default();
    for path in paths {
        let text = text_file::read(path)?;
        let lines: String = text_file::entries(&text).flat_map(|(_, line)| [line, "\n"]).collect();
        let mut found: Vec<_> = CertificateDer::pem_slice_iter(lines.as_bytes()).map_while(Result::ok).collect();
        if found.is_empty() {
            found.push(read_start(path, MAX_FILE_BYTES)?.into());
        }
        if !found.into_iter().all(|certificate| authorities.add(certificate)) {
            return Err(Error::invalid(
                path,
                "this is not an X.509 certificate; give the authority's, or its issuer's",
            ));
        }
    }
    Ok(authorities)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_ones_are_few_and_end_with_one_that_has_seen_the_whole_period() {
        const HOUR: i64 = 3_600_000_000_000;
        let names: Vec<String> = (0..1000).map(|hour| name_at(hour * HOUR)).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let hours = |since: Option<i64>, until: Option<i64>| -> Vec<usize> {
            let period = Period { since: since.map(|hour| hour * HOUR), until: until.map(|hour| hour * HOUR) };
            choose(&names, period).map(|name| names.binary_search(&name).unwrap()).collect()
        };
        assert_eq!(hours(Some(10), Some(12)), [10, 11, 12, 13, 14]);
        assert_eq!(hours(Some(2000), None), [999]);
        let all = hours(None, None);
        assert!((50..=MOST_USED).contains(&all.len()) && all[0] < 16 && all.last() == Some(&999), "{all:?}");
        assert_eq!(choose(&[], Period::default()).count(), 0);
    }
}
