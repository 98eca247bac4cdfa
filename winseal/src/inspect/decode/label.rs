//! Which watches an event comes under.

use serde_json::Value;
use winseal_common::calls::{self, Class};
use winseal_common::plan::traits;
use winseal_common::record::kind;
use winseal_common::rules::rule::{ATTRIBUTE, EXECUTE, READ, WRITE};
use winseal_common::uring;

use crate::inspect::decode::Details;
use crate::proto::note::WatchInfo;

/// The marks that the kernel put on an event's two files, or `None` for one that it did not resolve.
pub type Marks = [Option<Vec<u16>>; 2];

pub fn put_labels(details: &mut Details, watches: &[WatchInfo], kind: u16, marks: &Marks) {
    let accesses = accesses(kind, details);
    let mut matched: Vec<&WatchInfo> = Vec::new();
    for ((access, marks), key) in accesses.into_iter().zip(marks).zip(["path", "new_path"]) {
        // A call that only names a file is matched by that name. So is a script, whose path is its interpreter's.
        let name = details.get(if kind == kind::EXEC { "filename" } else { key }).and_then(Value::as_str);
        let name = name.filter(|_| marks.is_none() || kind == kind::EXEC).map(|name| normalised(name, details));
        // The kernel gives only the nearest few marks, so the watches above those count too.
        let marked = watches.iter().filter(|watch| marks.iter().flatten().any(|mark| watch.marks.contains(mark)));
        let names: Vec<&String> = marked.flat_map(|watch| &watch.paths).chain(&name).collect();
        let covers = |watch: &&WatchInfo| names.iter().any(|name| watch.paths.iter().any(|path| is_within(name, path)));
        matched.extend(
            watches
                .iter()
                .filter(|watch| WatchInfo::access_bits(&watch.access).unwrap_or(0) & access != 0)
                .filter(covers),
        );
    }
    matched.sort_by_key(|watch| (std::cmp::Reverse(watch.paths.first().map(String::len)), &watch.label));
    let mut labels: Vec<&str> = Vec::new();
    for watch in matched {
        if !labels.contains(&watch.label.as_str()) {
            labels.push(&watch.label);
        }
    }
    if let Some(most_specific) = labels.first() {
        details.put("label", *most_specific);
    }
    if labels.len() > 1 {
        details.put("labels", labels);
    }
}

/// What an event does to its first and its second file.
fn accesses(kind: u16, details: &Details) -> [u32; 2] {
    let number = |name| details.get(name).and_then(Value::as_u64).unwrap_or(0) as i32;
    let (name, call_traits) = match (kind, details.get("op").and_then(Value::as_str)) {
        (kind::EXEC, _) => return [EXECUTE, 0],
        (kind::URING_OP, Some(op)) => (op, uring::capture(op).0),
        _ => calls::by_kind(kind).map_or(("", 0), |call| (call.name, call.traits)),
    };
    let bit_if = |holds: bool, bit: u32| if holds { bit } else { 0 };
    match (name, calls::CALLS.iter().find(|call| call.name == name).map(|call| call.class)) {
        _ if call_traits & traits::EITHER_WAY != 0 => [READ | WRITE, 0],
        _ if call_traits & traits::TWO_ENDED != 0 => [READ, WRITE],
        _ if call_traits & traits::TRANSFER != 0 => [if call_traits & traits::WRITES != 0 { WRITE } else { READ }, 0],
        ("execve" | "execveat", _) => [EXECUTE, 0],
        ("link" | "linkat", _) => [ATTRIBUTE | WRITE, WRITE],
        ("creat", _) | (_, Some(Class::File)) => [WRITE, WRITE],
        (_, Some(Class::Attribute)) => [ATTRIBUTE, 0],
        (_, Some(Class::Open)) => {
            let (mode, changes) =
                (number("flags") & libc::O_ACCMODE, number("flags") & (libc::O_CREAT | libc::O_TRUNC) != 0);
            [bit_if(mode != libc::O_WRONLY, READ) | bit_if(mode != libc::O_RDONLY || changes, WRITE), 0]
        }
        ("mmap", _) => {
            let writes = number("prot") & libc::PROT_WRITE != 0 && number("flags") & libc::MAP_SHARED != 0;
            [READ | bit_if(writes, WRITE) | bit_if(number("prot") & libc::PROT_EXEC != 0, EXECUTE), 0]
        }
        _ => [0, 0],
    }
}

/// Takes `..` as if no folder were a link, which is the best guess that can be made from a name.
fn normalised(name: &str, details: &Details) -> String {
    let cwd = details.get("cwd").and_then(Value::as_str).filter(|_| !name.starts_with('/')).unwrap_or_default();
    let mut parts = Vec::new();
    for part in cwd.split('/').chain(name.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

fn is_within(name: &str, watched: &str) -> bool {
    name.strip_prefix(watched.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
