//! Turns sealed records into events that say who did what. docs/events.md lists the fields.

mod details;
mod file;
mod process;
mod recent;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

pub use details::Details;
pub use process::Process;
use serde_json::{Value, json};
use winseal_common::calls;
use winseal_common::fields::{Encoding, Field, marks};
use winseal_common::record::{Abi, Header, Outcome, kind};

use crate::inspect::RunIdentity;
use crate::inspect::decode::file::{FIRST, Files, SECOND};
use crate::inspect::decode::process::{Processes, put_argv, put_exit};
use crate::proto::event::{Fields, parse_body};
use crate::proto::note::Note;

pub struct Event {
    pub header: Header,
    /// Nanoseconds since 1970.
    pub time: i64,
    pub name: &'static str,
    /// Bookkeeping that gives other events their meaning, rather than something that happened.
    pub is_internal: bool,
    /// Whether the header's pid and tid are those of a recorded process.
    pub has_actor: bool,
    /// `None` if the thread's context was lost or is in a segment that has expired.
    pub process: Option<Rc<Process>>,
    pub details: Details,
}

/// Takes the events of one run in sealed order.
#[derive(Default)]
pub struct Decoder {
    pub run: RunIdentity,
    clock_offset: i64,
    processes: Processes,
    files: Files,
    /// By thread and offset, the arguments that precede their exec.
    more_argv: HashMap<u32, BTreeMap<u64, Vec<u8>>>,
}

impl Decoder {
    pub fn new(run: RunIdentity) -> Self {
        Self { run, ..Self::default() }
    }

    pub fn decode(&mut self, header: &Header, body: &[u8]) -> Event {
        let mut event = Event {
            header: *header,
            time: 0,
            name: "unknown",
            is_internal: false,
            has_actor: false,
            process: None,
            details: Details::default(),
        };
        match (header.kind, parse_body(body)) {
            (kind::NOTE, _) => self.decode_note(&mut event, body),
            (kind::LOSS_BEGINS, _) => {
                event.name = "lost";
                event.details.put("count", 0);
                event.details.put("begins", true);
            }
            (_, Some((outcome, fields))) => self.decode_probe_event(&mut event, outcome, fields),
            (_, None) => event.details.put("kind", header.kind),
        }
        event.time = (header.time as i64).wrapping_add(self.clock_offset);
        event
    }

    fn decode_note(&mut self, event: &mut Event, body: &[u8]) {
        self.clock_offset = Note::clock_offset_in(body).unwrap_or(self.clock_offset);
        match Note::parse(body) {
            Note::Loss(loss) => {
                event.name = "lost";
                event.details.put("count", loss.total());
                event.details.put("causes", json!(loss.lost));
                event.details.put("skipped", loss.skipped);
                return;
            }
            Note::Run(info) => {
                // A new segment describes everything again, so what it leaves out can be forgotten.
                self.processes.begin_segment(&info.boot_id);
                self.files.begin_segment();
            }
            _ => {}
        }
        (event.name, event.is_internal) = ("note", true);
        event.details.put("note", serde_json::from_slice(body).unwrap_or(Value::Null));
    }

    fn decode_probe_event(&mut self, event: &mut Event, outcome: Outcome, fields: Fields) {
        let header = event.header;
        if header.kind == kind::CONTEXT {
            self.processes.describe(&header, fields);
        }
        event.has_actor = true;
        event.process = self.processes.of_thread(&header);
        let details = &mut event.details;
        match header.kind {
            kind::CONTEXT => (event.name, event.is_internal) = ("context", true),
            kind::MORE_ARGV => {
                (event.name, event.is_internal) = ("more_argv", true);
                if let (Some(offset), Some(piece)) = (fields.number(Field::ArgvOffset), fields.get(Field::Argv)) {
                    self.more_argv.entry(header.tid).or_default().insert(offset, piece.bytes.to_vec());
                }
            }
            kind::EXEC => {
                event.name = "exec";
                self.files.put(details, &FIRST, outcome, fields);
                put_argv(details, fields, self.more_argv.remove(&header.tid).unwrap_or_default());
                put_arguments(details, fields);
                details.put("ret", 0);
            }
            kind::FORK => {
                event.name = "fork";
                self.processes.fork(&header, fields, details);
                put_arguments(details, fields);
            }
            kind::EXIT => {
                event.name = "exit";
                put_exit(details, fields);
                put_arguments(details, fields);
                self.processes.exit(&header);
                self.more_argv.remove(&header.tid);
            }
            kind => {
                match calls::by_kind(kind) {
                    Some(call) => event.name = call.name,
                    None => details.put("kind", kind),
                }
                let (first, second) = fields.split_at(Field::SecondFile);
                self.files.put(details, &FIRST, outcome, first);
                if let Some((outcome, fields)) =
                    second.and_then(|(marker, fields)| Some((parse_body(marker.bytes)?.0, fields)))
                {
                    self.files.put(details, &SECOND, outcome, fields);
                }
                put_arguments(details, fields);
                details.put("ret", outcome.ret);
            }
        }
        if let Some(abi) = Abi::from_flags(header.flags) {
            details.put("abi", abi.name());
        }
    }
}

/// The fields that mean the same in every event, and need no other to be understood.
fn put_arguments(details: &mut Details, fields: Fields) {
    for value in fields {
        let name = value.field.name();
        match (value.field, value.field.encoding()) {
            (Field::Call, _) => details.put(name, calls::by_kind(value.number() as u16).map(|call| call.name)),
            (Field::Cwd, _) => details.put_path(name, value),
            (field, _) if !field.is_argument() => {}
            (_, Encoding::Signed) => details.put(name, value.number() as i64),
            (_, Encoding::Unsigned) => details.put(name, value.number()),
            (_, Encoding::Boolean) => details.put(name, value.number() != 0),
            (_, Encoding::Text | Encoding::CallerText) => {
                details.put_text(name, value.bytes, value.marks);
                if value.field.encoding() == Encoding::CallerText && !value.has_mark(marks::UNREADABLE) {
                    details.mark_from_caller(name);
                }
            }
            (_, Encoding::Path | Encoding::Address | Encoding::Other) => {}
        }
    }
}
