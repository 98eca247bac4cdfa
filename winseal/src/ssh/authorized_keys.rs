//! OpenSSH's authorized_keys, as far as it applies to a server that only takes logs and sends them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use russh::keys::ssh_key::Fingerprint;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey};

use crate::files::{Error, now, text_file};
use crate::ssh::keys::parse_public;
use crate::wire::message::REMOTE_COMMAND;
use crate::wire::reading::READING_COMMAND;

/// Options about what a session may do. This server allows none of it anyway.
const HARMLESS_OPTIONS: [&str; 14] = [
    "restrict",
    "command",
    "environment",
    "permitopen",
    "permitlisten",
    "tunnel",
    "pty",
    "no-pty",
    "no-user-rc",
    "no-agent-forwarding",
    "no-port-forwarding",
    "no-x11-forwarding",
    "agent-forwarding",
    "port-forwarding",
];

/// The keys in the file as it is now, so that adding or revoking one needs no restart.
pub struct AuthorizedKeys {
    path: PathBuf,
    /// What its keys may run.
    command: &'static str,
    loaded: Mutex<Loaded>,
}

/// What a client has proven that it holds.
#[derive(Clone)]
pub struct Credential {
    pub key: PublicKey,
    pub certificate: Option<Box<Certificate>>,
}

#[derive(Default)]
struct Loaded {
    version: Option<(SystemTime, u64)>,
    keys: BTreeSet<Fingerprint>,
    /// Each with the principals that it may certify.
    authorities: Vec<(Fingerprint, Vec<String>)>,
    revoked: BTreeSet<Fingerprint>,
}

impl AuthorizedKeys {
    /// At start a line that cannot be used is an error. Later it is skipped, so that one slip in an
    /// edit does not lock out a fleet.
    pub fn open(path: &Path, command: &'static str) -> Result<Self, Error> {
        let (loaded, problems) = read(path, command)?;
        if let Some(problem) = problems.into_iter().next() {
            return Err(problem);
        }
        if loaded.is_empty() {
            tracing::warn!("{} lists no key yet, so it lets nobody connect", path.display());
        }
        Ok(Self { path: path.to_owned(), command, loaded: Mutex::default() })
    }

    pub fn allows(&self, Credential { key, certificate }: &Credential) -> bool {
        let (loaded, key) = (self.current(), key.fingerprint(HashAlg::Sha256));
        let is_certified = |certificate: &Certificate| {
            let is_ours = |(name, value): (&String, &String)| name == "force-command" && value.contains(self.command);
            loaded.vouches_for(certificate) && certificate.critical_options().iter().all(is_ours)
        };
        !loaded.revoked.contains(&key) && certificate.as_deref().map_or(loaded.keys.contains(&key), is_certified)
    }

    pub fn has_authority(&self) -> bool {
        !self.current().authorities.is_empty()
    }

    fn current(&self) -> MutexGuard<'_, Loaded> {
        let mut loaded = self.loaded.lock().expect("no holder panics");
        let version = self.path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok();
        if version != loaded.version {
            let (new, problems) =
                read(&self.path, self.command).unwrap_or_else(|error| (Loaded::default(), vec![error]));
            problems.iter().for_each(|problem| tracing::error!("{problem}"));
            // A file that could not be read is tried again.
            *loaded = Loaded { version: version.filter(|_| !new.is_empty() || problems.is_empty()), ..new };
        }
        loaded
    }
}

impl Credential {
    /// Its signature was checked when it came, and is not checked again every few seconds.
    pub fn certified(certificate: &Certificate) -> Option<Self> {
        let is_sha1 = certificate.signature().algorithm() == Algorithm::Rsa { hash: None };
        (certificate.cert_type().is_user() && !is_sha1 && certificate.verify_signature().is_ok()).then(|| Self {
            key: certificate.public_key().clone().into(),
            certificate: Some(certificate.clone().into()),
        })
    }
}

impl Loaded {
    fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.authorities.is_empty()
    }

    fn vouches_for(&self, certificate: &Certificate) -> bool {
        let (signer, named) =
            (certificate.signature_key().fingerprint(HashAlg::Sha256), certificate.valid_principals());
        let is_named = |allowed: &[String]| named.iter().any(|principal| allowed.contains(principal));
        (certificate.valid_after()..certificate.valid_before()).contains(&(now() as u64 / 1_000_000_000))
            && !self.revoked.contains(&signer)
            && self.authorities.iter().any(|(authority, allowed)| *authority == signer && is_named(allowed))
    }

    fn add(&mut self, entry: &str, command: &str) -> Result<(), String> {
        let (options, rest) = if parse_public(entry).is_some() { (Vec::new(), entry) } else { split_options(entry) };
        let key = parse_public(rest).ok_or("this is not an SSH public key; paste the one line of the .pub file")?;
        let (key, mut is_authority, mut principals) = (key.fingerprint(HashAlg::Sha256), false, None);
        for (name, value) in options.iter().map(|option| option.split_once('=').unwrap_or((option, ""))) {
            match &*name.to_ascii_lowercase() {
                "@revoked" => return Ok(_ = self.revoked.insert(key)),
                "cert-authority" => is_authority = true,
                "principals" => principals = Some(value.trim_matches('"').split(',').map(str::to_owned).collect()),
                "command"
                    if [REMOTE_COMMAND, READING_COMMAND]
                        .iter()
                        .any(|other| *other != command && value.contains(other)) =>
                {
                    return Err("its command is the other role's; list agents' keys and reading keys apart".to_owned());
                }
                name if HARMLESS_OPTIONS.contains(&name) => {}
                name => return Err(format!("this server cannot enforce the option {name:?}; remove it")),
            }
        }
        match (is_authority, principals) {
            (true, Some(principals)) => self.authorities.push((key, principals)),
            // OpenSSH would ask for the account's name. Here the client chooses that.
            (true, None) => {
                return Err(r#"say whom it may certify, as in cert-authority,principals="nodes""#.to_owned());
            }
            (false, None) => _ = self.keys.insert(key),
            (false, Some(_)) => return Err("`principals` is for a `cert-authority`; add that, or remove it".to_owned()),
        }
        Ok(())
    }
}

fn read(path: &Path, command: &str) -> Result<(Loaded, Vec<Error>), Error> {
    let (text, mut loaded) = (text_file::read(path)?, Loaded::default());
    let problems = text_file::entries(&text)
        .filter_map(|(line, entry)| Some(Error::invalid_line(path, line, loaded.add(entry, command).err()?)));
    let problems = problems.collect();
    Ok((loaded, problems))
}

/// Options end at the first space, and are split at commas, outside quotes.
fn split_options(entry: &str) -> (Vec<&str>, &str) {
    let (mut options, mut start, mut is_quoted, mut previous) = (Vec::new(), 0, false, ' ');
    for (position, character) in entry.char_indices() {
        match character {
            '"' if previous != '\\' => is_quoted = !is_quoted,
            ',' | ' ' | '\t' if !is_quoted => {
                options.push(&entry[start..position]);
                start = position + 1;
                if character != ',' {
                    return (options, &entry[start..]);
                }
            }
            _ => {}
        }
        previous = character;
    }
    (options, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_harmless_or_refused() {
        let folder = tempfile::tempdir().unwrap();
        let key = crate::ssh::keys::generate(&folder.path().join("key"), &[1; 32]).unwrap();
        let parse_entry = |entry: &str| Loaded::default().add(entry, REMOTE_COMMAND);
        assert!(parse_entry(&format!("{key} a comment")).is_ok());
        assert!(parse_entry(&format!(r#"restrict,command="winseal receive --dir \"a, b\"" {key}"#)).is_ok());
        assert!(parse_entry(&format!(r#"from="10.0.0.1" {key}"#)).unwrap_err().contains("from"));
        assert!(parse_entry(&format!(r#"cert-authority,principals="a,b" {key}"#)).is_ok());
        assert!(parse_entry(&format!(r#"principals="a" {key}"#)).unwrap_err().contains("cert-authority"));
        assert!(parse_entry(&format!("cert-authority {key}")).unwrap_err().contains("principals"));
        assert!(parse_entry(&format!(r#"command="winseal send --dir a" {key}"#)).unwrap_err().contains("other role"));
        assert!(parse_entry(&key[..40]).unwrap_err().contains("not an SSH public key"));
    }
}
