//! The private keys of auditors and readers, which are age's.

use alloc::collections::BTreeMap;
use core::cell::Cell;

use age::DecryptError;
use age::secrecy::ExposeSecret;
use age::x25519::Identity;
use age_core::format::{FILE_KEY_BYTES, FileKey, Stanza};
use winseal_format::prelude::*;
use winseal_format::secret::Wrapped;
use winseal_format::{Digest, sha256};

use crate::from_std::Read;

/// It opens one age file. That file's header commits to it, so no other key opens the file to other bytes.
pub type KeyOfFile = [u8; FILE_KEY_BYTES];

#[derive(Clone, Default)]
pub struct Identities {
    pub private_keys: Vec<Identity>,
    /// From a bundle, by the digest of the age file that each opens.
    pub file_keys: BTreeMap<Digest, KeyOfFile>,
}

impl Identities {
    /// As `age1...`.
    pub fn public_keys(&self) -> Vec<String> {
        self.private_keys.iter().map(|identity| identity.to_public().to_string()).collect()
    }

    /// `None` if the secret is for none of these keys, or is damaged.
    pub fn unwrap<S: Wrapped>(&self, wrapped: &[u8]) -> Option<S> {
        bytemuck::try_pod_read_unaligned(&self.decrypt(wrapped)?).ok()
    }

    pub fn decrypt(&self, file: &[u8]) -> Option<Vec<u8>> {
        self.open(file).map(|(_, plaintext)| plaintext)
    }

    pub fn key_of(&self, file: &[u8]) -> Option<KeyOfFile> {
        self.open(file).map(|(key, _)| key)
    }

    fn open(&self, file: &[u8]) -> Option<(KeyOfFile, Vec<u8>)> {
        let known = (!self.file_keys.is_empty()).then(|| self.file_keys.get(&sha256(file)).copied()).flatten();
        let (opener, mut plaintext) = (Opener { private_keys: &self.private_keys, key: Cell::new(known) }, Vec::new());
        let mut stream = age::Decryptor::new_buffered(file).ok()?.decrypt([&opener as _].into_iter()).ok()?;
        stream.read_to_end(&mut plaintext).ok()?;
        Some((opener.key.get()?, plaintext))
    }
}

/// Gives age the file's key: the one that is known, or else the one that a private key unwraps.
struct Opener<'a> {
    private_keys: &'a [Identity],
    key: Cell<Option<KeyOfFile>>,
}

impl age::Identity for Opener<'_> {
    fn unwrap_stanza(&self, stanza: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        self.unwrap_stanzas(core::slice::from_ref(stanza))
    }

    fn unwrap_stanzas(&self, stanzas: &[Stanza]) -> Option<Result<FileKey, DecryptError>> {
        if let Some(key) = self.key.get() {
            return Some(Ok(FileKey::new(Box::new(key))));
        }
        let unwrapped = self.private_keys.iter().find_map(|identity| identity.unwrap_stanzas(stanzas))?;
        Some(unwrapped.inspect(|key| self.key.set(Some(*key.expose_secret()))))
    }
}
