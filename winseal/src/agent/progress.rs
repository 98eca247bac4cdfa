//! Tracks how far the records that came out of the kernel are complete.

use winseal_common::maps::KEY_SLOTS;

/// No record is further ahead than there are keys, so a ring of one bit a key is enough.
pub struct Progress {
    arrived: Vec<u64>,
    complete_below: u64,
}

impl Progress {
    pub fn new() -> Self {
        Self { arrived: vec![0; KEY_SLOTS / 64], complete_below: 0 }
    }

    #[inline]
    pub fn insert(&mut self, seq: u64) {
        self.arrived[word_of(seq)] |= 1 << (seq % 64);
    }

    /// Every number below this has arrived.
    pub fn complete_below(&mut self) -> u64 {
        loop {
            let word = &mut self.arrived[word_of(self.complete_below)];
            self.complete_below = self.complete_below / 64 * 64 + u64::from(word.trailing_ones());
            if *word != u64::MAX {
                return self.complete_below;
            }
            *word = 0;
        }
    }
}

fn word_of(seq: u64) -> usize {
    (seq % KEY_SLOTS as u64 / 64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_late_record_holds_progress_back_on_every_lap() {
        let mut progress = Progress::new();
        for late in (0..3 * KEY_SLOTS as u64).step_by(100_003) {
            (late + 1..late + 100_003).for_each(|seq| progress.insert(seq));
            assert_eq!(progress.complete_below(), late);
            progress.insert(late);
            assert_eq!(progress.complete_below(), late + 100_003);
        }
    }
}
