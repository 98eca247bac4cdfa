//! The server: takes agents' segments and can only append them.

mod receiver;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::{Instrument, info, info_span, warn};

use crate::kernel::signal::StopSignals;
use crate::proto::text::printable;
use crate::ssh::server::Server;
use crate::store::vault::Vault;

const MAX_CONNECTIONS: usize = 8192;
/// Connections that have not logged in yet. They cannot crowd out those that have.
const MAX_HANDSHAKES: usize = 512;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// Serves until SIGTERM or SIGINT.
pub async fn serve(vault: Vault, address: &str, ssh: Server) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files }).ok();
    let listener = TcpListener::bind(address).await.map_err(|error| {
        anyhow!("cannot listen on {address}: {error}; give a free port of this machine, as in 0.0.0.0:2222")
    })?;
    info!("listening on {} with host key {}", listener.local_addr()?, ssh.public_key());

    let (connections, handshakes) =
        (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::new(Semaphore::new(MAX_HANDSHAKES)));
    loop {
        let (socket, peer) = tokio::select! {
            accepted = accept(&listener) => accepted,
            stop = signals.next() => {
                info!("stopping on {}", stop.name);
                return Ok(());
            }
        };
        let (vault, ssh, connections, handshakes) =
            (vault.clone(), ssh.clone(), connections.clone(), handshakes.clone());
        let connection = async move {
            match handle(socket, &vault, &ssh, &connections, &handshakes).await {
                Ok(()) => info!("disconnected"),
                Err(error) => warn!("{}", printable(&format!("{error:#}"))),
            }
        };
        tokio::spawn(connection.instrument(info_span!("agent", %peer)));
    }
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

async fn handle(
    socket: TcpStream,
    vault: &Vault,
    ssh: &Server,
    connections: &Semaphore,
    handshakes: &Semaphore,
) -> Result<()> {
    let _connection =
        connections.try_acquire().map_err(|_| anyhow!("refused: there are {MAX_CONNECTIONS} connections already"))?;
    let handshake = handshakes.try_acquire().map_err(|_| anyhow!("refused: {MAX_HANDSHAKES} others are logging in"))?;
    let login = timeout(HANDSHAKE_TIME, ssh.log_in(socket))
        .await
        .map_err(|_| anyhow!("it did not log in within {HANDSHAKE_TIME:?}"))?;
    let (stream, login) = login.context("no login")?;
    drop(handshake);
    tokio::select! {
        ended = receiver::receive(stream, vault) => ended,
        () = login.revoked() => bail!("its key was removed from authorized_keys"),
    }
}
