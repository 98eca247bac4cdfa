//! A TCP proxy between two ports of loopback, which can delay, stall and cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use crate::remote_options;

#[derive(Default)]
pub struct Proxy {
    pub port: u16,
    delay: Mutex<Duration>,
    /// Each new connection passes on this many of the agent's bytes. With none, it also keeps the server's.
    pub allowance: AtomicU64,
    /// The most of the agent's bytes that were ever on their way at once.
    pub most_in_flight: AtomicUsize,
    connections: Mutex<Vec<Arc<Connection>>>,
}

struct Connection {
    agent: TcpStream,
    server: TcpStream,
    allowance: AtomicU64,
    in_flight: AtomicUsize,
    /// The server is never told that the agent has gone.
    is_kept: AtomicBool,
    /// What the server sent, once it has ended.
    answered: AtomicU64,
}

impl Proxy {
    /// The agent's bytes take `delay` longer.
    pub fn start(server_port: u16, delay: Duration) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Arc::new(Self { port, delay: delay.into(), allowance: u64::MAX.into(), ..Self::default() });
        let shared = proxy.clone();
        spawn(move || {
            for agent in listener.incoming().flatten() {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) {
                    shared.clone().join(agent, server);
                }
            }
        });
        proxy
    }

    pub fn agent_options(&self) -> Vec<String> {
        remote_options(self.port)
    }

    pub fn set_delay(&self, delay: Duration) {
        *self.delay.lock().unwrap() = delay;
    }

    pub fn connections(&self) -> usize {
        self.connections.lock().unwrap().len()
    }

    /// In the connections that have ended.
    pub fn answered_bytes(&self) -> u64 {
        self.connections.lock().unwrap().iter().map(|connection| connection.answered.load(SeqCst)).sum()
    }

    /// Sets how many more of the agent's bytes a connection passes on. The rest is held back.
    pub fn allow(&self, connection: usize, bytes: u64) {
        self.connections.lock().unwrap()[connection].allowance.store(bytes, SeqCst);
    }

    pub fn cut_all(&self) {
        for connection in self.connections.lock().unwrap().iter() {
            connection.agent.shutdown(Shutdown::Both).ok();
            connection.server.shutdown(Shutdown::Both).ok();
        }
    }

    pub fn cut_for_the_agent_only(&self, connection: usize) {
        let connection = &self.connections.lock().unwrap()[connection];
        connection.is_kept.store(true, SeqCst);
        connection.agent.shutdown(Shutdown::Both).unwrap();
    }

    fn join(self: Arc<Self>, agent: TcpStream, server: TcpStream) {
        [&agent, &server].into_iter().for_each(|socket| drop(socket.set_nodelay(true)));
        let allowance = self.allowance.load(SeqCst);
        let link = Arc::new(Connection {
            agent,
            server,
            allowance: allowance.into(),
            in_flight: 0.into(),
            is_kept: false.into(),
            answered: 0.into(),
        });
        self.connections.lock().unwrap().push(link.clone());
        let ((queue, queued), [reading, writing, answering]) = (mpsc::channel(), [(); 3].map(|()| link.clone()));
        spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(len @ 1..) = (&reading.agent).read(&mut buffer) {
                self.most_in_flight.fetch_max(reading.in_flight.fetch_add(len, SeqCst) + len, SeqCst);
                queue.send((Instant::now() + *self.delay.lock().unwrap(), buffer[..len].to_vec())).ok();
            }
        });
        spawn(move || {
            for (due, bytes) in queued {
                sleep(due.saturating_duration_since(Instant::now()));
                while writing.allowance.try_update(SeqCst, SeqCst, |left| left.checked_sub(bytes.len() as u64)).is_err()
                {
                    sleep(Duration::from_millis(20));
                }
                writing.in_flight.fetch_sub(bytes.len(), SeqCst);
                (&writing.server).write_all(&bytes).ok();
            }
            if !writing.is_kept.load(SeqCst) {
                writing.server.shutdown(Shutdown::Both).ok();
            }
        });
        if allowance > 0 {
            spawn(move || {
                let (mut buffer, mut answered) = (vec![0; 256 << 10], 0);
                while let Ok(len @ 1..) = (&answering.server).read(&mut buffer)
                    && (&answering.agent).write_all(&buffer[..len]).is_ok()
                {
                    answered += len as u64;
                }
                answering.answered.store(answered, SeqCst);
                answering.agent.shutdown(Shutdown::Both).ok();
            });
        }
    }
}
