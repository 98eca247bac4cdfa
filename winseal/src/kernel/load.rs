//! Fits the embedded eBPF object to the running kernel, and loads it.

use std::time::Duration;

use aya::maps::HashMap;
use aya::programs::{BtfTracePoint, ProgramError, RawTracePoint};
use aya::{Ebpf, EbpfLoader, Endianness};
use winseal_common::maps::{MAX_CPUS, RDONLY_CAST_PLACEHOLDER, Settings, cache_count, scope};
use winseal_common::offsets::{ABSENT, SOURCES};

use crate::kernel::btf::{self, Btf};
use crate::kernel::error::{Error, check_privileges, from_verifier_log};
use crate::kernel::secret::random;

const OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");

/// Each program that gets attached, and its tracepoint.
pub const TRACEPOINTS: [(&str, &str); 4] = [
    ("winseal_fork", "sched_process_fork"),
    ("winseal_exec", "sched_process_exec"),
    ("winseal_exit", "sched_process_exit"),
    ("winseal_syscall", "sys_exit"),
];

pub const HELLO: &str = "winseal_hello";
pub const NOTE: &str = "winseal_note";
pub const SWEEP: &str = "winseal_sweep";

/// What the probes record, and when they flush.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub scope: Scope,
    pub cache_age: Duration,
    pub community_flush: bool,
}

#[derive(Clone, Debug, Default)]
pub enum Scope {
    #[default]
    Host,
    /// The subtrees of the cgroups with these ids.
    Cgroups(Vec<u64>),
    /// This process's children from their exec on, and their descendants.
    Command,
}

/// Returns the loaded programs, none of them attached, and the number of caches.
pub fn load(selection: &Selection) -> Result<(Ebpf, u32), Error> {
    check_privileges()?;
    let btf_bytes = std::fs::read(btf::PATH).map_err(Error::NoBtf)?;
    let btf = Btf::parse(&btf_bytes).map_err(|_| Error::BadBtf)?;
    let aya_btf = aya::Btf::parse(&btf_bytes, Endianness::default()).map_err(|_| Error::BadBtf)?;
    if btf.function_id("bpf_task_pt_regs").is_none() {
        return Err(Error::Unsupported("bpf_task_pt_regs helper"));
    }

    let mut settings = settings(selection)?;
    let mut object = OBJECT.to_vec();
    if let (Some(cast), Some(file), Some(list_head)) =
        (btf.function_id("bpf_rdonly_cast"), btf.struct_id("file", "f_inode"), btf.struct_id("list_head", "next"))
    {
        link_rdonly_cast(&mut object, cast);
        (settings.file_type_id, settings.list_head_type_id) = (file, list_head);
    }
    let caches = cache_count(settings.possible_cpus);
    let mut ebpf = EbpfLoader::new()
        .btf(Some(&aya_btf))
        .allow_unsupported_maps()
        .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
        .override_global("OFFSETS", offsets(&btf)?.as_slice(), true)
        .map_max_entries("CACHES", caches)
        .load(&object)
        .map_err(Error::during("create the BPF maps"))?;

    for name in [HELLO, NOTE, SWEEP] {
        program::<RawTracePoint>(&mut ebpf, name).load().map_err(|error| load_error(name, error))?;
    }
    for (name, tracepoint) in TRACEPOINTS {
        if !btf.has_tracepoint(tracepoint) {
            return Err(Error::Unsupported("syscall and scheduler tracepoints (CONFIG_FTRACE_SYSCALLS)"));
        }
        program::<BtfTracePoint>(&mut ebpf, name)
            .load(tracepoint, &aya_btf)
            .map_err(|error| load_error(name, error))?;
    }
    if let Scope::Cgroups(ids) = &selection.scope {
        let mut listed = HashMap::<_, u64, u32>::try_from(ebpf.map_mut("CGROUPS").expect("the object has this map"))
            .expect("a hash map");
        ids.iter()
            .try_for_each(|id| listed.insert(id, 1, 0))
            .map_err(Error::during("list the cgroups (at most 1024)"))?;
    }
    Ok((ebpf, caches))
}

pub fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> &'a mut P
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    ebpf.program_mut(name).and_then(|program| program.try_into().ok()).expect("the object has this program")
}

fn settings(selection: &Selection) -> Result<Settings, Error> {
    let cpus =
        aya::util::nr_cpus().map_err(|(_, error)| Error::during("count the CPUs in /sys/devices/system/cpu")(error))?;
    Ok(Settings {
        cache_age_ns: selection.cache_age.as_nanos() as u64,
        fingerprint_salt: u64::from_le_bytes(random()),
        possible_cpus: (cpus as u32).min(MAX_CPUS),
        community_flush: selection.community_flush.into(),
        scope: match selection.scope {
            Scope::Host => scope::HOST,
            Scope::Cgroups(_) => scope::CGROUPS,
            Scope::Command => scope::COMMAND,
        },
        is_x86: cfg!(target_arch = "x86_64").into(),
        ..Settings::default()
    })
}

fn offsets(btf: &Btf) -> Result<Vec<u32>, Error> {
    let offsets = SOURCES.iter().map(|source| match source.paths.split('|').find_map(|path| btf.offset_of(path)) {
        None if source.required => Err(Error::Unsupported(source.paths)),
        offset => Ok(offset.unwrap_or(ABSENT)),
    });
    offsets.collect()
}

/// aya cannot link calls to kernel functions, so the probes hold a placeholder for this one.
fn link_rdonly_cast(object: &mut [u8], function_id: u32) {
    const CALL: u32 = 0x85;
    const PSEUDO_KFUNC: u32 = 2 << 12;
    let placeholder: [u8; 8] = bytemuck::cast([CALL, RDONLY_CAST_PLACEHOLDER]);
    // Code sections are aligned to whole instructions.
    for instruction in object.as_chunks_mut().0.iter_mut().filter(|instruction| **instruction == placeholder) {
        *instruction = bytemuck::cast([CALL | PSEUDO_KFUNC, function_id]);
    }
}

fn load_error(program: &'static str, error: ProgramError) -> Error {
    match error {
        ProgramError::LoadError { io_error, verifier_log } if io_error.raw_os_error() != Some(libc::EPERM) => {
            tracing::debug!("the verifier's log for {program}:\n{verifier_log}");
            from_verifier_log(program, &verifier_log.to_string())
        }
        error => Error::during("load an eBPF program")(error),
    }
}
