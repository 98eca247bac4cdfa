//! What an outsider is handed, and so must be able to take from anybody.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use winseal::files::age_keys::read_identities;
use winseal::files::timestamps::read_authorities;
use winseal::places::Places;
use winseal::places::bundle::Bundle;
use winseal::ssh::manifest_key::read_server_keys;
use winseal_format::bundle::{Contents, HEADER};
use winseal_verify::request::Request;
use winseal_verify::timestamps::{Authorities, Token};
use winseal_verify::workers::OneThread;

use crate::forge::Unbundled;

static SOUND: LazyLock<Unbundled> = LazyLock::new(|| Unbundled::read(&vector("sound.wsb")));
static AUTHORITIES: LazyLock<Authorities> = LazyLock::new(|| read_authorities(&[vector("authority.pem")]).unwrap());

/// A file, its contents alone, or a byte that picks a member of a sound bundle and then that member's bytes.
pub fn bundle(bytes: &[u8]) {
    let mut changed = SOUND.clone();
    match (bytes, serde_json::from_slice::<Contents>(bytes)) {
        _ if bytes.starts_with(&HEADER[..2]) => verify(bytes),
        (_, Ok(contents)) => {
            let members = changed.members.iter().flat_map(|(_, bytes)| bytes);
            verify(&HEADER.iter().chain(members).chain(&contents.encode()).copied().collect::<Vec<u8>>());
        }
        ([which, member @ ..], _) => {
            changed.members[usize::from(*which) % SOUND.members.len()].1 = member.to_vec();
            verify(&changed.encode());
        }
        ([], _) => {}
    }
}

/// An authority's answer. Whatever is accepted states the time that the genuine one does.
pub fn timestamp(bytes: &[u8]) {
    let [checkpoint, genuine] = [".checkpoint", ".tsr"].map(|kind| &SOUND.members[SOUND.find(&[kind])[0]].1);
    if let Some(token) = Token::parse(bytes, checkpoint).ok().filter(|token| token.signer(&AUTHORITIES).is_ok()) {
        assert_eq!(token.time(), Token::parse(genuine, checkpoint).unwrap().time());
    }
}

pub fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let members = SOUND.members.iter().zip(0..).map(|((_, bytes), which)| [&[which], &bytes[..]].concat());
    let bundles = members.chain([SOUND.encode(), serde_json::to_vec(&SOUND.contents).unwrap()]);
    let reply = SOUND.members[SOUND.find(&[".tsr"])[0]].1.clone();
    bundles.map(|bytes| ("bundle", bytes)).chain([("timestamp", reply)]).collect()
}

fn verify(bytes: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(bundle) = Bundle::open(file.path()) else { return };
    let mut request = Request {
        paths: vec![bundle.root.clone()],
        identities: read_identities(&[vector("recipient.key")]).unwrap(),
        server_keys: read_server_keys(vector("server.pub").to_str()).unwrap(),
        ..Request::default()
    };
    if bundle
        .enclosure()
        .is_ok_and(|enclosure| winseal_verify::bundle::open(&mut request, &bundle.contents, &enclosure).is_ok())
    {
        let mut places = Places::default();
        places.add(bundle.root.clone(), Arc::new(bundle));
        let report = winseal_verify::verify(&request, &places, &OneThread, None).map(|report| report.to_string());
        assert!(!report.unwrap_or_default().contains(|it| it != '\n' && winseal_format::text::is_unsafe_to_print(it)));
    }
}

fn vector(name: &str) -> PathBuf {
    crate::vectors().join("bundles").join(name)
}
