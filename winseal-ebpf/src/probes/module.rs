//! Records a module before its code runs, which is before the call that loads it returns.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use winseal_common::fields::Field;
use winseal_common::maps::Priority;
use winseal_common::offsets::Member as M;
use winseal_common::record::kind;

use crate::event::{Event, Memory};
use crate::kernel::{Structure, Typed, Untyped};
use crate::maps::control;
use crate::task::Thread;

#[btf_tracepoint(function = "module_load")]
fn winseal_module(context: BtfTracePointContext) -> i32 {
    record_module(Untyped(Typed(context.arg(0)).address()));
    0
}

#[inline(always)]
fn record_module(module: Untyped) -> Option<()> {
    let thread = Thread::admit(control()?, Priority::Critical)?;
    let event = Event::start(kind::MODULE_LOAD, 0, thread.ids, Priority::Critical, 0)?;
    event.put_text(Field::Module, Memory::Kernel, module.at(M::ModuleName).0);
    event.finish(Priority::Critical).then_some(())
}
