//! The loaded probes, as the agent uses them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData, RingBuf};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{BtfTracePoint, Iter, RawTracePoint, RawTracePointRunOptions, TestRun};
use aya_obj::generated::{bpf_cmd, bpf_prog_info};
use tokio::io::unix::AsyncFd;
use winseal_common::maps::{KEY_SLOTS, NOTE_CACHE, cache_count};
use winseal_common::plan::{PLAN_COUNT, Plan};
use winseal_common::record::MAX_BODY_BYTES;

use crate::kernel::error::Error;
use crate::kernel::load::{FILES, HELLO, Loaded, NOTE, PLACE, SWEEP, TASKS, UNFOLD, load, program};
use crate::kernel::rules::Rules;
use crate::kernel::selection::Selection;
use crate::kernel::shared::{Mapped, Shared};
use crate::kernel::{plans, watch_readable};
use crate::proto::note::WatchInfo;

pub struct Probes {
    /// First, so that the probes are detached before their keys are wiped.
    links: Vec<BtfTracePointLink>,
    ebpf: Ebpf,
    ring: AsyncFd<RingBuf<MapData>>,
    tracers: Vec<&'static str>,
    pub shared: Shared,
    /// For the log's header: the watches as the kernel resolved them, and the ids of the maps.
    pub watches: Vec<WatchInfo>,
    pub map_ids: Vec<u32>,
}

/// A pass over what was there before the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Snapshot {
    ListProcesses,
    SealProcesses,
    SealFiles,
}

impl Probes {
    /// Loads the programs with no keys, and attaches nothing. Needs a tokio runtime.
    pub fn load(selection: &Selection) -> Result<Self, Error> {
        let Loaded { mut ebpf, settings, tracers } = load(selection)?;
        let cache_count = cache_count(settings.possible_cpus);
        let map_ids = map_ids(&ebpf);
        let shared = Shared {
            control: mapped(&ebpf, "CONTROL", 1)?,
            keys: mapped(&ebpf, "KEYS", KEY_SLOTS)?,
            caches: mapped(&ebpf, "CACHES", cache_count as usize)?,
            cache_count,
        };
        mapped::<Plan>(&ebpf, "PLANS", PLAN_COUNT)?.write(0, bytemuck::cast_slice(&plans::build(selection)));
        let ring = RingBuf::try_from(ebpf.take_map("RING").expect("the object has this map"))
            .map_err(Error::during("map the ring"))?;
        let ring = watch_readable(ring).map_err(Error::during("watch the ring"))?;
        forward_diagnostics(&mut ebpf)?;

        let mut probes = Self { links: Vec::new(), ebpf, ring, tracers, shared, watches: Vec::new(), map_ids };
        probes.run(HELLO, 0)?;
        let rules = Rules::build(selection, settings.salt, &mut |file| {
            probes.run(PLACE, file.as_raw_fd() as u64).map(|()| probes.shared.located())
        })?;
        probes.watches = rules.watches;
        probes.fill("RULES", rules.by_key)?;
        let mut cgroups = BTreeMap::new();
        selection.cgroups.iter().for_each(|(effect, id)| *cgroups.entry(*id).or_default() |= effect.rule());
        probes.fill("CGROUPS", cgroups)?;
        Ok(probes)
    }

    pub fn attach(&mut self) -> Result<(), Error> {
        for name in &self.tracers {
            let program = program::<BtfTracePoint>(&mut self.ebpf, name);
            self.links
                .push(program.attach().and_then(|id| program.take_link(id)).map_err(Error::during("attach a probe"))?);
        }
        Ok(())
    }

    /// A probe that is already running may still finish.
    pub fn detach(&mut self) {
        self.links.clear();
    }

    /// Has the kernel number and seal a note. Returns its frame, or `None` if no key is left.
    pub fn seal_note(&mut self, body: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        assert!(body.len() <= MAX_BODY_BYTES, "callers keep notes within the limit");
        self.shared.write_note(body);
        self.run(NOTE, body.len() as u64)?;
        Ok(Some(self.shared.take_frames(NOTE_CACHE)).filter(|frame| !frame.is_empty()))
    }

    /// Flushes the caches that are due, or all of them. One that is locked is passed over.
    pub fn sweep(&mut self, everything: bool) -> Result<(), Error> {
        self.run(SWEEP, everything.into())
    }

    /// Seals the counts of folded repeats. Returns whether there may have been any.
    pub fn unfold(&mut self) -> Result<bool, Error> {
        let is_pending = self.shared.take_folds_pending();
        if is_pending {
            self.run(UNFOLD, 0)?;
        }
        Ok(is_pending)
    }

    /// Each four bytes read from the result make the kernel visit one object, and are its pid.
    pub fn snapshot(&mut self, pass: Snapshot) -> Result<File, Error> {
        self.shared.set_snapshot_seals(pass != Snapshot::ListProcesses);
        let iterator = program::<Iter>(&mut self.ebpf, if pass == Snapshot::SealFiles { FILES } else { TASKS });
        let link =
            iterator.attach().and_then(|id| iterator.take_link(id)).map_err(Error::during("attach an iterator"))?;
        link.into_file().map_err(Error::during("start an iterator"))
    }

    /// Hands the next flushed cache to `take`, if there is one.
    #[inline]
    pub fn next_flush<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        self.ring.get_mut().next().map(|frames| take(&frames))
    }

    /// Waits for a probe to wake the agent. Drain the ring afterwards.
    pub async fn woken(&self) -> io::Result<()> {
        self.ring.readable().await.map(|mut guard| guard.clear_ready())
    }

    /// How often the kernel has skipped a probe because it was already running on that CPU.
    pub fn recursion_misses(&mut self) -> Result<u64, Error> {
        let mut total = 0;
        for name in &self.tracers {
            let fd = program::<BtfTracePoint>(&mut self.ebpf, name).fd().map_err(Error::during("find a probe"))?;
            total += program_info(fd.as_fd()).map_err(Error::during("read a probe's statistics"))?.recursion_misses;
        }
        Ok(total)
    }

    fn fill(&mut self, name: &str, rules: BTreeMap<u64, u32>) -> Result<(), Error> {
        let mut map = HashMap::<_, u64, u32>::try_from(self.ebpf.map_mut(name).expect("the object has this map"))
            .expect("a hash map");
        rules.iter().try_for_each(|(key, rule)| map.insert(key, rule, 0)).map_err(Error::during("store the filters"))
    }

    fn run(&mut self, name: &str, argument: u64) -> Result<(), Error> {
        let mut options = RawTracePointRunOptions::new();
        options.args[0] = argument;
        program::<RawTracePoint>(&mut self.ebpf, name)
            .test_run(options)
            .map(drop)
            .map_err(Error::during("run an eBPF program"))
    }
}

fn mapped<T>(ebpf: &Ebpf, name: &str, count: usize) -> Result<Mapped<T>, Error> {
    let Some(Map::Array(map)) = ebpf.map(name) else {
        unreachable!("the object has an array named {name}");
    };
    Mapped::new(map.fd().as_fd(), count).map_err(Error::during("map a BPF array"))
}

fn map_ids(ebpf: &Ebpf) -> Vec<u32> {
    let ids = ebpf.maps().filter_map(|(_, map)| match map {
        Map::Array(map) | Map::HashMap(map) | Map::RingBuf(map) | Map::Unsupported(map) => {
            map.info().ok().map(|info| info.id())
        }
        _ => None,
    });
    ids.collect()
}

/// Sends what the probes log to the agent's own diagnostics.
fn forward_diagnostics(ebpf: &mut Ebpf) -> Result<(), Error> {
    let logger = aya_log::EbpfLogger::init(ebpf).map_err(Error::during("open the probes' diagnostics"))?;
    let mut logger = watch_readable(logger).map_err(Error::during("watch the probes' diagnostics"))?;
    tokio::spawn(async move {
        while let Ok(mut ready) = logger.readable_mut().await {
            ready.clear_ready();
            ready.get_inner_mut().flush();
        }
    });
    Ok(())
}

/// aya's `ProgramInfo` leaves out the count of misses.
fn program_info(program: BorrowedFd) -> io::Result<bpf_prog_info> {
    #[repr(C)]
    struct Request {
        fd: u32,
        info_len: u32,
        info: *mut bpf_prog_info,
    }
    // SAFETY: the structure is plain numbers, and zeros ask the kernel for none of its arrays.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    let mut request =
        Request { fd: program.as_raw_fd() as u32, info_len: size_of_val(&info) as u32, info: &raw mut info };
    // SAFETY: the request has the layout of `bpf_attr.info`, and points to `info_len` writable bytes.
    let status = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            bpf_cmd::BPF_OBJ_GET_INFO_BY_FD as libc::c_int,
            &raw mut request,
            size_of::<Request>(),
        )
    };
    if status == 0 { Ok(info) } else { Err(io::Error::last_os_error()) }
}
