//! What the probe does for one syscall: a short list of steps that the loader puts in a map.

use bytemuck::{Pod, Zeroable};

use crate::fields::Field;
use crate::record::Abi;

pub const MAX_STEPS: usize = 7;

/// Every ABI's call numbers are below this.
pub const PLANS_PER_ABI: u32 = 1024;
pub const PLAN_COUNT: usize = PLANS_PER_ABI as usize * (Abi::ALL.len() + 1);

/// Where the calls behind i386's `socketcall` have their plans, as if they had numbers.
pub const SOCKETCALL_BASE: u32 = 992;

#[inline(always)]
pub const fn plan_index(abi: u8, number: u32) -> u32 {
    abi as u32 * PLANS_PER_ABI + number
}

/// How to record one call. All zeros means not at all.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Plan {
    pub kind: u16,
    pub traits: u16,
    pub steps: [Step; MAX_STEPS],
}

/// Bits of [`Plan::traits`].
pub mod traits {
    /// Flushed at once, and may use the reserve of room and keys.
    pub const CRITICAL: u16 = 0x01;
    /// Success is recorded by a scheduler probe instead.
    pub const FAILURES_ONLY: u16 = 0x02;
    /// Moves data to or from the descriptor in the first argument.
    pub const TRANSFER: u16 = 0x04;
    /// The first argument points to the real ones, as 32-bit words.
    pub const ARGS_IN_MEMORY: u16 = 0x08;
    /// The first argument picks the call, and the second points to its arguments.
    pub const SOCKETCALL: u16 = 0x10;
}

/// One thing to capture. `arg` is the position of a syscall argument.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Step {
    pub op: u8,
    pub arg: u8,
    pub extra: u8,
    pub field: u8,
}

/// Values of [`Step::op`]. The constructors below say what each does.
pub mod op {
    pub const END: u8 = 0;
    pub const FILE: u8 = 1;
    pub const RESULT_FILE: u8 = 2;
    pub const NAME: u8 = 3;
    pub const INT: u8 = 4;
    pub const UINT: u8 = 5;
    pub const LONG: u8 = 6;
    pub const WIDE: u8 = 7;
    pub const WORD_AT: u8 = 8;
    pub const ADDRESS: u8 = 9;
}

/// In place of a folder argument: names are relative to the working folder.
pub const CWD: u8 = 0xff;

const fn step(op: u8, arg: u8, extra: u8, field: Field) -> Step {
    Step { op, arg, extra, field: field as u8 }
}

/// The file or socket behind a descriptor argument.
pub const fn file(arg: u8) -> Step {
    step(op::FILE, arg, 0, Field::Path)
}

/// The file or socket behind the descriptor that the call returned.
pub const fn result_file() -> Step {
    step(op::RESULT_FILE, 0, 0, Field::Path)
}

/// A file name, and the folder (a descriptor argument or [`CWD`]) that it starts from.
pub const fn name(folder: u8, arg: u8) -> Step {
    step(op::NAME, arg, folder, Field::Name)
}

/// A signed 32-bit argument.
pub const fn int(arg: u8, field: Field) -> Step {
    step(op::INT, arg, 0, field)
}

/// An unsigned 32-bit argument.
pub const fn uint(arg: u8, field: Field) -> Step {
    step(op::UINT, arg, 0, field)
}

/// An argument as wide as a register.
pub const fn long(arg: u8, field: Field) -> Step {
    step(op::LONG, arg, 0, field)
}

/// A 64-bit argument, which a 32-bit caller spreads over two registers.
pub const fn wide(arg: u8, field: Field) -> Step {
    step(op::WIDE, arg, 0, field)
}

/// The 64-bit word at `offset` in the structure that an argument points to.
pub const fn word_at(arg: u8, offset: u8, field: Field) -> Step {
    step(op::WORD_AT, arg, offset, field)
}

/// A socket address whose length is the next argument.
pub const fn address(arg: u8) -> Step {
    step(op::ADDRESS, arg, 0, Field::Address)
}
