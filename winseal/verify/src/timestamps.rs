//! Checkpoints that a timestamping authority has signed the time of (RFC 3161).

use core::time::Duration;

use cms::cert::CertificateChoices;
use cms::cert::x509::Certificate;
use cms::signed_data::{SignedData, SignerInfo};
use der::asn1::{Int, OctetString, Uint};
use der::oid::ObjectIdentifier;
use der::oid::db::rfc5280::ID_KP_TIME_STAMPING;
use der::oid::db::rfc5911::{ID_CONTENT_TYPE, ID_MESSAGE_DIGEST, ID_SIGNED_DATA};
use der::oid::db::rfc5912::{ID_SHA_256, ID_SHA_384, ID_SHA_512};
use der::{Any, Decode, Encode, Tag};
use ring::digest::{SHA256, SHA384, SHA512, digest};
use rustls_pki_types::{CertificateDer, UnixTime};
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use winseal_format::checkpoint::Checkpoint;
use winseal_format::prelude::*;
use winseal_format::sha256;
use winseal_format::text::printable;
use x509_tsp::{MessageImprint, TimeStampReq, TimeStampResp, TspVersion, TstInfo};

const ID_TST_INFO: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.9.16.1.4");
/// The purpose `id-kp-timeStamping`, as its bytes.
const TIME_STAMPING: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 8];
/// Each is tried as the signer's.
const MAX_CERTIFICATES: usize = 16;

/// A checkpoint's text, and the authority's answer for it.
#[derive(Clone)]
pub struct Timestamp {
    pub name: String,
    pub checkpoint: Vec<u8>,
    pub reply: Vec<u8>,
}

/// The certificates that the auditor trusts: each an authority's own, or one that issued it.
#[derive(Default)]
pub struct Authorities(Vec<CertificateDer<'static>>);

#[derive(Default)]
pub struct Timestamps {
    /// The earliest first.
    pub sound: Vec<Stamped>,
    /// By name, why each of the others proves nothing.
    pub refused: Vec<(String, Refusal)>,
    /// How many were not looked at, for lack of a certificate.
    pub unchecked: usize,
}

pub struct Stamped {
    pub time: i64,
    pub authority: String,
    pub checkpoint: Checkpoint,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is not an answer in the form of RFC 3161")]
    Malformed,
    #[error("the authority refused to give one")]
    NotGranted,
    #[error("it is for other bytes than this checkpoint's")]
    OtherData,
    #[error("it answers another request")]
    OtherNonce,
    #[error("its signature is wrong, or of a kind that winseal does not know")]
    BadSignature,
    #[error("--tsa-cert does not vouch for its signer, {0}, as a timestamping authority at that time")]
    Untrusted(String),
    #[error("what it dates is not a checkpoint")]
    NoCheckpoint,
}

/// An answer that is about the right bytes. Nothing says yet who signed it.
pub struct Token {
    info: TstInfo,
    content: Vec<u8>,
    signed: SignedData,
}

impl From<der::Error> for Refusal {
    fn from(_: der::Error) -> Self {
        Self::Malformed
    }
}

/// Only the digest of `data` is in it.
pub fn request_for(data: &[u8], nonce: &[u8; 16]) -> Vec<u8> {
    let encode = || {
        let hash_algorithm =
            cms::cert::x509::spki::AlgorithmIdentifier { oid: ID_SHA_256, parameters: Some(Any::null()) };
        let message_imprint = MessageImprint { hash_algorithm, hashed_message: OctetString::new(sha256(data))? };
        let (version, nonce) = (TspVersion::V1, Some(integer(nonce)?));
        TimeStampReq { version, message_imprint, req_policy: None, nonce, cert_req: true, extensions: None }.to_der()
    };
    encode().expect("its parts are short")
}

impl Authorities {
    /// Returns false if it is no certificate.
    pub fn add(&mut self, certificate: CertificateDer<'static>) -> bool {
        let is_sound = Certificate::from_der(&certificate).is_ok();
        self.0.extend(is_sound.then_some(certificate));
        is_sound
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Timestamps {
    /// Keeps only the lines of each checkpoint whose subject `is_wanted`.
    pub fn check(all: &[Timestamp], authorities: &Authorities, is_wanted: impl Fn(&str) -> bool) -> Self {
        if authorities.0.is_empty() {
            return Self { unchecked: all.len(), ..Self::default() };
        }
        let mut timestamps = Self::default();
        for Timestamp { name, checkpoint, reply } in all {
            let stamped = Token::parse(reply, checkpoint).and_then(|token| {
                let authority = token.signer(authorities)?;
                let text = str::from_utf8(checkpoint).map_err(|_| Refusal::NoCheckpoint)?;
                let mut checkpoint = Checkpoint::parse((1..).zip(text.lines())).map_err(|_| Refusal::NoCheckpoint)?;
                checkpoint.0.retain(|point| is_wanted(&point.subject));
                Ok(Stamped { time: token.time(), authority, checkpoint })
            });
            match stamped {
                Ok(stamped) => timestamps.sound.push(stamped),
                Err(refusal) => timestamps.refused.push((printable(name), refusal)),
            }
        }
        timestamps.sound.sort_by_key(|stamped| stamped.time);
        timestamps
    }
}

impl Token {
    pub fn parse(reply: &[u8], data: &[u8]) -> Result<Self, Refusal> {
        let token = TimeStampResp::from_der(reply)?.time_stamp_token.ok_or(Refusal::NotGranted)?;
        let signed: SignedData = token.content.decode_as()?;
        let inner = &signed.encap_content_info;
        let is_token = (token.content_type, inner.econtent_type) == (ID_SIGNED_DATA, ID_TST_INFO);
        let content = inner.econtent.as_ref().filter(|_| is_token).ok_or(Refusal::Malformed)?.value().to_vec();
        let info = TstInfo::from_der(&in_whole_seconds(&content)?)?;
        let MessageImprint { hash_algorithm, hashed_message } = &info.message_imprint;
        match hash(hash_algorithm.oid, data).is_some_and(|digest| digest == hashed_message.as_bytes()) {
            true => Ok(Self { info, content, signed }),
            false => Err(Refusal::OtherData),
        }
    }

    pub fn check_nonce(&self, nonce: &[u8; 16]) -> Result<(), Refusal> {
        if self.info.nonce == Some(integer(nonce)?) { Ok(()) } else { Err(Refusal::OtherNonce) }
    }

    /// Nanoseconds since 1970.
    pub fn time(&self) -> i64 {
        self.since_1970().as_nanos().try_into().unwrap_or(i64::MAX)
    }

    /// The name of the authority, if `authorities` vouch for it.
    pub fn signer(&self, authorities: &Authorities) -> Result<String, Refusal> {
        let [signer] = self.signed.signer_infos.0.as_slice() else { return Err(Refusal::Malformed) };
        let message = self.signed_attributes(signer)?;
        let enclosed = self.signed.certificates.iter().flat_map(|set| set.0.iter()).take(MAX_CERTIFICATES);
        let enclosed = enclosed.filter_map(|choice| match choice {
            CertificateChoices::Certificate(certificate) => certificate.to_der().ok().map(CertificateDer::from),
            CertificateChoices::Other(_) => None,
        });
        let enclosed: Vec<CertificateDer> = enclosed.collect();
        let mut refusal = Refusal::BadSignature;
        for bytes in enclosed.iter().chain(&authorities.0) {
            let (Ok(key), Ok(certificate)) = (EndEntityCert::try_from(bytes), Certificate::from_der(bytes)) else {
                continue;
            };
            let signature = signer.signature.as_bytes();
            if ALL_VERIFICATION_ALGS.iter().any(|kind| key.verify_signature(*kind, &message, signature).is_ok()) {
                let name = printable(&certificate.tbs_certificate.subject.to_string());
                if authorities.0.contains(bytes) && self.is_for_stamping_now(&certificate)
                    || self.is_issued(&key, &enclosed, authorities)
                {
                    return Ok(name);
                }
                refusal = Refusal::Untrusted(name);
            }
        }
        Err(refusal)
    }

    /// What the signature is of, once that is known to name this token's content.
    fn signed_attributes(&self, signer: &SignerInfo) -> Result<Vec<u8>, Refusal> {
        let attributes = signer.signed_attrs.as_ref().ok_or(Refusal::Malformed)?;
        let has = |oid, expected: &[u8]| {
            let values = attributes.iter().filter(|attribute| attribute.oid == oid).flat_map(|it| it.values.iter());
            values.map(Any::value).eq([expected])
        };
        let digest = hash(signer.digest_alg.oid, &self.content).ok_or(Refusal::BadSignature)?;
        match has(ID_MESSAGE_DIGEST, &digest) && has(ID_CONTENT_TYPE, ID_TST_INFO.as_bytes()) {
            true => Ok(attributes.to_der()?),
            false => Err(Refusal::BadSignature),
        }
    }

    /// A certificate that has expired since still vouches for what it signed before.
    fn is_issued(&self, key: &EndEntityCert, intermediates: &[CertificateDer], authorities: &Authorities) -> bool {
        let anchors: Vec<_> = authorities.0.iter().filter_map(|known| anchor_from_trusted_cert(known).ok()).collect();
        let (time, purpose) = (UnixTime::since_unix_epoch(self.since_1970()), KeyUsage::required(TIME_STAMPING));
        key.verify_for_usage(ALL_VERIFICATION_ALGS, &anchors, intermediates, time, purpose, None, None).is_ok()
    }

    fn is_for_stamping_now(&self, certificate: &Certificate) -> bool {
        let (fields, time) = (&certificate.tbs_certificate, self.since_1970());
        let purposes = fields.get::<cms::cert::x509::ext::pkix::ExtendedKeyUsage>().ok().flatten();
        (fields.validity.not_before.to_unix_duration()..=fields.validity.not_after.to_unix_duration()).contains(&time)
            && purposes.is_some_and(|(_, purposes)| purposes.0.contains(&ID_KP_TIME_STAMPING))
    }

    fn since_1970(&self) -> Duration {
        self.info.gen_time.to_unix_duration()
    }
}

/// Many authorities give a fraction of a second, which the library does not read.
fn in_whole_seconds(info: &[u8]) -> der::Result<Vec<u8>> {
    const TIME_FIELD: usize = 4;
    let mut fields = Vec::<Any>::from_der(info)?;
    if let Some(field) = fields.get_mut(TIME_FIELD)
        && let Some(point) = field.value().iter().position(|byte| *byte == b'.')
    {
        *field = Any::new(Tag::GeneralizedTime, [&field.value()[..point], b"Z"].concat())?;
    }
    fields.to_der()
}

fn hash(algorithm: ObjectIdentifier, data: &[u8]) -> Option<Vec<u8>> {
    let known = [(ID_SHA_256, &SHA256), (ID_SHA_384, &SHA384), (ID_SHA_512, &SHA512)];
    known.into_iter().find(|(oid, _)| *oid == algorithm).map(|(_, kind)| digest(kind, data).as_ref().to_vec())
}

fn integer(nonce: &[u8; 16]) -> der::Result<Int> {
    Int::from_der(&Uint::new(nonce)?.to_der()?)
}
