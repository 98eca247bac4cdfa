//! The words of every finding.
//!
//! A finding that names no record takes its id from its *first* wording, and users' acknowledgements hold that id.
//! So a first wording is never edited. To say it better, add `now "..."` after it, which changes only the message.

use core::fmt::Display;

use serde::{Serialize, Serializer};
use winseal_format::prelude::*;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Words {
    pub first: String,
    pub shown: String,
}

/// A path, a name or a number.
impl<T: Display> From<T> for Words {
    fn from(value: T) -> Self {
        Self { first: value.to_string(), shown: value.to_string() }
    }
}

impl Serialize for Words {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.shown)
    }
}

macro_rules! wordings {
    ($($name:ident($($part:ident),*) $first:literal $(now $now:literal)?;)*) => {
        $(pub(crate) fn $name($($part: impl Into<Words>),*) -> Words {
            $(let $part: Words = $part.into();)*
            let first = { $(let $part = &$part.first;)* format!($first) };
            $(let $part = &$part.shown;)*
            Words { first, shown: wordings!(@last $first $($now)?) }
        })*

        #[cfg(test)]
        const FIRST_WORDINGS: &[&str] = &[$($first),*];
    };
    (@last $first:literal) => { format!($first) };
    (@last $first:literal $now:literal) => { format!($now) };
}

// New rows go at the end.
wordings! {
    starts_at_run(run) "the log starts at run {run}; earlier runs are not here";
    follows_another_run(before) "it does not follow the run {before} that is here";
    runs_missing(before) "what came between run {before} and this run is missing";
    link_needs_key() "its link cannot be checked without the key of the run before it";
    link_is_wrong() "the run before it does not vouch for its opening";
    two_successors(run) "run {run} has two successors: the agent's folder was copied, or a snapshot restored";
    head_names_absent_run() "its head names a run that is not here";
    head_is_forged() "its head is forged or damaged";
    head_names_older_run() "its head names an older run";
    head_names_empty_run() "its head names a run that has no records";
    head_is_missing() "its head is missing";
    previous_run_awaited() "the server has not received the run before it yet";
    previous_opening_absent() "the run before it is past retention, and its opening is not here";
    segments_absent() "the segments that held them are not here";
    replayed() "stored more than once";
    stored_late() "stored later than the agent can have written it";
    records_awaited() "the server has not received them yet";
    durable_records_missing() "missing, although the agent sealed that they were on disk";
    last_records_missing() "missing near the end of a run that was not closed";
    added_after_close() "added after the run was closed";
    empty_lane() "the run has this lane, but no record of it that verifies";
    empty_run() "the run has an opening but no record that verifies";
    no_recent_heartbeat() "the run ends here with neither a close nor a recent heartbeat: the agent died, or the log was cut";
    no_close() "the run ends here without a close: the agent died or is still running (see --live), or the log was cut";
    uncounted_loss() "events went unrecorded; their count is not in the log";
    events_lost(lost) "{lost} events went unrecorded";
    probes_skipped(skipped) "the kernel skipped a probe {skipped} times, so events may have gone unrecorded";
    lost_and_skipped(lost, skipped) "{lost} events went unrecorded, and the kernel skipped a probe {skipped} times";
    forked_run(how, records) "{how} (the two have {records} records)";
    worst_of_more(worst, count) "{worst} (the worst of {count} more findings)";
    unknown_tags() "its records are tagged in a way that this winseal does not know; use a later one";
    other_key() "it is encrypted to another key; add that one with --key";
    readers_key() "this is a reader's key: it reads the records, but cannot check their tags";
    wrong_tag() "changed or forged: the tag is wrong";
    unannounced() "no sound announcement gives a key for this";
    too_many_seeds() "too many of its epochs have several seeds";
    seeds_without_fork() "its epochs have several seeds, and the run no fork";
    separated() "separated from the rest of its event";
    malformed_block() "a block decrypts, but to nothing that an agent writes";
    too_many_copies(path) "{path} and any further copies were not read: one segment has too many that differ";
    not_as_received(path) "{path} is not what the server received";
    diverged(divergence) "{divergence}: a snapshot was restored, or one copy was rewritten";
    in_block(block, segment, why) "block {block} of segment {segment}: {why}";
    unvouched_seed(epoch) "the run does not vouch for a seed of epoch {epoch}";
    no_end_mark(path) "{path} stops short of its end mark";
    copies_differ(one, other) "{one} and {other} go on differently";
    block_repeated() "hold a block that is repeated or out of order";
    bytes_damaged() "are damaged";
    block_removed() "hold a block whose predecessor was removed";
    bytes_added() "were added after its end";
    block_torn() "are not a whole block";
    in_bytes(first, last, path, what) "bytes {first} to {last} of {path} {what}";
    later_format(path, version, known) "{path}: it has format version {version}, and this winseal reads version {known}; use a later winseal"
        now "{path}: it has format version {version}, and this winseal reads up to version {known}; use a later winseal";
    damaged_header(path) "{path}: its header is damaged, or it is not a segment";
    absent_chain(source, chain) "{source} names chain {chain}, of which nothing is here";
    a_head_in(folder) "a head in {folder}";
    gap_after_run(seconds, cause) "nothing was recorded for {seconds} s after it ({cause})";
    stopped(cause) "nothing has been recorded since ({cause})";
    host_ended(time) "it is expected, but its log ends at {time}";
    host_absent() "it is expected, but none of its records is here";
    host_began_late(time) "it is expected, but its log begins only at {time}";
    other_chain(chain) "its chain {chain} is not one that --chain names: the log was replaced or started anew";
    run_awaited() "the server has not received it yet";
    prune_unchecked() "the manifest says that the log's start was pruned; --server-key would check that";
    only_opening_left() "only its opening is left, although older records are here";
    start_removed() "the log's start has been removed, but for the openings of its runs";
    in_no_trusted_manifest() "it is in no manifest that --server-key vouches for";
    end_unvouched() "nothing shows that this is the newest run; verify the agent's or the server's whole folder";
    still_running() "still running, and whole up to its last heartbeat";
    goes_on() "it goes on after --until";
    not_closed() "not closed";
    begins_later() "it begins after --until";
    removed() "removed";
    closed(reason, sender) "closed: {reason}{sender}";
    by_sender(pid, uid) " from pid {pid}, uid {uid}";
    newer_runs_may_be_gone(folder, problem) "{folder}: {problem}, so newer runs may have been deleted";
    unsealed_signer(folder) "{folder}: its manifest is signed by no server key that the log sealed; if it is the real server's, give that key with --server-key";
    no_store_manifest() "the store's own manifest is missing, so whole hosts may be; to check only some hosts, name their folders";
    rolled_back(subject) "the manifest of {subject} no longer has what the checkpoint saw: it was rolled back or rewritten, or this copy is older than the checkpoint";
    the_store() "the store";
    in_folder(folder, what) "{folder}: {what}";
    no_manifest() "it has no manifest, so nothing shows that it is the server's";
    uncertified_signer() "no SSH key vouches for the key that signed its manifest";
    part_damaged(part) "{part} is damaged";
    part_forged(part) "{part} was changed after it was signed";
    parts_broken(part) "what came before {part} was removed or changed";
    other_signer(key) "the key {key} signed some of its manifest; if that is or was the server's, give it with --server-key too";
    misnamed(path) "{path} holds another segment than its name in the manifest says";
    folder_unlisted(path) "{path} is not in the store's manifest, which may have been cut";
    segment_unlisted(path) "{path} is not in the manifest: it was added, or the manifest was cut";
    log_begun_at(folder, time) "the log of {folder}, which the server began at {time},";
    too_long(what) "{what} is longer than what the server received";
    received_file(what) "{what}, which the server received,";
    is_absent() "is not here";
    is_cut() "is cut short";
    backlog(size, count, first) "the agent has announced and not yet delivered {size} in {count}, from {first} on";
    copy_may_be_old() ": it was removed, or this copy was made before it was stored";
    vanished(what, how, doubt) "{what} {how}{doubt}";
    withheld(path) "{path}, which the server received, is not in the bundle, and may hold some of its period";
    narrower_bundle() "the bundle was made for a shorter period than --since and --until ask for";
    needs_server_key() "a bundle proves nothing without the server's public key; give it with --server-key";
    no_signed_digest(path) "the server has signed no digest of {path}, so only the exporter vouches for it";
    bad_timestamp(name, why) "the timestamp {name} proves nothing: {why}";
    ends_earlier() "it ends before the bundle's period";
    no_key_enclosed() "the bundle has no key to it for this --key; if that is the recipient's, the exporter left it out";
    not_archived(what) "{what}, which the server has pruned, is absent from the archive or cut short";
}

#[cfg(test)]
mod tests {
    use super::*;

    mod reworded {
        use super::*;

        wordings! { greeting(name) "hello, {name}" now "good day, {name}"; }

        #[test]
        fn a_later_wording_changes_only_the_message_even_within_another() {
            let Words { first, shown } = in_folder("log", greeting(7));
            assert_eq!([&*first, &*shown, FIRST_WORDINGS[0]], ["log: hello, 7", "log: good day, 7", "hello, {name}"]);
        }
    }

    #[test]
    fn no_first_wording_is_edited() {
        let digest = winseal_format::sha256(FIRST_WORDINGS[..98].join("\n").as_bytes());
        assert_eq!(hex::encode(&digest[..8]), "5370080185998506");
    }
}
