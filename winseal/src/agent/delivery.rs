//! How far the server has the log, for those who wait for that.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Delivery {
    /// The segments in which somebody may have a mark.
    segments: Mutex<Vec<Weak<Reach>>>,
    pub is_connected: AtomicBool,
    /// Whether newer segments are overtaking older ones.
    pub has_backlog: AtomicBool,
    pub advanced: Notify,
    /// For the shipper: somebody waits for the server's fsync.
    pub wants_sync: Notify,
}

/// How many bytes of one segment the server has.
#[derive(Default)]
pub struct Reach {
    pub segment: String,
    received: AtomicU64,
    durable: AtomicU64,
}

/// A place in the log.
#[derive(Clone)]
pub struct Mark {
    pub reach: Arc<Reach>,
    pub len: u64,
}

impl Delivery {
    pub fn track(&self, segment: &str) -> Arc<Reach> {
        let (reach, mut segments) =
            (Arc::new(Reach { segment: segment.to_owned(), ..Reach::default() }), self.segments());
        segments.retain(|reach| reach.strong_count() > 0);
        segments.push(Arc::downgrade(&reach));
        reach
    }

    pub fn advance(&self, segment: &str, len: u64, is_durable: bool) {
        if let Some(reach) = self.segments().iter().filter_map(Weak::upgrade).rfind(|reach| reach.segment == segment) {
            reach.received.fetch_max(len, SeqCst);
            reach.durable.fetch_max(if is_durable { len } else { 0 }, SeqCst);
        }
        self.advanced.notify_waiters();
    }

    pub async fn make_durable(&self, mark: &Mark) {
        self.wait_until(|| mark.unreceived_bytes() == 0).await;
        if !mark.is_durable() {
            self.wants_sync.notify_one();
        }
        self.wait_until(|| mark.is_durable()).await;
    }

    async fn wait_until(&self, holds: impl Fn() -> bool) {
        loop {
            let advanced = self.advanced.notified();
            if holds() {
                return;
            }
            advanced.await;
        }
    }

    fn segments(&self) -> MutexGuard<'_, Vec<Weak<Reach>>> {
        self.segments.lock().expect("no holder panics")
    }
}

impl Mark {
    pub fn is_durable(&self) -> bool {
        self.reach.durable.load(SeqCst) >= self.len
    }

    pub fn unreceived_bytes(&self) -> u64 {
        self.len.saturating_sub(self.reach.received.load(SeqCst))
    }
}
