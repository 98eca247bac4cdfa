//! Small HTTP servers on loopback: a mock of any service, and a proxy.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::spawn;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

pub struct HttpServer {
    pub port: u16,
    /// The first line and the headers of each request so far.
    heads: Arc<Mutex<Vec<String>>>,
}

/// From a request's head and body to a status and a body.
pub trait Answer: Fn(&str, &[u8]) -> (u16, Vec<u8>) + Send + Sync + 'static {}
impl<F: Fn(&str, &[u8]) -> (u16, Vec<u8>) + Send + Sync + 'static> Answer for F {}

impl HttpServer {
    pub fn start(answer: impl Answer) -> Self {
        Self::listen(move |socket, heads| exchange(socket, heads, &answer))
    }

    #[expect(deprecated, reason = "it is the provider that the binary has")]
    pub fn start_with_tls(certificate: &Path, key: &Path, answer: impl Answer) -> Self {
        let (chain, key) = (CertificateDer::from_pem_file(certificate), PrivateKeyDer::from_pem_file(key));
        let config = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![chain.unwrap()], key.unwrap());
        let config = Arc::new(config.unwrap());
        Self::listen(move |socket, heads| {
            exchange(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket), heads, &answer);
        })
    }

    /// It opens tunnels to loopback, for a request that has this header.
    pub fn proxy(wanted: &'static str) -> Self {
        Self::listen(move |mut client, heads| {
            let head = read_head(&mut BufReader::new(&client), heads);
            let port = head.strip_prefix("CONNECT 127.0.0.1:").and_then(|rest| rest.split(' ').next()?.parse().ok());
            let Some(port) = port.filter(|_| head.contains(wanted)) else {
                return drop(client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n"));
            };
            // The server's first bytes come in one piece with the answer.
            let (server, mut first) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 4]);
            (&server).read_exact(&mut first).unwrap();
            client
                .write_all(&[b"HTTP/1.0 200 Connection established\r\nVia: test\r\n\r\n", &first[..]].concat())
                .unwrap();
            let pass = |mut from: &TcpStream, mut to: &TcpStream| {
                std::io::copy(&mut from, &mut to).ok();
                to.shutdown(Shutdown::Both).ok();
            };
            std::thread::scope(|scope| {
                scope.spawn(|| pass(&client, &server));
                pass(&server, &client);
            });
        })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }

    fn listen(serve: impl Fn(TcpStream, &Mutex<Vec<String>>) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), heads: Arc::default() };
        let shared = Arc::new((serve, server.heads.clone()));
        spawn(move || {
            for socket in listener.incoming().flatten() {
                let shared = shared.clone();
                spawn(move || shared.0(socket, &shared.1));
            }
        });
        server
    }
}

fn exchange(stream: impl Read + Write, heads: &Mutex<Vec<String>>, answer: &impl Answer) {
    let mut stream = BufReader::new(stream);
    let head = read_head(&mut stream, heads);
    let len = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; len.unwrap_or(0)];
    stream.read_exact(&mut body).unwrap();
    let (status, body) = answer(&head, &body);
    let head = format!("HTTP/1.1 {status} Answer\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    stream.get_mut().write_all(&[head.into_bytes(), body].concat()).and_then(|()| stream.get_mut().flush()).ok();
}

fn read_head(stream: &mut impl BufRead, heads: &Mutex<Vec<String>>) -> String {
    let head = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    heads.lock().unwrap().push(head.clone());
    head
}
