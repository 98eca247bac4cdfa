//! OpenSSH's certificates.

use std::path::Path;

use russh::keys::{Certificate, PrivateKey};

use crate::files::{Error, text_file};

pub fn read(path: &Path, key: &PrivateKey) -> Result<Certificate, Error> {
    let text = text_file::read(path)?;
    let line = text_file::entries(&text).next().map_or("", |(_, line)| line);
    let words: Vec<&str> = line.split_whitespace().take(2).collect();
    let certificate = Certificate::from_openssh(&words.join(" ")).map_err(|_| {
        Error::invalid(path, "this is not an SSH certificate; give the -cert.pub file that `ssh-keygen -s` wrote")
    })?;
    match certificate.public_key() == key.public_key().key_data() {
        true => Ok(certificate),
        false => Err(Error::invalid(path, "it certifies another key than the private one that was given")),
    }
}
