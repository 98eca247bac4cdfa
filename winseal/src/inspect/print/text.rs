//! `show --format text`.

use std::fmt::Write as _;
use std::io::{self, Write};

use serde_json::Value;

use crate::inspect::RunIdentity;
use crate::inspect::decode::Event;
use crate::proto::text::{push_printable, rfc3339};

/// Left to the JSON format, to keep lines short.
const LEFT_OUT: [&str; 14] = [
    "ancestors",
    "names_late",
    "message",
    "first_time",
    "last_time",
    "ret",
    "inode",
    "device",
    "file_type",
    "new_inode",
    "new_device",
    "new_file_type",
    "child_process",
    "truncated",
];
const NATIVE_ABIS: [&str; 2] = ["x86_64", "aarch64"];

pub fn write(line: &mut Vec<u8>, run: &RunIdentity, event: &Event) -> io::Result<()> {
    let mut text = format!("{} {} {}:{} ", rfc3339(event.time), run.host, run.run, { event.header.seq });
    if !run.is_verified {
        text.push_str("(unverified) ");
    }
    if event.has_actor {
        let of_process = |name| event.process.as_ref().and_then(|process| process.details.get(name));
        push_value(&mut text, of_process("comm").unwrap_or(&"?".into()));
        write!(text, "[{}] uid={} ", { event.header.pid }, of_process("uid").unwrap_or(&Value::Null)).ok();
    }
    text.push_str(event.name);
    for (name, value) in event.details.iter().filter(|(name, _)| !LEFT_OUT.contains(name)) {
        match (name, value.as_u64()) {
            ("abi", _) if NATIVE_ABIS.iter().any(|native| value == native) => {}
            ("mode", Some(mode)) => drop(write!(text, " mode={mode:04o}")),
            ("flags" | "prot" | "address", Some(bits)) => drop(write!(text, " {name}={bits:#x}")),
            _ => {
                write!(text, " {name}=").ok();
                push_value(&mut text, value);
            }
        }
    }
    match event.details.get("ret").and_then(Value::as_i64) {
        Some(ret @ -4095..0) => match syscalls::Errno::new(-ret as i32).name() {
            Some(name) => write!(line, "{text} = -1 {name}"),
            None => write!(line, "{text} = {ret}"),
        },
        Some(address) if event.name == "mmap" => write!(line, "{text} = {address:#x}"),
        Some(ret) => write!(line, "{text} = {ret}"),
        None => write!(line, "{text}"),
    }
}

fn push_value(text: &mut String, value: &Value) {
    match value {
        Value::String(string) => push_string(text, string),
        Value::Array(items) => {
            text.push('[');
            for (position, item) in items.iter().enumerate() {
                text.push_str(if position > 0 { ", " } else { "" });
                push_value(text, item);
            }
            text.push(']');
        }
        other => push_printable(text, &other.to_string()),
    }
}

/// Quoted unless it is plain, so that a name cannot pass for further fields.
fn push_string(text: &mut String, string: &str) {
    if !string.is_empty() && string.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+:@%~".contains(&byte)) {
        return text.push_str(string);
    }
    text.push('"');
    push_printable(text, &string.replace('"', "\\\""));
    text.push('"');
}
