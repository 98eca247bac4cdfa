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

/// Multiplies by `x` < 2^61, reducing only so far that a limb can be added and the sum multiplied again.
#[inline(always)]
fn multiply(a: u64, x: u64) -> u64 {
    if cfg!(target_arch = "bpf") {
        multiply_by_halves(a, x)
    } else {
        // Shifted so that the product splits at its bit 61 into two registers.
        let product = u128::from(a) * u128::from(x << 3);
        fold((product as u64 >> 3) + (product >> 64) as u64)
    }
}

/// eBPF has no 128-bit product. All that depends on `x` alone is computed once for a record.
#[inline(always)]
fn multiply_by_halves(a: u64, x: u64) -> u64 {
    // 2^61 is 1 mod P, so multiplying by a power of two rotates 61 bits.
    let shifted_x = x << 32 & P | x >> 29;
    let (a_high, a_low) = (a >> 32, a & 0xffff_ffff);
    let low = a_high * (shifted_x & 0x3fff_ffff) + a_low * (x & 0x3fff_ffff);
    let high = a_high * (shifted_x >> 30) + a_low * (x >> 30);
    // `low` is below 2^63, and `high` counts units of 2^30.
    low + (high >> 31) + ((high & 0x7fff_ffff) << 30)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_multiplications_are_right_at_the_extremes() {
        let edges = [0, 1, 7, 0xffff_ffff, 1 << 32, 1 << 56, 1 << 60, P - 1, P];
        for x in edges {
            for a in edges.into_iter().chain([P + 8, (1 << 62) - 1, 1 << 63, u64::MAX]) {
                let expected = (u128::from(a) * u128::from(x) % u128::from(P)) as u64;
                assert_eq!(multiply_by_halves(a, x) % P, expected, "{a} * {x}");
                assert!(multiply_by_halves(a, x).checked_add(P).is_some());
                if a < 1 << 62 {
                    assert_eq!(multiply(a, x) % P, expected, "{a} * {x}");
                    assert!(multiply(a, x) < P + 9);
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
