//! Decides whether a thread is recorded, and describes it whenever it has changed.

use aya_ebpf::bindings::BPF_LOCAL_STORAGE_GET_F_CREATE;
use aya_ebpf::helpers::generated as helpers;
use winseal_common::maps::{Control, LossCause, Priority, scope};
use winseal_common::offsets::Member as M;

use crate::atomic::word;
use crate::capture::context::seal_context;
use crate::event::Ids;
use crate::kernel::{Structure, Typed, Untyped, has};
use crate::loss::lose;
use crate::maps::{CGROUPS, TASKS, handle, setting};

const MAX_CGROUP_DEPTH: usize = 1024;
const TRAIT_WORDS: usize = 10;

/// What the probes remember about a thread.
#[repr(C)]
pub struct TaskState {
    /// One if the thread descends from the recorded command's exec.
    pub followed: u64,
    /// One of the verdicts below, for the present `traits`.
    verdict: u64,
    /// The generation in which the present `traits` were sealed, or zero.
    described_in: u64,
    /// One once the end of the process that this thread leads was recorded.
    pub exit_recorded: u64,
    traits: [u64; TRAIT_WORDS],
}

const UNDECIDED: u64 = 0;
const RECORDED: u64 = 1;
const IGNORED: u64 = 2;

#[inline(always)]
pub fn state_of(task: Typed, create: bool) -> Option<*mut TaskState> {
    let flags = if create { BPF_LOCAL_STORAGE_GET_F_CREATE.into() } else { 0 };
    // SAFETY: `TASKS` is task storage, and the verifier checks that `task` is a task.
    let state = unsafe {
        helpers::bpf_task_storage_get(handle(&TASKS), task.0.cast_mut().cast(), core::ptr::null_mut(), flags)
    };
    (!state.is_null()).then_some(state.cast())
}

#[inline(always)]
pub fn ids_of(task: impl Structure) -> Ids {
    Ids { pid: task.get(M::TaskPid), tid: task.get(M::TaskTid) }
}

/// Returns the ids of the current thread if its event is to be recorded, having sealed the
/// thread's context if need be. If that fails, the event is counted as lost.
#[inline(always)]
pub fn admit(task: Typed, control: *mut Control, priority: Priority) -> Option<Ids> {
    let ids = ids_of(task);
    if u64::from(ids.pid) == word!(control, agent_pid).get() {
        return None;
    }
    let by_descent = setting!(scope) == scope::COMMAND;
    let Some(state) = state_of(task, !by_descent) else {
        // With no memory to remember the thread in, describe it every time.
        let recorded = !by_descent && is_selected(Untyped::current_task().0) != 0;
        return (recorded && describe_current(priority)).then_some(ids);
    };
    if by_descent && word!(state, followed).get() == 0 {
        return None;
    }

    let (verdict, described_in) = (word!(state, verdict), word!(state, described_in));
    if update_traits(task, state) || verdict.get() == UNDECIDED {
        described_in.set(0);
        verdict.set(if is_selected(Untyped::current_task().0) != 0 { RECORDED } else { IGNORED });
    }
    if verdict.get() != RECORDED {
        return None;
    }
    let generation = word!(control, generation).get();
    if described_in.get() != generation {
        if !describe_current(priority) {
            return None;
        }
        described_in.set(generation);
    }
    Some(ids)
}

/// Starts following a task, in the scope of a command.
#[inline(always)]
pub fn follow(task: Typed) {
    match state_of(task, true) {
        Some(state) => word!(state, followed).set(1),
        None => lose(LossCause::NoMemory),
    }
}

#[inline(always)]
fn describe_current(priority: Priority) -> bool {
    seal_context(Untyped::current_task().0, (priority == Priority::Critical).into()) != 0
}

/// Stores what a context says about the thread, or what leads to it, and returns whether any of it
/// changed. Addresses get reused, so the ids that matter most are compared themselves.
#[inline(always)]
fn update_traits(task: Typed, state: *mut TaskState) -> bool {
    let mut difference = 0;
    let mut update = |slot: usize, value: u64| {
        let known = word!(state, traits[slot]);
        // Stored first and read back, since the verifier allows no arithmetic on pointers.
        let before = known.get();
        known.set(value);
        difference |= before ^ known.get();
    };
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;

    let cred = task.follow(M::TaskCred);
    let login_uid = if has(M::TaskLoginUid) { task.get(M::TaskLoginUid) } else { 0 };
    update(0, cred.0 as u64);
    update(1, pair(cred.get(M::CredUid), cred.get(M::CredEuid)));
    update(2, pair(cred.get(M::CredGid), login_uid));
    update(3, task.get(M::TaskComm));
    update(4, task.get_at(M::TaskComm, 8));
    update(5, task.get(M::TaskExecCount));
    update(6, task.get(M::TaskParent));
    update(7, task.get(M::TaskNamespaces));
    update(8, task.follow(M::TaskCgroups).get(M::CssSetCgroup));
    update(9, task.follow(M::TaskSignal).get(M::SignalTty));
    difference != 0
}

/// Whether a task is within the scope.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn is_selected(task: u64) -> u32 {
    if setting!(scope) != scope::CGROUPS {
        return 1;
    }
    let mut cgroup = Untyped(task).follow(M::TaskCgroups).follow(M::CssSetCgroup);
    for _ in 0..MAX_CGROUP_DEPTH {
        if cgroup.is_null() {
            return 0;
        }
        if is_listed(cgroup.0) != 0 {
            return 1;
        }
        cgroup = cgroup.follow(M::CgroupParent);
    }
    // Nesting this deep is an attempt to hide.
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_listed(cgroup: u64) -> u32 {
    let id: u64 = Untyped(cgroup).follow(M::CgroupNode).get(M::NodeId);
    CGROUPS.get_ptr(id).is_some().into()
}
