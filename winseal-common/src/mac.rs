//! The one-time polynomial Carter-Wegman MAC over GF(2^61 - 1).

/// The field's order.
pub const P: u64 = (1 << 61) - 1;

/// A limb is 56 bits, so that no two limbs are equal mod [`P`].
pub const LIMB_BYTES: usize = 7;

/// Computes the tag of a `len`-byte record under the one-time key (`x`, `pad`).
///
/// `word_at(offset)` gives the little-endian word at a byte offset of the record. It may run past
/// the end: those bits are ignored. Only the low 61 bits of `x` and `pad` count. `pad` is fetched
/// last so that the probe need not hold it during the loop.
#[inline(always)]
pub fn tag(x: u64, pad: impl FnOnce() -> u64, len: usize, word_at: impl Fn(usize) -> u64) -> u64 {
    let sum = absorb(0, x, LIMB_BYTES, LIMB_BYTES, |_| len as u64);
    finish(absorb(sum, x, len, len, word_at), pad())
}

/// One stretch of [`tag`]'s polynomial: `len` bytes, which must be whole limbs unless they are the last.
///
/// The probe takes a long record in stretches of a constant `most`, to spare the kernel's verifier.
#[inline(always)]
pub fn absorb(mut sum: u64, x: u64, len: usize, most: usize, word_at: impl Fn(usize) -> u64) -> u64 {
    let (x, whole) = (x & P, len / LIMB_BYTES * LIMB_BYTES);
    let mut offset = 0;
    while offset < whole && offset < most {
        sum = multiply(sum + low_bytes(word_at(offset), LIMB_BYTES), x);
        offset += LIMB_BYTES;
    }
    if whole < len { multiply(sum + low_bytes(word_at(whole), len - whole), x) } else { sum }
}

/// The last step of [`tag`].
#[inline(always)]
pub fn finish(sum: u64, pad: u64) -> u64 {
    let sum = fold(sum + (pad & P));
    // Subtracts P without a branch on secret data.
    (sum + ((sum + 1) >> 61)) & P
}

#[inline(always)]
fn low_bytes(word: u64, count: usize) -> u64 {
    let unused = 64 - 8 * count;
    word << unused >> unused
}

/// Returns a value below 2^61 + 8 that equals `value` mod [`P`].
#[inline(always)]
fn fold(value: u64) -> u64 {
    (value & P) + (value >> 61)
}

/// Multiplies `a` < 2^62 by `x` < 2^61, partly reduced.
#[inline(always)]
fn multiply(a: u64, x: u64) -> u64 {
    if cfg!(target_arch = "bpf") {
        multiply_by_halves(a, x)
    } else {
        let product = u128::from(a) * u128::from(x);
        fold((product as u64 & P) + (product >> 61) as u64)
    }
}

/// eBPF has no 128-bit product.
#[inline(always)]
fn multiply_by_halves(a: u64, x: u64) -> u64 {
    let (a_high, a_low) = (a >> 32, a & 0xffff_ffff);
    let (x_high, x_low) = (x >> 32, x & 0xffff_ffff);
    let middle = a_high * x_low + a_low * x_high;
    // 2^61 is 1 mod P, so 2^64 is 8 and the middle product wraps around at bit 29.
    fold(((a_high * x_high) << 3) + (middle >> 29) + (middle << 35 >> 3) + fold(a_low * x_low))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_multiplications_are_right_at_the_extremes() {
        let edges = [0, 1, 7, 0xffff_ffff, 1 << 32, 1 << 56, 1 << 60, P - 1, P];
        for x in edges {
            for a in edges.into_iter().chain([P + 8, (1 << 62) - 1]) {
                let expected = (u128::from(a) * u128::from(x) % u128::from(P)) as u64;
                for product in [multiply(a, x), multiply_by_halves(a, x)] {
                    assert_eq!(product % P, expected, "{a} * {x}");
                    assert!(product < P + 9);
                }
            }
        }
    }

    #[test]
    fn tags_are_fully_reduced() {
        // With x = 1 the tag is the length plus the limbs plus the pad.
        for (pad, expected) in [(P - 2, P - 1), (P - 1, 0), (P, 1)] {
            assert_eq!(tag(1, || pad, 1, |_| 0), expected);
        }
    }

    #[test]
    fn a_trailing_zero_changes_the_tag() {
        assert_ne!(tag(5, || 9, 3, |_| 1), tag(5, || 9, 4, |_| 1));
    }
}
