//! `show --format json`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::inspect::RunIdentity;
use crate::inspect::decode::{Details, Event};
use crate::proto::text::{is_unsafe_to_print, rfc3339};

pub fn write(line: &mut Vec<u8>, run: &RunIdentity, event: &Event) -> io::Result<()> {
    let (lane, seq, pid, tid) = (event.header.lane, event.header.seq, event.header.pid, event.header.tid);
    let run_id = u64::from_be_bytes(*run.digest.first_chunk().expect("a digest is longer"));
    // A host's name and an event's need no escaping.
    write!(
        line,
        r#"{{"id":"{run_id:016x}-{lane}-{seq}","host":"{}","run":{},"lane":{lane},"seq":{seq}"#,
        run.host, run.run
    )?;
    write!(line, r#","time":"{}","event":"{}""#, rfc3339(event.time), event.name)?;
    if let Some(received) = event.received {
        write!(line, r#","received":"{}""#, rfc3339(received))?;
    }
    if !run.is_verified {
        line.extend(br#","verified":false"#);
    }
    write_members(line, &event.details)?;
    if event.has_actor {
        write!(line, r#","pid":{pid},"tid":{tid}"#)?;
    }
    if let Some(process) = &event.process {
        line.extend(process.formatted.get_or_init(|| {
            let mut members = Vec::new();
            write_members(&mut members, &process.details).expect("writing to memory cannot fail");
            members
        }));
    }
    line.push(b'}');
    Ok(())
}

pub fn to_safe_json(value: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, TerminalSafe)).expect("it has only string keys");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

fn write_members(line: &mut Vec<u8>, details: &Details) -> io::Result<()> {
    for (name, value) in details.iter() {
        write!(line, r#","{name}":"#)?;
        value.serialize(&mut Serializer::with_formatter(&mut *line, TerminalSafe))?;
    }
    Ok(())
}

/// JSON lets some control characters stand as they are. A terminal would obey them.
pub struct TerminalSafe;

impl Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, output: &mut W, fragment: &str) -> io::Result<()> {
        if fragment.bytes().all(|byte| byte < 0x7f) {
            return output.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|character| match is_unsafe_to_print(character) {
            true => write!(output, "\\u{:04x}", u32::from(character)),
            false => write!(output, "{character}"),
        })
    }
}
