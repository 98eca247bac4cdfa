//! The side of agents and readers: connects, checks the host key, logs in and starts the server's command.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use russh::client::{self, Handle, Msg};
use russh::keys::{HashAlg, PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate};
use russh::{ChannelMsg, ChannelStream, Limits};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::files;
use crate::ssh::keys::{fingerprint, public_line, read_private};
use crate::ssh::known_hosts::{Distrust, KnownHost};
use crate::ssh::proxy::{self, Proxy};
use crate::ssh::socket::{self, Hangup};
use crate::ssh::{Remote, certificate, preferred};

/// What RFC 4253 recommends.
const MAX_REKEY_BYTES: usize = 1 << 30;
/// How much a reader lets the server have on its way: enough for a gigabit a second with 200 ms of delay.
const READING_WINDOW_BYTES: u32 = 32 << 20;
/// A reader may pause for longer than the server waits, and must notice a server that has gone.
const READING_KEEPALIVE: Duration = Duration::from_secs(15);
const MAX_COMPLAINT_BYTES: usize = 500;

pub struct Client {
    pub remote: Remote,
    key: Arc<PrivateKey>,
    known_hosts: PathBuf,
    /// How much is sent before the session's keys are renewed.
    pub rekey_bytes: usize,
    pub certificate: Option<PathBuf>,
    pub jump: Option<Remote>,
    pub proxy: Option<Proxy>,
    is_reading: bool,
}

/// A channel to the server's command. Dropping it ends the connection.
pub struct Connection {
    /// What the command said first, which is no longer in the stream.
    pub first_bytes: Vec<u8>,
    pub stream: ChannelStream<Msg>,
    _sessions: Vec<Handle<HostCheck>>,
    _hangup: Hangup,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the server's host key {0} is not the one in known_hosts: if the server has a new key, list that; if not, this is another machine"
    )]
    UnknownHostKey(String),
    #[error("the server's host key {0} is marked @revoked in known_hosts; give the server a new key")]
    RevokedHostKey(String),
    #[error("the server does not accept this SSH key; add this line to its authorized_keys: {0}")]
    KeyRefused(String),
    #[error("the server does not accept this SSH key; add this line to its reading keys: {0}")]
    ReadingKeyRefused(String),
    #[error(
        "the server accepts neither this SSH key nor its certificate; check the certificate's validity, principals and signer"
    )]
    CertificateRefused,
    #[error("the server refused to run `{0}`; check that it is a winseal server, and of this version or a later one")]
    CommandRefused(&'static str),
    #[error("at the jump host {0}: {1}")]
    Jump(Remote, Box<Error>),
    #[error(transparent)]
    Proxy(#[from] proxy::Error),
    #[error("the server's command ended at once, saying: {0}")]
    CommandFailed(String),
    #[error(transparent)]
    KnownHosts(#[from] files::Error),
    #[error("{0}")]
    Network(#[from] std::io::Error),
    #[error("{0}")]
    Ssh(#[from] russh::Error),
}

impl Error {
    /// Whether somebody must change a key or a file, as opposed to waiting.
    pub fn is_misconfiguration(&self) -> bool {
        match self {
            Self::Jump(_, cause) => cause.is_misconfiguration(),
            Self::Proxy(cause) => matches!(cause, proxy::Error::Unauthorized),
            _ => !matches!(self, Self::Network(_) | Self::Ssh(_)),
        }
    }
}

impl Client {
    pub fn new(remote: Remote, key: &Path, known_hosts: &Path) -> Result<Self, files::Error> {
        let key = Arc::new(read_private(key)?);
        let (known_hosts, certificate, jump, proxy) = (known_hosts.to_owned(), None, None, None);
        Ok(Self { remote, key, known_hosts, rekey_bytes: MAX_REKEY_BYTES, certificate, jump, proxy, is_reading: false })
    }

    #[must_use]
    pub fn for_reading(self) -> Self {
        Self { is_reading: true, ..self }
    }

    /// Those that are read at each connection, so that a new key or certificate needs no restart.
    pub fn check_files(&self) -> Result<(), files::Error> {
        self.jump.iter().chain([&self.remote]).try_for_each(|hop| KnownHost::read(&self.known_hosts, hop).map(drop))?;
        self.certificate.iter().try_for_each(|path| certificate::read(path, &self.key).map(drop))
    }

    /// Has no time limit of its own.
    pub async fn connect(&self, command: &'static str) -> Result<Connection, Error> {
        let first = self.jump.as_ref().unwrap_or(&self.remote);
        let address = self.proxy.as_ref().map_or((&*first.host, first.port), |proxy| (&proxy.host, proxy.port));
        let (mut stream, hangup) = socket::guard(TcpStream::connect(address).await?)?;
        if let Some(proxy) = &self.proxy {
            proxy.tunnel(&mut stream, first).await?;
        }
        let sessions = match &self.jump {
            None => vec![self.log_in(stream, first).await?],
            Some(jump) => {
                let jumping = async {
                    let (session, Remote { host, port, .. }) = (self.log_in(stream, jump).await?, &self.remote);
                    Ok((session.channel_open_direct_tcpip(host, u32::from(*port), "0.0.0.0", 0).await?, session))
                };
                let (tunnel, outer) = jumping.await.map_err(|cause| Error::Jump(jump.clone(), Box::new(cause)))?;
                vec![self.log_in(tunnel.into_stream(), &self.remote).await?, outer]
            }
        };
        let mut channel = sessions[0].channel_open_session().await?;
        channel.exec(true, command).await?;
        let mut complaint = Vec::new();
        let first_bytes = loop {
            match channel.wait().await {
                Some(ChannelMsg::Data { data }) => break data.to_vec(),
                Some(ChannelMsg::Failure) => return Err(Error::CommandRefused(command)),
                Some(ChannelMsg::ExtendedData { data, .. }) => {
                    complaint.extend(data.iter().take(MAX_COMPLAINT_BYTES - complaint.len()));
                }
                Some(ChannelMsg::Close) | None if complaint.is_empty() => return Err(russh::Error::Disconnect.into()),
                Some(ChannelMsg::Close) | None => {
                    return Err(Error::CommandFailed(String::from_utf8_lossy(&complaint).trim().to_owned()));
                }
                Some(_) => {}
            }
        };
        Ok(Connection { first_bytes, stream: channel.into_stream(), _sessions: sessions, _hangup: hangup })
    }

    async fn log_in(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        remote: &Remote,
    ) -> Result<Handle<HostCheck>, Error> {
        let known = KnownHost::read(&self.known_hosts, remote)?;
        let limits = Limits { rekey_write_limit: self.rekey_bytes, ..Limits::default() };
        let mut config = client::Config { limits, ..config_for(&known) };
        if self.is_reading {
            (config.window_size, config.keepalive_interval) = (READING_WINDOW_BYTES, Some(READING_KEEPALIVE));
        }
        let mut session = client::connect_stream(config.into(), stream, HostCheck(known)).await?;
        let hash = match self.key.algorithm().is_rsa() {
            true => Some(session.best_supported_rsa_hash().await?.flatten().unwrap_or(HashAlg::Sha512)),
            false => None,
        };
        let key = PrivateKeyWithHashAlg::new(self.key.clone(), hash);
        if let Some(path) = &self.certificate {
            let certificate = certificate::read(path, &self.key)?;
            if session.authenticate_openssh_cert(&remote.user, key.clone(), certificate).await?.success() {
                return Ok(session);
            }
        }
        match session.authenticate_publickey(&remote.user, key).await?.success() {
            true => Ok(session),
            // A connection that died in the meantime is reported the same way.
            false if session.is_closed() => Err(russh::Error::Disconnect.into()),
            false if self.certificate.is_some() => Err(Error::CertificateRefused),
            false if self.is_reading && *remote == self.remote => {
                Err(Error::ReadingKeyRefused(public_line(self.key.public_key())))
            }
            false => Err(Error::KeyRefused(public_line(self.key.public_key()))),
        }
    }
}

fn config_for(known: &KnownHost) -> client::Config {
    let mut preferred = preferred();
    let is_sha1 = |algorithm: &russh::keys::Algorithm| matches!(algorithm, russh::keys::Algorithm::Rsa { hash: None });
    let mut algorithms: Vec<_> = preferred.key.iter().filter(|algorithm| !is_sha1(algorithm)).cloned().collect();
    algorithms.sort_by_key(|algorithm| !known.has_key_for(algorithm));
    preferred.host_key_certificates = if known.has_authority() { algorithms.clone() } else { Vec::new() }.into();
    preferred.key = algorithms.into();
    client::Config { preferred, ..client::Config::default() }
}

struct HostCheck(KnownHost);

impl client::Handler for HostCheck {
    type Error = Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, Error> {
        let (verdict, key) = match shown {
            PublicKeyOrCertificate::PublicKey { key, .. } => (self.0.check_key(key.key_data()), key.key_data()),
            PublicKeyOrCertificate::Certificate(certificate) => {
                (self.0.check_certificate(certificate), certificate.public_key())
            }
        };
        let name = fingerprint(&PublicKey::from(key.clone()));
        match verdict {
            Ok(()) => Ok(true),
            Err(Distrust::Revoked) => Err(Error::RevokedHostKey(name)),
            Err(Distrust::NotListed) => Err(Error::UnknownHostKey(name)),
        }
    }
}
