//! `show --format json`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::inspect::RunIdentity;
use crate::inspect::decode::{Datum, Details, Event};
use crate::inspect::report::FindingReport;
use crate::proto::Digest;
use crate::proto::text::{is_unsafe_to_print, rfc3339};

const SECOND: i64 = 1_000_000_000;

/// It keeps the text of what changes seldom, since formatting is most of the time of an export.
#[derive(Default)]
pub struct Writer {
    run: Option<Digest>,
    before_number: String,
    after_number: String,
    time: Clock,
    received: Clock,
}

#[derive(Default)]
struct Clock {
    second: Option<i64>,
    text: String,
}

impl Writer {
    pub fn write(&mut self, line: &mut Vec<u8>, run: &RunIdentity, event: &Event) {
        let (lane, seq) = (event.header.lane, event.header.seq);
        if self.run.replace(run.digest) != Some(run.digest) {
            // A host's name and an event's need no escaping.
            self.before_number = format!(r#"{{"id":"{}-"#, run.id());
            self.after_number = format!(r#"","host":"{}","run":{},"lane":"#, run.host, run.run);
        }
        push_number(line, self.before_number.as_bytes(), lane);
        push_number(line, b"-", seq);
        push_number(line, self.after_number.as_bytes(), lane);
        push_number(line, br#","seq":"#, seq);
        self.time.push(line, br#","time":""#, event.time);
        [br#","event":""#, event.name.as_bytes(), b"\""].iter().for_each(|piece| line.extend_from_slice(piece));
        event.received.iter().for_each(|received| self.received.push(line, br#","received":""#, *received));
        if !event.is_verified {
            line.extend(br#","verified":false"#);
        }
        push_members(line, &event.details);
        if event.has_actor {
            push_number(line, br#","pid":"#, event.header.pid);
            push_number(line, br#","tid":"#, event.header.tid);
        }
        if let Some(process) = &event.process {
            line.extend_from_slice(process.formatted.get_or_init(|| {
                let mut members = Vec::new();
                push_members(&mut members, &process.details);
                members
            }));
        }
        line.push(b'}');
    }
}

impl Clock {
    fn push(&mut self, line: &mut Vec<u8>, before: &[u8], time: i64) {
        let second = Some(time.div_euclid(SECOND));
        if std::mem::replace(&mut self.second, second) != second {
            self.text = rfc3339(time);
            self.text.truncate(self.text.len() - "123456789Z".len());
        }
        let mut digits = itoa::Buffer::new();
        let fraction = &digits.format(SECOND + time.rem_euclid(SECOND))[1..];
        [before, self.text.as_bytes(), fraction.as_bytes(), b"Z\""]
            .iter()
            .for_each(|piece| line.extend_from_slice(piece));
    }
}

pub fn finding(finding: &FindingReport) -> String {
    let mut object = serde_json::json!(finding);
    object["event"] = "finding".into();
    to_safe_json(&object)
}

pub fn to_safe_json(value: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, TerminalSafe)).expect("it has only string keys");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

#[inline]
fn push_number(line: &mut Vec<u8>, before: &[u8], number: impl itoa::Integer) {
    line.extend_from_slice(before);
    line.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn push_members(line: &mut Vec<u8>, details: &Details) {
    let is_plain = |text: &str| {
        text.bytes().fold(true, |all, byte| all & (b' '..0x7f).contains(&byte) & (byte != b'"') & (byte != b'\\'))
    };
    for (name, value) in details.iter() {
        line.extend_from_slice(b",\"");
        line.extend_from_slice(name.as_bytes());
        match (value, value.as_str()) {
            (Datum::Signed(number), _) => push_number(line, b"\":", *number),
            (Datum::Unsigned(number), _) => push_number(line, b"\":", *number),
            (_, Some(text)) if is_plain(text) => {
                line.extend_from_slice(b"\":\"");
                line.extend_from_slice(text.as_bytes());
                line.push(b'"');
            }
            _ => {
                line.extend_from_slice(b"\":");
                let mut serializer = Serializer::with_formatter(&mut *line, TerminalSafe);
                value.serialize(&mut serializer).expect("writing to memory cannot fail");
            }
        }
    }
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
