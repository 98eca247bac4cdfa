//! The keys of auditors and readers, which are age's, and the secrets wrapped to them.

#![expect(deprecated, reason = "X25519 is the one kind of key that the age of stable distributions reads and writes")]

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use age::secrecy::ExposeSecret;
use age::x25519::Identity;
use winseal_format::secret::Wrapped;
use winseal_verify::identities::Identities;
use zeroize::Zeroizing;

use crate::files::{Error, create_private, text_file};

/// Each one adds about 100 bytes and 70 µs to every epoch.
pub const MAX_RECIPIENTS: usize = 64;

const PRIVATE_PREFIX: &str = "AGE-SECRET-KEY-";

/// The public key of an auditor or a reader.
#[derive(Clone)]
pub struct Recipient(age::x25519::Recipient);

impl fmt::Display for Recipient {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(output)
    }
}

/// Parses a public key. The error never repeats the text, which may be a private key.
pub fn parse_recipient(text: &str) -> Result<Recipient, &'static str> {
    let text = text.trim();
    text.parse().map(Recipient).map_err(|_| {
        if text.to_ascii_uppercase().contains(PRIVATE_PREFIX) {
            "this is a private key, which must stay off the recorded host; give its public key (age1...)"
        } else if Path::new(text).is_file() {
            "this is a file; give the public key itself (age1...), which `winseal keygen` printed"
        } else {
            "this is not an age X25519 public key; give the age1... that `winseal keygen` printed"
        }
    })
}

/// Writes a new identity in `age-keygen`'s format, and returns its public key.
pub fn generate(path: &Path) -> Result<Recipient, Error> {
    let identity = Identity::generate();
    let (public, created) = (identity.to_public(), jiff::Timestamp::now());
    let text = Zeroizing::new(format!(
        "# created: {created:.0}\n# public key: {public}\n{}\n",
        identity.to_string().expose_secret()
    ));
    create_private(path, text.as_bytes())?;
    Ok(Recipient(public))
}

/// Encrypts a secret as an age file. Call it within `with_secrets`: age leaves copies about.
pub fn wrap(secret: &impl Wrapped, recipients: &[Recipient]) -> Vec<u8> {
    encrypt(bytemuck::bytes_of(secret), recipients)
}

pub fn encrypt(plaintext: &[u8], recipients: &[Recipient]) -> Vec<u8> {
    let encryptor = age::Encryptor::with_recipients(recipients.iter().map(|recipient| &recipient.0 as _));
    let mut wrapped = Vec::new();
    let stream = encryptor.expect("there is at least one X25519 recipient").wrap_output(&mut wrapped);
    stream
        .and_then(|mut stream| stream.write_all(plaintext).and_then(|()| stream.finish()))
        .expect("writing to memory cannot fail");
    wrapped
}

pub fn read_identities(paths: &[PathBuf]) -> Result<Identities, Error> {
    let mut identities = Vec::new();
    for path in paths {
        let known = identities.len();
        for (line, entry) in text_file::entries(&text_file::read(path)?) {
            let entry = text_file::without_comment(entry);
            identities.push(entry.parse().map_err(|_| Error::invalid_line(path, line, why_not_an_identity(entry)))?);
        }
        if identities.len() == known {
            return Err(Error::invalid(path, "it holds no key; give the file that `winseal keygen --out` wrote"));
        }
    }
    Ok(Identities { private_keys: identities, ..Identities::default() })
}

/// The public keys of a file of private ones.
pub fn recipients_of(path: &Path) -> Result<Vec<Recipient>, Error> {
    Ok(read_identities(&[path.to_owned()])?.private_keys.iter().map(Identity::to_public).map(Recipient).collect())
}

fn why_not_an_identity(entry: &str) -> &'static str {
    if entry.starts_with("age1") {
        "this is a public key; give the file with the private key, which `winseal keygen --out` wrote"
    } else if entry.starts_with("age-encryption.org") || entry.contains("BEGIN AGE ENCRYPTED") {
        "the key is protected by a passphrase; pass it as --key <(age --decrypt FILE)"
    } else if entry.starts_with(PRIVATE_PREFIX) {
        "this private key is mistyped, cut short or not an X25519 key; copy the file again"
    } else {
        "this is not an age private key (AGE-SECRET-KEY-1...); give the file that `winseal keygen --out` wrote"
    }
}
