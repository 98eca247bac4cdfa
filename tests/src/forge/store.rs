//! Fills a store through the server's own code, with no connection.

use std::path::Path;
use std::sync::Arc;

use winseal::files::age_keys::{Recipient, wrap};
use winseal::kernel::secret::random;
use winseal::server::store::node_folder::NodeFolder;
use winseal::server::store::root::{Quotas, Store};
use winseal::ssh::manifest_key::signer_for;
use winseal_format::secret::SegmentKey;
use winseal_format::sha256;

use crate::forge::Run;

pub struct MadeStore {
    store: Arc<Store>,
    auditor: Recipient,
}

impl MadeStore {
    pub fn open(path: &Path, host_key: &Path, auditor: &Recipient) -> Self {
        let store = Store::open(path, signer_for(host_key).unwrap(), Quotas::default()).unwrap();
        store.introduce_signer().unwrap();
        Self { store, auditor: auditor.clone() }
    }

    /// In one connection. A segment without an end mark stays unfinished.
    pub fn send(&self, runs: &[&Run]) {
        let node = self.connect(&runs[0].opening.host);
        for (run, segment) in runs.iter().flat_map(|run| run.segments.iter().map(move |segment| (run, segment))) {
            let key = SegmentKey(random());
            let header = segment.header(&run.opening, wrap(&key, std::slice::from_ref(&self.auditor)));
            put(&node, &header.file_name(), &segment.encode(&header, &key), segment.is_ended);
        }
        node.disconnect("the agent hung up").unwrap();
    }

    /// As an intruder on that host could.
    pub fn send_file(&self, host: &str, name: &str, bytes: &[u8]) {
        put(&self.connect(host), name, bytes, true);
    }

    fn connect(&self, host: &str) -> NodeFolder {
        NodeFolder::connect(self.store.clone(), host, &sha256(host.as_bytes()), "", "").unwrap()
    }
}

fn put(node: &NodeFolder, name: &str, bytes: &[u8], is_whole: bool) {
    let (stored, _) = node.open(name).unwrap();
    node.append(&stored, bytes).unwrap();
    node.sync([(&stored, is_whole)].into_iter()).unwrap();
}
