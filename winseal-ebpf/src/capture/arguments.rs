//! Runs the steps of a call's plan.

use winseal_common::fields::Field;
use winseal_common::offsets::Member as M;
use winseal_common::plan::{CWD, MAX_STEPS, Step, op};
use winseal_common::record::Abi;

use crate::capture::file::file_behind;
use crate::capture::socket::put_address;
use crate::event::{Event, Memory, event_function, put_number, scratch};
use crate::kernel::{Structure, Untyped, read_user};
use crate::maps::PLANS;

const AT_FDCWD: i32 = -100;

impl Event {
    #[inline(always)]
    pub fn arg(self, position: u8) -> u64 {
        let position = crate::kernel::bounded::<7>(position.into());
        if position < 6 { scratch!(self, args[position]).get() } else { 0 }
    }

    #[inline(always)]
    fn abi_is(self, abi: Abi) -> bool {
        scratch!(self, abi).get() == abi as u64
    }
}

event_function! {
    /// Expects the call's arguments and ABI in the scratch space.
    pub fn run_plan(event, plan_index: u32) -> u32 {
        let Some(plan) = PLANS.get(plan_index) else {
            return 0;
        };
        for position in 0..MAX_STEPS {
            let step = plan.steps[position];
            if step.op == op::END {
                break;
            }
            run_step(event.index(), step.op.into(), step.arg.into(), step.extra.into(), step.field.into());
        }
        1
    }
}

event_function! {
    fn run_step(event, op: u32, arg: u32, extra: u32, field: u32) -> u32 {
        let step = Step { op: op as u8, arg: arg as u8, extra: extra as u8, field: field as u8 };
        let value = event.arg(step.arg);
        let number = |value| {
            put_number(event.index(), field, value);
        };
        match step.op {
            op::FILE => event.put_descriptor(value as i32),
            op::RESULT_FILE if event.ret() >= 0 => event.put_descriptor(event.ret() as i32),
            op::NAME => {
                let folder = if step.extra == CWD { AT_FDCWD } else { event.arg(step.extra) as i32 };
                put_name(event, folder, value);
            }
            op::INT => number(i64::from(value as i32) as u64),
            op::UINT => number(u64::from(value as u32)),
            op::LONG => number(value),
            op::WIDE if event.abi_is(Abi::I386) || event.abi_is(Abi::Arm) => number(value | event.arg(step.arg + 1) << 32),
            op::WIDE => number(value),
            op::WORD_AT => {
                if let Some(word) = read_user(value + u64::from(step.extra)) {
                    number(word);
                }
            }
            op::ADDRESS => put_address(event, Field::Address, Memory::User, value, event.arg(step.arg + 1) as u32),
            _ => {}
        }
        1
    }
}

/// Appends a name as the caller passed it, and the folder that the kernel started from.
#[inline(always)]
fn put_name(event: Event, folder: i32, name: u64) {
    let fs = Untyped::current_task().follow(M::TaskFs);
    if read_user::<u8>(name) == Some(b'/') {
        event.put_path(Field::Base, fs.at(M::FsRoot));
    } else if folder == AT_FDCWD {
        event.put_path(Field::Base, fs.at(M::FsCwd));
    } else {
        let file = file_behind(folder);
        if !file.is_null() {
            event.put_path(Field::Base, file.at(M::FilePath));
        }
    }
    event.put_text(Field::Name, Memory::User, name);
}
