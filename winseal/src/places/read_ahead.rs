//! Asks for files before they are needed, so that many share one round trip.

use std::collections::VecDeque;

use winseal_verify::source::Stretch;

use crate::places::tree::{Pending, Tree};

const MOST_READS: usize = 1024;
/// One read may be larger.
const MOST_BYTES: usize = 48 << 20;

#[derive(Default)]
pub struct ReadAhead {
    /// In the order in which they will be needed. The first ones have been asked for.
    expected: VecDeque<Stretch>,
    started: VecDeque<Pending>,
    started_bytes: usize,
}

impl ReadAhead {
    pub fn start(expected: VecDeque<Stretch>, tree: &dyn Tree) -> Self {
        let mut ahead = Self { expected, ..Self::default() };
        ahead.fill(tree);
        ahead
    }

    /// Those that were expected before it are given up.
    pub fn take(&mut self, stretch: &Stretch, tree: &dyn Tree) -> Pending {
        let mut started = None;
        for passed in self.expected.drain(..self.expected.iter().position(|it| it == stretch).map_or(0, |at| at + 1)) {
            started = self.started.pop_front();
            self.started_bytes -= if started.is_some() { passed.most } else { 0 };
        }
        let pending = started.unwrap_or_else(|| tree.start_read(stretch));
        self.fill(tree);
        pending
    }

    fn fill(&mut self, tree: &dyn Tree) {
        for next in self.expected.iter().take(MOST_READS).skip(self.started.len()) {
            if !self.started.is_empty() && self.started_bytes + next.most > MOST_BYTES {
                break;
            }
            self.started_bytes += next.most;
            self.started.push_back(tree.start_read(next));
        }
    }
}
