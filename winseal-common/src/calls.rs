//! The one table of recorded syscalls, read by the loader, the decoder and the docs.

use crate::fields::Field::{Flags, Mode, Offset, Resolve};
use crate::plan::traits::{CRITICAL, FAILURES_ONLY, TRANSFER};
use crate::plan::{CWD, Step, address, file, long, name, result_file, uint, wide, word_at};

/// A recorded syscall.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Its [`Header::kind`](crate::record::Header::kind): part of the stored format.
    pub kind: u16,
    pub name: &'static str,
    pub class: Class,
    /// Bits from [`crate::plan::traits`].
    pub traits: u16,
    pub steps: &'static [Step],
}

/// A family of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Process,
    Open,
    Read,
    Write,
    Network,
}

pub const FIRST_KIND: u16 = 256;

/// The call that a record's kind stands for.
pub fn by_kind(kind: u16) -> Option<&'static Call> {
    CALLS.get(usize::from(kind.checked_sub(FIRST_KIND)?))
}

macro_rules! calls {
    ($($kind:literal $name:ident $class:ident $(+ $traits:ident)* [$($step:expr),*];)*) => {
        /// Kinds are consecutive, so new calls go at the end.
        pub const CALLS: &[Call] = &[$(Call {
            kind: $kind,
            name: stringify!($name),
            class: Class::$class,
            traits: 0 $(| $traits)*,
            steps: &[$($step),*],
        },)*];
    };
}

calls! {
    256 read Read + TRANSFER [];
    257 readv Read + TRANSFER [];
    258 pread64 Read + TRANSFER [wide(3, Offset)];
    259 preadv Read + TRANSFER [wide(3, Offset)];
    260 preadv2 Read + TRANSFER [wide(3, Offset)];
    261 write Write + TRANSFER [];
    262 writev Write + TRANSFER [];
    263 pwrite64 Write + TRANSFER [wide(3, Offset)];
    264 pwritev Write + TRANSFER [wide(3, Offset)];
    265 pwritev2 Write + TRANSFER [wide(3, Offset)];

    266 open Open [uint(1, Flags), uint(2, Mode), name(CWD, 0), result_file()];
    267 openat Open [uint(2, Flags), uint(3, Mode), name(0, 1), result_file()];
    268 openat2 Open [word_at(2, 0, Flags), word_at(2, 8, Mode), word_at(2, 16, Resolve), name(0, 1), result_file()];
    269 creat Open [uint(1, Mode), name(CWD, 0), result_file()];
    270 open_by_handle_at Open [uint(2, Flags), result_file()];

    271 execve Process + CRITICAL + FAILURES_ONLY [name(CWD, 0)];
    272 execveat Process + CRITICAL + FAILURES_ONLY [uint(4, Flags), name(0, 1)];
    273 fork Process + FAILURES_ONLY [];
    274 vfork Process + FAILURES_ONLY [];
    275 clone Process + FAILURES_ONLY [long(0, Flags)];
    276 clone3 Process + FAILURES_ONLY [word_at(0, 0, Flags)];
    277 exit Process + FAILURES_ONLY [];
    278 exit_group Process + FAILURES_ONLY [];

    279 connect Network [address(1), file(0)];
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_call_is_found_by_its_kind_and_fits_a_plan() {
        for call in CALLS {
            assert_eq!(by_kind(call.kind).map(|found| found.name), Some(call.name));
            assert!(call.steps.len() <= crate::plan::MAX_STEPS, "{}", call.name);
        }
    }
}
