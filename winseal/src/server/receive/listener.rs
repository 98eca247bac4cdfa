//! The built-in front: takes connections, and lets them log in within limits.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{Instrument, info, info_span, warn};
use winseal_format::text::printable;

use crate::kernel::signal::StopSignals;
use crate::monitor;
use crate::server::metrics::ServerMetrics;
use crate::server::receive::admission::{Capacity, Full, Pool, Ticket};
use crate::server::receive::connection::{HANDSHAKE_TIME, Peer, receive};
use crate::server::receive::link::Link;
use crate::server::receive::reader::serve_reader;
use crate::server::receive::workers::Workers;
use crate::server::send::Watches;
use crate::server::store::refusal::Refusal;
use crate::server::store::root::Store;
use crate::ssh::server::{Login, Role, Server};

/// Each has a thread.
const MAX_READERS: usize = 256;
const MAX_READERS_A_KEY: usize = 32;
const MAX_HANDSHAKES_AN_ADDRESS: usize = 64;
const STOP_TIME: Duration = Duration::from_secs(5);

struct Shared {
    store: Arc<Store>,
    ssh: Server,
    metrics: Arc<ServerMetrics>,
    capacity: Capacity,
    spare_descriptors: Arc<Semaphore>,
    watches: Arc<Watches>,
    handshakes: Pool<IpAddr>,
    /// By the fingerprints of their keys. Readers count in both.
    connections: Pool<String>,
    readers: Pool<String>,
    is_stopping: watch::Sender<bool>,
}

/// Serves until SIGTERM or SIGINT.
pub async fn serve(
    store: Arc<Store>,
    address: &str,
    ssh: Server,
    metrics_address: Option<&str>,
    most_for_a_key: usize,
) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let workers = Workers::start()?;
    let capacity @ Capacity { descriptors, connections, .. } = Capacity::claim(workers.count());
    ensure!(
        connections > 0,
        "this process may open only {descriptors} files; raise that with `ulimit -n` or LimitNOFILE"
    );
    if capacity.is_short_of_descriptors() {
        warn!("this process may open only {descriptors} files, so it takes {connections} connections");
    }
    let listener = TcpListener::bind(address).await.map_err(|error| {
        anyhow!("cannot listen on {address}: {error}; give a free port of this machine, as in 0.0.0.0:2222")
    })?;
    let metrics = Arc::new(ServerMetrics::new(&store.path));
    if let Some(address) = metrics_address {
        monitor::serve(address, metrics.clone())?;
        // A host that fell silent before this start must still show.
        let metrics = metrics.clone();
        std::thread::spawn(move || {
            metrics.read_store(false).inspect_err(|error| warn!("the metrics lack some hosts: {error}"))
        });
    }
    info!("listening on {} with host key {}", listener.local_addr()?, ssh.public_key());
    monitor::announce_readiness();

    let shared = Arc::new(Shared {
        store,
        ssh,
        metrics,
        capacity,
        spare_descriptors: Semaphore::new(capacity.further_streams).into(),
        watches: Arc::default(),
        handshakes: Pool::new(capacity.handshakes, MAX_HANDSHAKES_AN_ADDRESS.min(capacity.handshakes / 2)),
        connections: Pool::new(capacity.connections, capacity.for_one_key(most_for_a_key)),
        readers: Pool::new(MAX_READERS, MAX_READERS_A_KEY),
        is_stopping: watch::Sender::new(false),
    });
    let mut connections = JoinSet::new();
    let stop = loop {
        let (socket, peer) = tokio::select! {
            accepted = accept(&listener) => accepted,
            Some(_) = connections.join_next() => continue,
            stop = signals.next() => break stop,
        };
        let shared = shared.clone();
        let worker = workers.least_busy();
        let place = worker.clone();
        let connection = async move {
            let _place = place;
            match shared.handle(socket, peer).await {
                Ok(()) => info!("disconnected"),
                Err(error) => warn!("{}", printable(&format!("{error:#}"))),
            }
        };
        connections.spawn_on(connection.instrument(info_span!("agent", %peer)), &worker);
    };
    info!("stopping on {}", stop.name);
    drop(listener);
    shared.is_stopping.send_replace(true);
    timeout(STOP_TIME, async { while connections.join_next().await.is_some() {} }).await.ok();
    Ok(())
}

/// The socket is not tied to this thread's runtime.
async fn accept(listener: &TcpListener) -> (std::net::TcpStream, SocketAddr) {
    loop {
        match listener.accept().await.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))) {
            Ok(accepted) => return accepted,
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

impl Shared {
    async fn handle(&self, socket: std::net::TcpStream, peer: SocketAddr) -> Result<()> {
        let logging_in = async {
            let handshake = self.begin_handshake(peer.ip())?;
            let login = timeout(HANDSHAKE_TIME, self.ssh.log_in(TcpStream::from_std(socket)?)).await;
            let login = login.map_err(|_| anyhow!("it did not log in within {HANDSHAKE_TIME:?}"))?.context("no login");
            login.map(|login| (login, handshake))
        };
        let ((stream, login), handshake) = tokio::select! {
            login = logging_in => login.inspect_err(|_| _ = self.metrics.failed_logins.inc())?,
            reason = self.stopping() => return Err(reason),
        };
        let _tickets = match self.admit(&login) {
            Ok(tickets) => tickets,
            Err(refusal) => {
                self.metrics.refusals.inc();
                // Its socket counts among the handshakes until it is closed.
                Link::new(stream).refuse(&refusal.to_string()).await;
                return Err(refusal.context("refused"));
            }
        };
        drop(handshake);
        let dismissal = async {
            tokio::select! {
                reason = login.revoked() => anyhow!(reason),
                reason = self.stopping() => reason,
            }
        };
        if login.role == Role::Reader {
            info!("sending to the reading key {}", login.fingerprint());
            return tokio::select! {
                sent = serve_reader(stream, self.store.path.clone(), self.watches.clone()) => sent,
                reason = dismissal => Err(reason),
            };
        }
        let peer = Peer { address: peer.to_string(), login: login.fingerprint() };
        receive(stream, peer, &self.store, &self.metrics, self.spare_descriptors.clone(), dismissal).await
    }

    fn begin_handshake(&self, address: IpAddr) -> Result<Ticket<'_, IpAddr>> {
        let source = match address.to_canonical() {
            // One machine often has a whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        self.handshakes.take(source).map_err(|full| match full {
            Full::ForAll => anyhow!("refused: {} others are logging in", self.handshakes.most),
            Full::ForThisHolder => {
                anyhow!("refused: {} others from its address are logging in", self.handshakes.most_each)
            }
        })
    }

    fn admit(&self, login: &Login) -> Result<(Ticket<'_, String>, Option<Ticket<'_, String>>)> {
        let Capacity { descriptors, connections, .. } = self.capacity;
        let cause = match self.capacity.is_short_of_descriptors() {
            true => format!("the server's limit of {descriptors} open files allows; raise that limit"),
            false => "a server takes; add a server".to_owned(),
        };
        let most = self.connections.most_each;
        let connection = self.connections.take(login.fingerprint()).map_err(|full| match full {
            Full::ForAll => anyhow!("there are already the {connections} connections that {cause}"),
            Full::ForThisHolder if most < self.capacity.for_one_key(usize::MAX) => {
                Refusal::TooManyConnections(most).into()
            }
            Full::ForThisHolder => {
                anyhow!("this SSH key has {most} connections, its share of the {connections} that {cause}")
            }
        })?;
        let reader = (login.role == Role::Reader).then(|| self.readers.take(login.fingerprint())).transpose();
        let too_many =
            |_| anyhow!("the server takes {MAX_READERS} readers at once, and {MAX_READERS_A_KEY} with one key");
        Ok((connection, reader.map_err(too_many)?))
    }

    async fn stopping(&self) -> anyhow::Error {
        self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await.ok();
        anyhow!("the server is stopping")
    }
}
