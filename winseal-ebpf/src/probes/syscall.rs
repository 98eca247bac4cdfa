//! Records a syscall as it returns, before its caller runs another instruction.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use winseal_common::maps::Priority;
use winseal_common::offsets::Member as M;
use winseal_common::plan::{PLANS_PER_ABI, Plan, SOCKETCALL_BASE, op, plan_index, traits};
use winseal_common::record::Abi;

use crate::atomic::word;
use crate::capture::arguments::run_plan;
use crate::event::{Event, event_function, scratch};
use crate::kernel::{Structure, Typed, read_user};
use crate::maps::{PLANS, control, setting};
use crate::task::admit;

/// `TS_COMPAT` in x86's `thread_info.status`.
const X86_COMPAT: u32 = 0x2;
/// `TIF_32BIT` in arm64's `thread_info.flags`.
const ARM_COMPAT: u32 = 1 << 22;
const X32_BIT: u32 = 0x4000_0000;

#[btf_tracepoint(function = "sys_exit")]
fn winseal_syscall(context: BtfTracePointContext) -> i32 {
    record_call(Typed(context.arg(0)), context.arg(1));
    0
}

#[inline(always)]
fn record_call(regs: Typed, ret: i64) -> Option<()> {
    let task = Typed::current_task();
    let call = Call::current(task, regs)?;
    let ret = if call.is_32_bit && (ret as i32) < 0 && (ret as i32) > -4096 { i64::from(ret as i32) } else { ret };
    if call.plan.traits & traits::FAILURES_ONLY != 0 && ret >= 0 {
        return None;
    }
    let priority = if call.plan.traits & traits::CRITICAL != 0 { Priority::Critical } else { Priority::Bulk };
    let control = control()?;
    let ids = admit(task, control, priority)?;
    let event = Event::start(call.plan.kind, call.abi, ids, priority, ret)?;

    let has_steps = call.plan.steps[0].op != op::END;
    let first_arg = if has_steps { call.store_args(event) } else { call.arg(M::RegsArg0, M::RegsCompatArg0) };
    if call.plan.traits & traits::TRANSFER != 0 {
        event.put_transfer_file(task, first_arg as i32, word!(control, generation).get());
    }
    if has_steps {
        run_plan(event.index(), call.plan_index);
    }
    event.finish(control, priority);
    Some(())
}

/// The syscall that the current task is in.
#[derive(Clone, Copy)]
pub struct Call {
    regs: Typed,
    pub abi: u8,
    is_32_bit: bool,
    pub plan_index: u32,
    pub plan: &'static Plan,
}

impl Call {
    /// `None` for a call that is not recorded.
    #[inline(always)]
    pub fn current(task: Typed, regs: Typed) -> Option<Self> {
        let mut number: u32 = regs.get(M::RegsNumber);
        let compat_word: u32 = task.get(M::TaskCompatWord);
        let (abi, is_32_bit) = if setting!(is_x86) == 0 {
            if compat_word & ARM_COMPAT != 0 { (Abi::Arm, true) } else { (Abi::Aarch64, false) }
        } else if compat_word & X86_COMPAT != 0 {
            (Abi::I386, true)
        } else if number & X32_BIT != 0 {
            number &= !X32_BIT;
            (Abi::X32, false)
        } else {
            (Abi::X86_64, false)
        };
        if number >= SOCKETCALL_BASE {
            return None;
        }
        let mut index = plan_index(abi as u8, number);
        let mut plan = PLANS.get(index)?;
        if plan.traits & traits::SOCKETCALL != 0 {
            let subcall = regs.get::<u64>(M::RegsCompatArg0) as u32;
            if subcall >= PLANS_PER_ABI - SOCKETCALL_BASE {
                return None;
            }
            index = plan_index(abi as u8, SOCKETCALL_BASE + subcall);
            plan = PLANS.get(index)?;
        }
        (plan.kind != 0).then_some(Self { regs, abi: abi as u8, is_32_bit, plan_index: index, plan })
    }

    /// Puts the arguments where the plan's steps find them, and returns the first.
    #[inline(always)]
    pub fn store_args(self, event: Event) -> u64 {
        scratch!(event, abi).set(self.abi.into());
        scratch!(event, args[0]).set(self.arg(M::RegsArg0, M::RegsCompatArg0));
        scratch!(event, args[1]).set(self.arg(M::RegsArg1, M::RegsCompatArg1));
        scratch!(event, args[2]).set(self.arg(M::RegsArg2, M::RegsCompatArg2));
        scratch!(event, args[3]).set(self.arg(M::RegsArg3, M::RegsCompatArg3));
        scratch!(event, args[4]).set(self.arg(M::RegsArg4, M::RegsCompatArg4));
        scratch!(event, args[5]).set(self.arg(M::RegsArg5, M::RegsCompatArg5));
        if self.plan.traits & traits::ARGS_IN_MEMORY != 0 {
            let is_socketcall = self.plan_index % PLANS_PER_ABI >= SOCKETCALL_BASE;
            load_args_from_memory(event.index(), event.arg(is_socketcall.into()));
        }
        event.arg(0)
    }

    #[inline(always)]
    fn arg(self, native: M, compat: M) -> u64 {
        if self.is_32_bit { self.regs.get::<u64>(compat) & 0xffff_ffff } else { self.regs.get(native) }
    }
}

event_function! {
    fn load_args_from_memory(event, address: u64) -> u32 {
        for position in 0..6 {
            let value = read_user::<u32>(address + 4 * position as u64).unwrap_or(0);
            scratch!(event, args[position]).set(value.into());
        }
        1
    }
}
