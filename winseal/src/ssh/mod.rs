//! SSH, with OpenSSH's file formats. The rest of winseal sees only a stream of bytes.

mod authorized_keys;
mod certificate;
pub mod client;
pub mod keys;
pub mod known_hosts;
pub mod manifest_key;
pub mod proxy;
mod remote;
pub mod server;
mod socket;

pub use remote::Remote;

/// AES-GCM first: with hardware support it costs a fraction of ChaCha20-Poly1305.
fn preferred() -> russh::Preferred {
    use russh::cipher::{AES_128_GCM, AES_256_CTR, AES_256_GCM, CHACHA20_POLY1305};
    russh::Preferred {
        cipher: vec![AES_256_GCM, AES_128_GCM, CHACHA20_POLY1305, AES_256_CTR].into(),
        ..russh::Preferred::default()
    }
}
