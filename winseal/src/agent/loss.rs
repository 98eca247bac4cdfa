//! Turns the kernel's loss counters into notes.

use std::time::{Duration, Instant};

use winseal_common::maps::LossCause;

use crate::kernel::{self, Probes};
use crate::proto::note::Loss;

/// Under lasting overload, loss is sealed at this interval instead of at every wake-up.
const REARM_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct LossWatch {
    /// When the marker was collected, while it is not armed again.
    marker_collected: Option<Instant>,
    reported: [u64; LossCause::ALL.len()],
    reported_skips: u64,
}

impl LossWatch {
    /// The frame of the marker, if a probe has sealed it since it was armed.
    pub fn collect_marker(&mut self, probes: &Probes, now: Instant) -> Option<Vec<u8>> {
        probes.shared.take_loss_marker().inspect(|_| self.marker_collected = Some(now))
    }

    /// Whether a marker is waiting for its count.
    pub fn is_open(&self) -> bool {
        self.marker_collected.is_some()
    }

    /// Arms the marker again when it is time. The count must be sealed next.
    pub fn rearm(&mut self, probes: &Probes, now: Instant) -> bool {
        let is_due = self.marker_collected.take_if(|collected| now - *collected >= REARM_DELAY).is_some();
        if is_due {
            probes.shared.arm_loss_marker(true);
        }
        is_due
    }

    /// What was lost since the last call.
    pub fn take_count(&mut self, probes: &mut Probes) -> Result<Option<Loss>, kernel::Error> {
        let mut loss =
            Loss { skipped: advance(&mut self.reported_skips, probes.recursion_misses()?), ..Loss::default() };
        for (cause, reported) in LossCause::ALL.into_iter().zip(&mut self.reported) {
            let count = advance(reported, probes.shared.lost(cause));
            loss.lost.extend((count > 0).then(|| (cause.name().to_owned(), count)));
        }
        Ok((loss != Loss::default()).then_some(loss))
    }
}

/// A counter that went back was written to by somebody else. The marker still tells of the loss.
fn advance(reported: &mut u64, total: u64) -> u64 {
    total.saturating_sub(std::mem::replace(reported, total))
}
