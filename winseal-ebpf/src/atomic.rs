//! Words of map memory that other CPUs, or the agent, use at the same time.

use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::{atomic_cxchg, atomic_xadd, atomic_xchg};

#[derive(Clone, Copy)]
pub struct Word(*mut u64);

/// The [`Word`] at a field of a map value.
macro_rules! word {
    ($value:expr, $($field:tt)+) => {{
        let value = $value;
        // SAFETY: map values are aligned and outlive the program.
        unsafe { $crate::atomic::Word::new(&raw mut (*value).$($field)+) }
    }};
}
pub(crate) use word;

impl Word {
    /// # Safety
    /// `address` is an aligned word of a map value.
    #[inline(always)]
    pub unsafe fn new(address: *mut u64) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub fn get(self) -> u64 {
        // SAFETY: valid by `new`.
        unsafe { self.0.read_volatile() }
    }

    #[inline(always)]
    pub fn set(self, value: u64) {
        // SAFETY: valid by `new`.
        unsafe { self.0.write_volatile(value) }
    }

    /// Must be `SeqCst`: a relaxed add compiles to the instruction that fetches nothing.
    #[inline(always)]
    pub fn fetch_add(self, value: u64) -> u64 {
        // SAFETY: valid by `new`.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0, value) }
    }

    #[inline(always)]
    pub fn swap(self, value: u64) -> u64 {
        // SAFETY: valid by `new`.
        unsafe { atomic_xchg::<u64, { SeqCst }>(self.0, value) }
    }

    /// Stores `new` if the word holds `expected`, and says whether it did.
    #[inline(always)]
    pub fn replace(self, expected: u64, new: u64) -> bool {
        // SAFETY: valid by `new`.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0, expected, new).0 == expected }
    }
}
