//! The built-in SSH server. An authorised key gets one channel, to write or to read, and nothing else.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use russh::keys::Certificate;
use russh::server::{self, Auth, ChannelOpenHandle, Msg, PublicKeyOffer, Session, VerifiedPublicKey};
use russh::{Channel, ChannelId, ChannelStream, MethodKind, MethodSet};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::files;
use crate::ssh::authorized_keys::{AuthorizedKeys, Credential};
use crate::ssh::keys::{fingerprint, public_line, read_private};
use crate::ssh::socket::{self, Hangup};
use crate::ssh::{certificate, preferred};
use crate::wire::message::REMOTE_COMMAND;
use crate::wire::reading::READING_COMMAND;

const STDERR: u32 = 1;
const REVOCATION_CHECK: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Server {
    config: Arc<server::Config>,
    authorized: Arc<Authorized>,
}

/// The paths of a server's keys.
pub struct KeyFiles<'a> {
    pub host_key: &'a Path,
    pub host_certificate: Option<&'a Path>,
    pub agents: &'a Path,
    pub readers: Option<&'a Path>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Agent,
    Reader,
}

struct Authorized {
    agents: AuthorizedKeys,
    readers: Option<AuthorizedKeys>,
}

/// Somebody who has logged in. Dropping it ends the connection.
pub struct Login {
    pub role: Role,
    credential: Credential,
    authorized: Arc<Authorized>,
    _hangup: Hangup,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its key {0} is not in authorized_keys")]
    UnknownKey(String),
    #[error("{0}")]
    WrongRole(&'static str),
    #[error("it left without starting the receiver")]
    Left,
    #[error("{0}")]
    Network(#[from] std::io::Error),
    #[error("{0}")]
    Ssh(#[from] russh::Error),
}

impl Server {
    pub fn new(files: &KeyFiles) -> Result<Self, files::Error> {
        let key = read_private(files.host_key)?;
        let config = server::Config {
            certificates: files
                .host_certificate
                .iter()
                .map(|path| certificate::read(path, &key))
                .collect::<Result<_, _>>()?,
            keys: vec![key],
            methods: MethodSet::from(&[MethodKind::PublicKey][..]),
            preferred: preferred(),
            auth_rejection_time: Duration::from_millis(100),
            auth_rejection_time_initial: Some(Duration::ZERO),
            // An agent sends a heartbeat each second, but may be stopped for a while.
            inactivity_timeout: Some(Duration::from_secs(120)),
            // With the packet size, this bounds what one connection can make the server hold.
            channel_buffer_size: 2,
            ..server::Config::default()
        };
        let (agents, readers) = (
            AuthorizedKeys::open(files.agents, REMOTE_COMMAND)?,
            files.readers.map(|path| AuthorizedKeys::open(path, READING_COMMAND)).transpose()?,
        );
        Ok(Self { config: Arc::new(config), authorized: Arc::new(Authorized { agents, readers }) })
    }

    /// The line for agents' known_hosts, without the host's name.
    pub fn public_key(&self) -> String {
        public_line(self.config.keys[0].public_key())
    }

    /// Has no time limit of its own.
    pub async fn log_in(&self, socket: TcpStream) -> Result<(ChannelStream<Msg>, Login), Error> {
        let (socket, hangup) = socket::guard(socket)?;
        let (outcome, started) = oneshot::channel();
        let gate = Gate {
            authorized: self.authorized.clone(),
            proven: None,
            refused: None,
            channel: None,
            outcome: Some(outcome),
        };
        // The session goes on in a task of its own.
        server::run_stream(self.config.clone(), socket, gate).await?;
        let (channel, credential, role) = started.await.map_err(|_| Error::Left)??;
        Ok((channel.into_stream(), Login { role, credential, authorized: self.authorized.clone(), _hangup: hangup }))
    }
}

impl Role {
    pub fn of_command(command: &[u8]) -> Option<Self> {
        let roles = [(REMOTE_COMMAND, Self::Agent), (READING_COMMAND, Self::Reader)];
        roles.into_iter().find(|(known, _)| known.as_bytes() == command).map(|(_, role)| role)
    }

    /// For a key of this role that asks for the other's command.
    pub fn refusal(self) -> &'static str {
        match self {
            Self::Agent => "this is an agent's key, which cannot read; use a reading key",
            Self::Reader => "this is a reading key, which cannot write; use an agent's key",
        }
    }
}

impl Authorized {
    /// A key that both files list is on some host, so it must not read.
    fn role_of(&self, credential: &Credential) -> Option<Role> {
        let is_reader = || {
            let bare_key = Credential { key: credential.key.clone(), certificate: None };
            self.readers.as_ref().is_some_and(|readers| readers.allows(credential)) && !self.agents.allows(&bare_key)
        };
        self.agents.allows(credential).then_some(Role::Agent).or_else(|| is_reader().then_some(Role::Reader))
    }
}

impl Login {
    pub fn fingerprint(&self) -> String {
        fingerprint(&self.credential.key)
    }

    /// Returns the reason, once it could no longer log in.
    pub async fn revoked(&self) -> &'static str {
        // Twice in a row, since an editor may be half-way through saving the file.
        let mut misses = 0;
        while misses < 2 {
            tokio::time::sleep(REVOCATION_CHECK).await;
            misses = if self.authorized.role_of(&self.credential) == Some(self.role) { 0 } else { misses + 1 };
        }
        match (self.role, &self.credential.certificate) {
            (_, Some(_)) => "its certificate has expired or was revoked",
            (Role::Agent, None) => "its key was removed from authorized_keys",
            (Role::Reader, None) => "its key was removed from the reading keys",
        }
    }
}

type Outcome = Result<(Channel<Msg>, Credential, Role), Error>;

/// russh refuses forwarding and every other kind of channel unless a handler accepts them.
struct Gate {
    authorized: Arc<Authorized>,
    proven: Option<(Credential, Role)>,
    refused: Option<Error>,
    channel: Option<Channel<Msg>>,
    outcome: Option<oneshot::Sender<Outcome>>,
}

impl Gate {
    fn role_of(&mut self, credential: &Credential) -> Option<Role> {
        let role = self.authorized.role_of(credential);
        self.refused = role.is_none().then(|| Error::UnknownKey(fingerprint(&credential.key)));
        role
    }

    fn take_proof(&mut self, credential: Option<Credential>) -> Auth {
        self.proven = credential.and_then(|credential| self.role_of(&credential).map(|role| (credential, role)));
        if self.proven.is_some() { Auth::Accept } else { Auth::reject() }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if let Some((outcome, refusal)) = self.outcome.take().zip(self.refused.take()) {
            outcome.send(Err(refusal)).ok();
        }
    }
}

impl server::Handler for Gate {
    type Error = russh::Error;

    async fn auth_publickey_offered(&mut self, _user: &str, offer: PublicKeyOffer<'_>) -> Result<Auth, Self::Error> {
        let is_listed = self.role_of(&Credential { key: offer.public_key.clone(), certificate: None }).is_some();
        // An offer does not show whether it is of a certificate.
        let Authorized { agents, readers } = &*self.authorized;
        let may_be_certified = || readers.iter().chain([agents]).any(AuthorizedKeys::has_authority);
        Ok(if is_listed || may_be_certified() { Auth::Accept } else { Auth::reject() })
    }

    async fn auth_publickey(&mut self, _user: &str, proven: VerifiedPublicKey<'_>) -> Result<Auth, Self::Error> {
        Ok(self.take_proof(Some(Credential { key: proven.public_key.clone(), certificate: None })))
    }

    async fn auth_openssh_certificate(&mut self, _user: &str, certificate: &Certificate) -> Result<Auth, Self::Error> {
        Ok(self.take_proof(Credential::certified(certificate)))
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        if self.channel.is_none() && self.outcome.is_some() {
            self.channel = Some(channel);
            reply.accept().await;
        }
        Ok(())
    }

    async fn exec_request(&mut self, id: ChannelId, command: &[u8], session: &mut Session) -> Result<(), Self::Error> {
        let Some((wanted, (credential, role))) = Role::of_command(command).zip(self.proven.take()) else {
            return session.channel_failure(id);
        };
        if wanted != role {
            self.refused = Some(Error::WrongRole(role.refusal()));
            session.channel_success(id)?;
            return session.extended_data(id, STDERR, role.refusal()).and_then(|()| session.close(id));
        }
        if let Some((outcome, channel)) = self.outcome.take().zip(self.channel.take()) {
            outcome.send(Ok((channel, credential, role))).ok();
        }
        session.channel_success(id)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result<(), Self::Error> {
        session.channel_failure(id)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        _name: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_failure(id)
    }
}
