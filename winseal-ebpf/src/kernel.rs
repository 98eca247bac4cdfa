//! Reading the memory of the kernel and of the calling process.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helpers;
use winseal_common::maps::RDONLY_CAST_PLACEHOLDER;
use winseal_common::offsets::{ABSENT, LOAD_PLACEHOLDER, MEMBER_COUNT, Member};

use crate::maps::setting;

#[unsafe(no_mangle)]
static OFFSETS: [u32; MEMBER_COUNT] = [0; MEMBER_COUNT];

#[inline(always)]
pub fn offset(member: Member) -> u64 {
    // SAFETY: a plain static. The read is volatile because the loader replaces its value.
    u64::from(unsafe { (&raw const OFFSETS[member as usize]).read_volatile() })
}

#[inline(always)]
pub fn has(member: Member) -> bool {
    offset(member) != u64::from(ABSENT)
}

/// A type for which any bytes are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A kernel structure. Reading through a bad pointer gives zeros.
pub trait Structure: Copy {
    fn get<T: Plain>(self, member: Member) -> T;

    fn follow(self, member: Member) -> Self;

    /// As a plain number, which may be computed with and passed to a global function.
    fn address(self) -> u64;

    #[inline(always)]
    fn is_null(self) -> bool {
        self.address() == 0
    }
}

/// A pointer whose type the verifier knows, so that reading a member is a plain load.
#[derive(Clone, Copy)]
pub struct Typed(pub *const u8);

impl Typed {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helpers::bpf_get_current_task_btf() }.cast())
    }

    /// Gives an address the type with this BTF id. Only for kernels with `bpf_rdonly_cast`.
    #[inline(always)]
    pub fn cast(address: u64, type_id: u32) -> Self {
        type Cast = extern "C" fn(u64, u64) -> *const u8;
        // SAFETY: on BPF, calling a small constant address calls the helper of that number.
        let cast = unsafe { core::mem::transmute::<usize, Cast>(RDONLY_CAST_PLACEHOLDER as usize) };
        Self(cast(address, type_id.into()))
    }

    /// The 8 bytes after a member's first 8.
    #[inline(always)]
    pub fn second_word(self, member: Member) -> u64 {
        self.load(2 * member as usize + 1)
    }

    #[inline(always)]
    fn load<T: Plain>(self, placeholder: usize) -> T {
        let address = self.0.wrapping_add(usize::from(LOAD_PLACEHOLDER) + placeholder);
        // SAFETY: the verifier checks the access against the type, and makes a fault read zero. It
        // would refuse the program if the compiler had put the placeholder anywhere but in the load.
        unsafe { address.cast::<T>().read_volatile() }
    }
}

impl Structure for Typed {
    #[inline(always)]
    fn get<T: Plain>(self, member: Member) -> T {
        self.load(2 * member as usize)
    }

    #[inline(always)]
    fn follow(self, member: Member) -> Self {
        Self(self.get::<u64>(member) as *const u8)
    }

    #[inline(always)]
    fn address(self) -> u64 {
        forget(self.0 as u64)
    }
}

/// A kernel address that is only a number to the verifier. Before Linux 6.2 each read calls a helper.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Untyped(pub u64);

impl Untyped {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helpers::bpf_get_current_task() })
    }

    /// The address of a member.
    #[inline(always)]
    pub fn at(self, member: Member) -> Self {
        Self(self.0 + offset(member))
    }

    /// The address of one of up to eight members that follow each other in [`Member`].
    #[inline(always)]
    pub fn nth(self, first: Member, position: u32) -> Self {
        let entry = (&raw const OFFSETS[first as usize]).wrapping_add(bounded::<7>(position as usize));
        // SAFETY: more than eight offsets follow those of the registers, which is what this is for.
        Self(self.0 + u64::from(unsafe { entry.read_volatile() }))
    }

    #[inline(always)]
    pub fn read<T: Plain>(self) -> T {
        let word_type_id = setting!(word_type_id);
        if size_of::<T>() <= 8 && size_of::<T>() == align_of::<T>() && word_type_id != 0 {
            // SAFETY: the verifier makes a fault read zero.
            return unsafe { Typed::cast(self.0, word_type_id).0.cast::<T>().read_volatile() };
        }
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills the whole value, with zeros if the address is bad.
        unsafe {
            helpers::bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, self.0 as *const c_void);
            value.assume_init()
        }
    }
}

impl Structure for Untyped {
    #[inline(always)]
    fn get<T: Plain>(self, member: Member) -> T {
        self.at(member).read()
    }

    #[inline(always)]
    fn follow(self, member: Member) -> Self {
        Self(self.get(member))
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0
    }
}

/// Reads a value from the calling process.
#[inline(always)]
pub fn read_user<T: Plain>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills the whole value, with zeros if the address is bad.
    unsafe {
        let status =
            helpers::bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as *const c_void);
        (status == 0).then(|| value.assume_init())
    }
}

/// `CLOCK_BOOTTIME` in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_ktime_get_boot_ns() }
}

/// `value & MASK`, hidden from the optimiser, which would drop a bound that it can prove and the
/// verifier cannot.
#[inline(always)]
pub fn bounded<const MASK: usize>(mut value: usize) -> usize {
    // SAFETY: touches only its operand.
    unsafe { core::arch::asm!("{0} &= {1}", inout(reg) value, const MASK, options(pure, nomem, nostack)) };
    value
}

/// `0..count`, with the counter hidden from the optimiser so that the loop stays as it is written.
///
/// The verifier analyses a function again for each place that calls it, so unrolled loops of calls
/// multiply its work. And before Linux 6.8 it cannot bound a loop that was made to count down.
#[inline(always)]
pub fn rolled(count: usize) -> impl Iterator<Item = u32> {
    let mut next = 0usize;
    core::iter::from_fn(move || {
        let position = next;
        // SAFETY: touches only its operand.
        unsafe { core::arch::asm!("{0} += 1", inout(reg) next, options(pure, nomem, nostack)) };
        (position < count).then_some(position as u32)
    })
}

/// The same value, of which the verifier then knows neither the type nor the range.
#[inline(always)]
pub fn forget(mut value: u64) -> u64 {
    // SAFETY: touches only its operand, and on a little-endian machine does not change it.
    unsafe { core::arch::asm!("{0} = le64 {0}", inout(reg) value, options(pure, nomem, nostack)) };
    value
}
