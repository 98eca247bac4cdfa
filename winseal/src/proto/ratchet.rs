//! The keys that come from a run's secret: one for each announcement, and the link key.

use ring::{hkdf, hmac};
use zeroize::Zeroize;

use crate::proto::Digest;

pub type Secret = [u8; 32];

/// A lane has at most 2^40 epochs.
pub const TREE_DEPTH: usize = 40;

/// A run's secret, bound to its opening so that it serves no other.
pub struct RunKey(Secret);

impl RunKey {
    pub fn new(run_secret: &Secret, opening: &Digest) -> Self {
        // HKDF-Extract, with the opening's digest as salt.
        Self(authenticate(opening, &[run_secret]))
    }

    /// Vouches for the next run's opening, and for `head` until then.
    pub fn link_key(&self) -> Secret {
        derive(&self.0, &[b"winseal link"])
    }

    /// The key that vouches for one announcement, as a verifier finds it.
    pub fn announcement_key(&self, lane: u8, epoch: u64) -> Secret {
        (0..TREE_DEPTH).rev().fold(self.lane_root(lane), |node, bit| child(&node, (epoch >> bit) as u8 & 1))
    }

    fn lane_root(&self, lane: u8) -> Secret {
        derive(&self.0, &[b"winseal lane", &[lane]])
    }
}

impl Drop for RunKey {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

/// Gives a lane's announcement keys in order, and keeps nothing that leads to an earlier one.
///
/// The keys are the leaves of a binary tree, so a verifier reaches any of them in 40 steps. A plain
/// chain would let one forged epoch number cost it hours.
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct AnnouncementRatchet {
    /// At each height, the root of the subtree that comes next, if it is yet to be entered.
    ahead: [Secret; TREE_DEPTH + 1],
    next_epoch: u64,
}

impl AnnouncementRatchet {
    /// Works in place, since the ratchet lives in locked memory.
    pub fn start(&mut self, run: &RunKey, lane: u8) {
        self.ahead[TREE_DEPTH] = run.lane_root(lane);
        self.next_epoch = 0;
    }

    /// The next epoch and its key.
    pub fn advance(&mut self) -> (u64, Secret) {
        let epoch = self.next_epoch;
        assert!(epoch < 1 << TREE_DEPTH, "a run cannot last this long");
        self.next_epoch += 1;
        let top = (epoch.trailing_zeros() as usize).min(TREE_DEPTH);
        let mut node = self.ahead[top];
        self.ahead[top].zeroize();
        for height in (0..top).rev() {
            self.ahead[height] = child(&node, 1);
            node = child(&node, 0);
        }
        (epoch, node)
    }
}

fn child(node: &Secret, side: u8) -> Secret {
    derive(node, &[b"winseal tree", &[side]])
}

fn derive(key: &Secret, info: &[&[u8]]) -> Secret {
    let mut derived = Secret::default();
    expand(key, info, &mut derived);
    derived
}

/// HKDF-Expand with SHA-256.
pub fn expand(key: &Secret, info: &[&[u8]], output: &mut [u8]) {
    struct Length(usize);
    impl hkdf::KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }
    let key = hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, key);
    key.expand(info, Length(output.len())).and_then(|keys| keys.fill(output)).expect("the output is short");
}

/// HMAC-SHA-256 of the parts joined.
pub fn authenticate(key: &Secret, parts: &[&[u8]]) -> Digest {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    parts.iter().for_each(|part| context.update(part));
    context.sign().as_ref().try_into().expect("HMAC-SHA-256 gives 32 bytes")
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn the_ratchet_agrees_with_the_verifier_and_keeps_no_way_back() {
        let run = RunKey::new(&[1; 32], &[2; 32]);
        let mut ratchet = AnnouncementRatchet::zeroed();
        ratchet.start(&run, 3);
        for expected in 0..70 {
            let (epoch, key) = ratchet.advance();
            assert_eq!((epoch, key), (expected, run.announcement_key(3, expected)));
            assert_ne!(key, run.announcement_key(4, epoch));

            let mut ancestor = run.lane_root(3);
            for bit in (0..TREE_DEPTH).rev() {
                assert!(!ratchet.ahead.contains(&ancestor));
                ancestor = child(&ancestor, (epoch >> bit) as u8 & 1);
            }
            assert!(!ratchet.ahead.contains(&key));
        }
    }
}
