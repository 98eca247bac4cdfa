//! The threads that serve connections, one for each CPU.
//!
//! A connection stays on its thread. With work stealing, each small append would wake a second one.

use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};

use crate::kernel::scheduling::{has_default_policy, make_prompt};

/// Syncs that wait together share one commit of the file system's journal.
const SYNC_THREADS: usize = 128;

pub struct Workers(Vec<Arc<Handle>>);

impl Workers {
    /// The threads last as long as the process.
    pub fn start() -> io::Result<Self> {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let start = |_| {
            let sync_threads = SYNC_THREADS.div_ceil(count).max(8);
            let runtime = Builder::new_current_thread().max_blocking_threads(sync_threads).enable_all().build()?;
            let handle = Arc::new(runtime.handle().clone());
            std::thread::Builder::new().name("connections".into()).spawn(move || {
                if has_default_policy() {
                    make_prompt().ok();
                }
                runtime.block_on(std::future::pending::<()>());
            })?;
            Ok(handle)
        };
        (0..count).map(start).collect::<Result<_, _>>().map(Self)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The worker counts as having one more connection until the result is dropped.
    pub fn least_busy(&self) -> Arc<Handle> {
        self.0.iter().min_by_key(|worker| Arc::strong_count(worker)).expect("there is a CPU").clone()
    }
}
