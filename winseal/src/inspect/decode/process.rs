//! Who an event's thread is, from the contexts that the probes sealed.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::{Map, Value};
use winseal_common::fields::{Field, marks};
use winseal_common::record::Header;

use crate::inspect::decode::Details;
use crate::inspect::decode::file::is_memfd;
use crate::inspect::decode::recent::Recent;
use crate::proto::event::Fields;
use crate::proto::sha256;
use crate::proto::text::escape;

const UNSET_ID: u64 = u32::MAX as u64;

const IDS: [Field; 8] =
    [Field::Uid, Field::Euid, Field::Suid, Field::Fsuid, Field::Gid, Field::Egid, Field::Sgid, Field::Fsgid];
const NAMESPACES: [Field; 7] =
    [Field::MountNs, Field::PidNs, Field::NetNs, Field::UserNs, Field::UtsNs, Field::IpcNs, Field::CgroupNs];

/// A thread as one context describes it.
pub struct Process {
    pub details: Details,
    /// The details as a printer has formatted them, since many events share them.
    pub formatted: OnceCell<Vec<u8>>,
}

#[derive(Default)]
pub struct Processes {
    boot_id: String,
    /// By tid, with the pid.
    threads: Recent<u32, (u32, Rc<Process>)>,
    /// By process id, the last executable seen. A process that is exiting has none to show.
    executables: Recent<String, Details>,
}

impl Processes {
    pub fn begin_segment(&mut self, boot_id: &str) {
        boot_id.clone_into(&mut self.boot_id);
        self.threads.begin_segment();
        self.executables.begin_segment();
    }

    pub fn of_thread(&self, header: &Header) -> Option<Rc<Process>> {
        self.threads.get(&{ header.tid }).filter(|(pid, _)| *pid == header.pid).map(|(_, process)| process.clone())
    }

    pub fn describe(&mut self, header: &Header, fields: Fields) {
        let number = |field| fields.number(field);
        let id = self.id(header.pid.into(), number(Field::Start));
        let mut details = Details::default();
        details.put("ppid", number(Field::Ppid));
        details.put("process", id.as_str());
        details.put("parent", self.id(number(Field::Ppid).unwrap_or(0), number(Field::ParentStart)));
        IDS.into_iter().for_each(|field| details.put(field.name(), number(field)));
        for field in [Field::Auid, Field::Session] {
            details.put(field.name(), number(field).filter(|id| *id != UNSET_ID));
        }
        details.put("capabilities", number(Field::Capabilities));

        details.put("exe", Value::Null);
        if let Some(exe) = fields.get(Field::Exe) {
            let mut executable = Details::default();
            executable.put("exe", escape(&exe.path()));
            for (name, holds) in [
                ("exe_deleted", exe.has_mark(marks::DELETED) || is_memfd(exe)),
                ("exe_memfd", is_memfd(exe)),
                ("exe_truncated", exe.has_mark(marks::CUT)),
            ] {
                if holds {
                    executable.put(name, true);
                }
            }
            self.executables.insert(id.clone(), executable);
        }
        self.executables
            .get(&id)
            .into_iter()
            .flat_map(Details::iter)
            .for_each(|(name, value)| details.put(name, value.clone()));

        for text in [Field::Comm, Field::Tty].into_iter().filter_map(|field| fields.get(field)) {
            details.put(text.field.name(), escape(text.bytes));
        }
        details.put("cgroup", fields.get(Field::Cgroup).map(|cgroup| escape(&cgroup.path())));
        let namespaces =
            NAMESPACES.into_iter().filter_map(|field| Some((field.name().to_owned(), number(field)?.into())));
        details.put("ns", namespaces.collect::<Map<_, _>>());
        self.threads.insert(header.tid, (header.pid, Rc::new(Process { details, formatted: OnceCell::new() })));
    }

    pub fn fork(&mut self, header: &Header, fields: Fields, details: &mut Details) {
        let child = fields.number(Field::Child).unwrap_or(0);
        // Whoever had this id before is gone.
        self.threads.remove(&(child as u32));
        details.put("child", child);
        if fields.get(Field::Thread).is_none() {
            let id = self.id(child, fields.number(Field::ChildStart));
            details.put("child_process", id.as_str());
            let parent = self.of_thread(header);
            let executable = parent
                .and_then(|parent| self.executables.get(&parent.details.get("process")?.as_str()?.to_owned()).cloned());
            executable.into_iter().for_each(|executable| self.executables.insert(id.clone(), executable));
        }
        details.put("ret", child);
    }

    pub fn exit(&mut self, header: &Header) {
        self.threads.remove(&{ header.tid });
    }

    /// The same in every run of one boot, and different for every process of every host.
    fn id(&self, pid: u64, start: Option<u64>) -> String {
        hex::encode(
            &sha256(&[self.boot_id.as_bytes(), &pid.to_le_bytes(), &start.unwrap_or(0).to_le_bytes()].concat())[..10],
        )
    }
}

/// Joins the exec's own arguments with the pieces that preceded it, as far as none is missing.
pub fn put_argv(details: &mut Details, fields: Fields, mut more: BTreeMap<u64, Vec<u8>>) {
    let Some(first) = fields.get(Field::Argv) else {
        return;
    };
    let whole = fields.number(Field::ArgvBytes).unwrap_or(0);
    let mut bytes = first.bytes.to_vec();
    while let Some(piece) = more.remove(&(bytes.len() as u64)).filter(|_| (bytes.len() as u64) < whole) {
        bytes.extend(piece);
    }
    let arguments = bytes
        .split_inclusive(|byte| *byte == 0)
        .map(|argument| escape(argument.strip_suffix(&[0]).unwrap_or(argument)));
    details.put("argv", arguments.collect::<Vec<_>>());
    if (bytes.len() as u64) < whole {
        details.mark_cut("argv");
        details.put("argv_bytes", whole);
    }
}

pub fn put_exit(details: &mut Details, fields: Fields) {
    let status = fields.number(Field::WaitStatus).unwrap_or(0) as i32;
    if libc::WIFSIGNALED(status) {
        details.put("signal", libc::WTERMSIG(status));
    } else {
        details.put("status", libc::WEXITSTATUS(status));
    }
}
