//! Turns the table of calls into a plan for each syscall number.

use winseal_common::calls::{CALLS, Call};
use winseal_common::plan::{PLAN_COUNT, Plan, SOCKETCALL_BASE, plan_index, traits};
use winseal_common::record::Abi;

/// x32 shares x86-64's numbers, except for calls that take structures with pointers in them.
const X32_FIRST_OWN_NUMBER: u32 = 512;
const X32_OWN_CALLS: &str = "rt_sigaction rt_sigreturn ioctl readv writev recvfrom sendmsg recvmsg execve ptrace \
    rt_sigpending rt_sigtimedwait rt_sigqueueinfo sigaltstack timer_create mq_notify kexec_load waitid set_robust_list \
    get_robust_list vmsplice move_pages preadv pwritev rt_tgsigqueueinfo recvmmsg sendmmsg process_vm_readv \
    process_vm_writev setsockopt getsockopt io_setup io_submit execveat preadv2 pwritev2";

/// The calls behind `socketcall`, numbered from 1.
const SOCKETCALLS: &str = "socket bind connect listen accept getsockname getpeername socketpair send recv sendto \
    recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg";

pub fn build() -> Vec<Plan> {
    let mut plans = vec![Plan::default(); PLAN_COUNT];
    for abi in Abi::ALL {
        for (number, name) in numbers(abi) {
            let plan = &mut plans[plan_index(abi as u8, number) as usize];
            if name == "socketcall" {
                plan.traits = traits::SOCKETCALL;
            } else if let Some(call) = CALLS.iter().find(|call| call.name == name) {
                *plan = plan_for(call);
                plan.traits |= if number >= SOCKETCALL_BASE { traits::ARGS_IN_MEMORY } else { 0 };
            }
        }
    }
    plans
}

fn plan_for(call: &Call) -> Plan {
    let mut plan = Plan { kind: call.kind, traits: call.traits, ..Plan::default() };
    plan.steps[..call.steps.len()].copy_from_slice(call.steps);
    plan
}

fn numbers(abi: Abi) -> Vec<(u32, &'static str)> {
    macro_rules! table {
        ($architecture:ident) => {
            syscalls::$architecture::Sysno::iter().map(|call| (call.id() as u32, call.name()))
        };
    }
    match abi {
        Abi::X86_64 => table!(x86_64).collect(),
        Abi::X32 => table!(x86_64).chain((X32_FIRST_OWN_NUMBER..).zip(X32_OWN_CALLS.split(' '))).collect(),
        Abi::I386 => table!(x86).chain((SOCKETCALL_BASE + 1..).zip(SOCKETCALLS.split(' '))).collect(),
        Abi::Aarch64 => table!(aarch64).collect(),
        Abi::Arm => table!(arm).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_call_has_a_number() {
        let plans = build();
        for call in CALLS {
            assert!(plans.iter().any(|plan| plan.kind == call.kind), "{}", call.name);
        }
    }
}
