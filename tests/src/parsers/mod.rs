//! Each parser that we wrote, fed any bytes. The fuzz targets and the quick seeded tests share these.
//!
//! Checksums would keep random bytes from getting far, so the input is also tried with sound ones.

mod evidence;

use std::path::Path;

use winseal::events::filter::Filter;
use winseal::events::{Event, EventSink as EventReader, EventStream, Glance, Interest, Secrets, View};
use winseal::export::output::Output;
use winseal::export::printer::{Format, Printer};
use winseal::files::age_keys::read_identities;
use winseal::files::folders::path_of;
use winseal::files::text_file;
use winseal::investigate::detect::{Detector, Rules};
use winseal::investigate::report::Page;
use winseal::investigate::sessions::Sessions;
use winseal::investigate::trace::{self, Direction, Flows, Limits};
use winseal::kernel::btf::Btf;
use winseal::ssh::known_hosts::KnownHost;
use winseal::wire::message::{Held, Inbox, ToAgent, ToServer};
use winseal::wire::reading::{Answer, Question, parse_files, parse_names, parse_runs};
use winseal::wire::{Receiver, SendTask, Sender, Spooled, StoreTask};
use winseal_common::record::{HEADER_BYTES, Header, MAX_RECORD_BYTES, kind};
use winseal_format::Version;
use winseal_format::bytes::{ByteReader, Put};
use winseal_format::checkpoint::Checkpoint;
use winseal_format::frame::{ends_with_end_mark, is_torn_write, scan_frames};
use winseal_format::listing::Listing;
use winseal_format::note::Note;
use winseal_format::opening::{Announcement, Head, Opening};
use winseal_format::pack::{Packer, Tagging, Unpacker};
use winseal_format::secret::SegmentKey;
use winseal_format::segment::SegmentHeader;
use winseal_format::text::is_unsafe_to_print;
use winseal_verify::ledger::{Absence, Circumstances, Ledger};
use winseal_verify::period::Period;
use winseal_verify::sink::{RunIdentity, Sink};

use crate::forge::{Block, pack};

pub use evidence::{bundle, timestamp};

const PACKINGS: [(Version, Tagging); 4] = [
    (Version::Two, Tagging::Block),
    (Version::Two, Tagging::Record),
    (Version::One, Tagging::Block),
    (Version::One, Tagging::Record),
];

pub type Parser = fn(&[u8]);

pub const ALL: [(&str, Parser); 9] = [
    ("segment", segment),
    ("span", span),
    ("record", record),
    ("wire", wire),
    ("manifest", manifest),
    ("known_hosts", known_hosts),
    ("btf", btf),
    ("bundle", bundle),
    ("timestamp", timestamp),
];

/// A file, the body of a header, or an announcement.
pub fn segment(bytes: &[u8]) {
    let mut enveloped = b"WINSEAL\n\x01\0".to_vec();
    enveloped.put_string(bytes);
    enveloped.extend(crc32fast::hash(&enveloped).to_le_bytes());
    for (file, version) in [(bytes, Version::One), (bytes, Version::Two), (&enveloped, Version::One)] {
        let parsed = SegmentHeader::parse(file).ok();
        parsed.iter().for_each(|(header, len)| assert_eq!(header.encode(), file[..*len]));
        let mut position = parsed.map_or(0, |(_, len)| len);
        for frame in scan_frames(file, position, version) {
            assert!(position <= frame.range.start && frame.range.end <= file.len());
            position = frame.range.end;
        }
        assert!(!(is_torn_write(&file[position..], version) && ends_with_end_mark(&file[position..])));
    }
    Opening::parse(bytes).iter().for_each(|opening| assert_eq!(opening.encode(), bytes));
    Head::parse(bytes).iter().for_each(|head| assert_eq!(head.encode(), bytes));
    Announcement::read(&mut ByteReader(bytes)).ok();
}

/// The version and the tagging in one byte, then the plaintexts of a span's blocks, each after its 2-byte length.
pub fn span(bytes: &[u8]) {
    let mut reader = ByteReader(bytes);
    let (version, tagging) = PACKINGS[usize::from(reader.u8().unwrap_or(0)) % PACKINGS.len()];
    let (mut unpacker, mut unpacked_bytes) = (Unpacker::new(version, tagging), 0);
    while let Ok(block) = reader.u16().and_then(|len| reader.take(usize::from(len).min(reader.0.len()))) {
        for record in unpacker.unpack(block).unwrap_or_default().records() {
            assert!(record.body().len() + HEADER_BYTES == record.len && record.len <= MAX_RECORD_BYTES);
            unpacked_bytes += record.len;
        }
    }
    assert!(unpacked_bytes <= bytes.len() / 2 * MAX_RECORD_BYTES);
}

/// Events, each after its 2-byte length. An intruder can seal any, so all are taken as verified.
pub fn record(bytes: &[u8]) {
    let (mut outputs, mut reader) = ([const { Vec::new() }; 4], ByteReader(bytes));
    let mut ledger = Ledger::new(1, Period { since: Some(1 << 40), until: Some(1 << 60) });
    let formats = [Format::Json, Format::Ecs, Format::Text { has_colour: false }, Format::Csv];
    let mut readers = EveryReader {
        printers: outputs.iter_mut().zip(formats).map(|(output, format)| Printer::new(output, format)).collect(),
        page: Page::new(Filter::default(), Detector::new(Rules::default())),
        sessions: Sessions::new(Filter::default()),
        flows: Flows::new("0".parse().unwrap(), Direction::Forward, Period::default()),
    };
    let view = View { secrets: Secrets::Masked, kube_audit: None };
    let mut events = EventStream::new(&mut readers, &view);
    let mut count = 0;
    while let Some((header, body)) =
        reader.u16().and_then(|len| reader.take(len.into())).ok().and_then(|event| event.split_at_checked(HEADER_BYTES))
    {
        let header: Header = bytemuck::pod_read_unaligned(header);
        let header = Header { lane: 0, seq: header.seq % (1 << 56), ..header };
        if header.flags >= 0xe0 {
            ledger.begin_segment(
                [None, Some(Absence::Accounted), Some(Absence::Backlog), Some(Absence::Expired)]
                    [usize::from(header.flags % 4)],
            );
        }
        if header.kind == kind::NOTE {
            Note::clock_offset_in(body).into_iter().for_each(|offset| ledger.set_clock(header.seq, offset));
            ledger.note(&header, &Note::parse(body));
        }
        ledger.record(&header);
        events.event(&header, body, None).unwrap();
        count += 1;
    }
    events.end_run(Default::default()).unwrap();
    let EveryReader { printers, page, flows, .. } = readers;
    printers.into_iter().for_each(|mut printer| printer.flush().unwrap());
    assert_eq!(page.render(&Default::default(), Secrets::Masked, 0).matches("<script").count(), 1);
    flows.trace(&Limits::default()).iter().for_each(|found| trace::text(found, &mut std::io::sink()).unwrap());
    ledger.finish(Circumstances { start_is_absent: false, recent: Some((0, i64::MAX)) });
    let [json, ecs, text, csv] = outputs.map(|output| String::from_utf8(output).unwrap());
    assert!(
        json.lines().chain(ecs.lines()).all(|line| serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok()),
        "{json}"
    );
    for output in [&json, &ecs, &text, csv.split_once('\n').unwrap().1] {
        assert!(
            output.lines().count() == count
                && !output.chars().any(|letter| letter != '\n' && is_unsafe_to_print(letter)),
            "{output:?}"
        );
    }
}

struct EveryReader<'a> {
    printers: Vec<Printer<&'a mut Vec<u8>>>,
    page: Page,
    sessions: Sessions,
    flows: Flows,
}

impl EventReader for EveryReader<'_> {
    fn interest(&mut self, run: &RunIdentity, event: &Glance) -> Interest {
        self.page.interest(run, event);
        Interest::Details
    }

    fn take(&mut self, run: &RunIdentity, event: &Event) -> std::io::Result<()> {
        self.printers.iter_mut().try_for_each(|printer| printer.event(run, event))?;
        self.page.take(run, event)?;
        self.sessions.take(run, event)?;
        self.flows.take(run, event)
    }
}

/// A stream of messages, to both ends of a connection.
pub fn wire(bytes: &[u8]) {
    drop((parse_names(bytes), parse_files(bytes), parse_runs(bytes)));
    let message = ByteReader(bytes).string().unwrap_or(bytes);
    assert!(Question::parse(message).is_err() || Answer::parse(message).is_err());
    let spooled = |index: u64| Spooled { name: format!("{index}.wseg"), len: 200_000 * index, is_final: index < 2 };
    let (mut inbox, mut receiver, mut sender) =
        (Inbox::default(), Receiver::default(), Sender::new((0..3).map(spooled).collect()));
    inbox.buffer().extend(bytes);
    while let Ok(Some(message)) = inbox.next_message() {
        while let Ok(Some(task)) = sender.next_task(Default::default(), true) {
            match task {
                SendTask::Compare { stream, digest, .. } if sender.compared(stream, digest[0] % 2 == 0).is_err() => {
                    return;
                }
                SendTask::Read { name, offset, len, .. } => {
                    assert!(offset + len as u64 <= spooled(name[..1].parse().unwrap()).len)
                }
                _ => {}
            }
        }
        if ToAgent::parse(message).is_ok_and(|answer| sender.hear(answer, Default::default()).is_err()) {
            return;
        }
        if let Ok(Ok(Some(StoreTask::Open { stream, name }))) =
            ToServer::parse(message).map(|message| receiver.take(message))
        {
            assert!(!name.contains('/') && name.ends_with(".wseg"));
            receiver.opened(stream, (), Held { len: 0, digest: [0; 32], is_whole: false });
        }
        let tasks = receiver.start_sync(true);
        receiver.synced(tasks);
    }
}

/// A part, the body of a record, or a checkpoint.
pub fn manifest(bytes: &[u8]) {
    let mut record = Vec::new();
    record.put_string(bytes);
    record.extend([0; 64]);
    record.extend(crc32fast::hash(&record).to_le_bytes());
    let mut listing = Listing::default();
    listing.take_part(0, bytes, |_, _, _| {});
    listing.take_part(0, &[b"WSMANI\x01\0", &record[..]].concat(), |_, _, _| {});
    assert!(listing.flaws().count() > 0 || listing.trimmed_to > 0 || listing.end.mark.offset > 0);
    if let Ok(checkpoint) = Checkpoint::parse(text_file::entries(&String::from_utf8_lossy(bytes))) {
        assert_eq!(checkpoint.to_string().lines().count(), checkpoint.0.len() + 1);
    }
}

pub fn known_hosts(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let remotes = ["ssh://a@logs.example:2222", text.lines().next().unwrap_or_default()];
    for remote in remotes.into_iter().filter_map(|remote| remote.parse().ok()) {
        KnownHost::from_text(&text, Path::new("known_hosts"), &remote).ok();
    }
}

pub fn btf(bytes: &[u8]) {
    if let Ok(btf) = Btf::parse(bytes) {
        for path in ["a.b", "a.c[1].b", "a.c[4000000000]", "a.d"] {
            btf.offset_of(path);
        }
        let _ = (btf.struct_id("a", "b"), btf.function_id("b"), btf.has_tracepoint("c"));
    }
}

/// Sound inputs to start from, by parser. `vectors` is the folder of test vectors.
pub fn samples(vectors: &Path) -> Vec<(&'static str, Vec<u8>)> {
    let recorded = vectors.join("recorded");
    let identities = read_identities(&[recorded.join("auditor.key")]).unwrap();
    let (run, mut samples) =
        (crate::forge::Folder::read(&recorded.join("host"), &identities).runs.remove(0), Vec::new());
    let header = run.segments[0].header(&run.opening, vec![1; 9]);
    let records: Vec<_> = run.records().cloned().collect();
    for (choice, (version, tagging)) in (0..).zip(PACKINGS) {
        for some in records.chunks(30).take(6) {
            let (mut packer, mut span) = (Packer::new(version, tagging), vec![choice]);
            for records in some.chunks(10) {
                let mut block = Vec::new();
                pack(&mut packer, records, &mut block);
                span.extend([&(block.len() as u16).to_le_bytes(), &block[..]].concat());
            }
            samples.push(("span", span));
        }
    }
    let mut short = run.segments[0].clone();
    short.blocks = records[2..8].chunks(2).map(|records| Block::Records(records.to_vec())).collect();
    let second = SegmentHeader { opening: Opening { version: Version::Two, ..run.opening.clone() }, ..header.clone() };
    samples.push(("segment", short.encode(&second, &SegmentKey([1; 32]))));
    let encoded = header.encode();
    samples.extend(
        [short.encode(&header, &SegmentKey([1; 32])), encoded[14..encoded.len() - 4].to_vec(), run.opening.encode()]
            .map(|bytes| ("segment", bytes)),
    );

    let event = |record: &crate::forge::Record| {
        [
            &((HEADER_BYTES + record.body.len()) as u16).to_le_bytes(),
            bytemuck::bytes_of(&record.header),
            &record.body[..],
        ]
        .concat()
    };
    let events: Vec<Vec<u8>> = run.records().map(event).collect();
    samples.extend(events.chunks(8).map(|some| ("record", some.concat())));

    let (mut stream, held) = (Vec::new(), Held { len: 5, digest: [0; 32], is_whole: false });
    for number in 1..4 {
        ToServer::Backlog(vec![("a.wseg", 9)]).write(&mut stream);
        ToServer::Open { stream: number, name: "a.wseg" }.write(&mut stream);
        ToAgent::Have { stream: number, held }.write(&mut stream);
        ToServer::Append { stream: number, offset: 0, bytes: b"bytes" }.write(&mut stream);
        ToServer::AppendQuietly { stream: number, offset: 5, bytes: b"more" }.write(&mut stream);
        ToAgent::Received { stream: number, len: 1 << 20 }.write(&mut stream);
        ToServer::Close { stream: number }.write(&mut stream);
        ToAgent::Closed { stream: number }.write(&mut stream);
    }
    samples.push(("wire", std::mem::take(&mut stream)));
    Question::Read { path: "a/b.wseg", offset: 1, most: 2 }.write(&mut stream);
    samples.push(("wire", stream));

    for folder in crate::folders_in(recorded.join("store")) {
        let part = std::fs::read(path_of(&folder.path).join("manifest-00000000.wman")).unwrap();
        let (mut reader, mut body) = (ByteReader(&part[8..]), vec![0; 8]);
        while let Ok(entries) = reader.string() {
            body.extend(&entries[8..]);
            reader.take(68).unwrap();
        }
        samples.extend([("manifest", body), ("manifest", part)]);
    }
    samples.push(("manifest", std::fs::read(recorded.join("checkpoint")).unwrap()));

    let key = std::fs::read_to_string(recorded.join("server.pub")).unwrap();
    let hosts = format!(
        "ssh://a@[::1]:22\n[*.example]:2222,!b? {key}@revoked * {key}|1|AAAA|AAAA {key}@cert-authority logs.example {key}"
    );
    samples.push(("known_hosts", hosts.into_bytes()));

    // struct a { int b; a c[2]; an anonymous a; }
    let types =
        [[0, 1 << 24, 4, 32].as_slice(), &[1, 4 << 24 | 3, 16, 3, 1, 0, 5, 3, 32, 0, 2, 64], &[0, 3 << 24, 0, 2, 1, 2]]
            .concat();
    let words = [[0x1_eb9f, 24, 0, 4 * types.len() as u32, 4 * types.len() as u32, 8].as_slice(), &types].concat();
    samples.push(("btf", [bytemuck::cast_slice::<u32, u8>(&words), b"\0a\0b\0c\0\0"].concat()));
    samples.extend(evidence::samples());
    samples
}
