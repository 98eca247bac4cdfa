//! A TCP connection that can be ended from outside the task that uses it.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::TcpStream;

/// It shares one descriptor with its [`Hangup`].
pub struct Socket(Arc<Mutex<TcpStream>>);

/// Closes a connection when dropped, even if russh's task is stuck writing to it.
pub struct Hangup(Socket);

/// Unbuffered, russh would read each packet in two calls.
pub fn guard(stream: TcpStream) -> io::Result<(BufReader<Socket>, Hangup)> {
    // A record must not wait for the next one.
    stream.set_nodelay(true)?;
    let shared = Arc::new(Mutex::new(stream));
    Ok((BufReader::new(Socket(shared.clone())), Hangup(Socket(shared))))
}

impl Socket {
    fn stream(&self) -> MutexGuard<'_, TcpStream> {
        self.0.lock().expect("no holder panics")
    }
}

impl Drop for Hangup {
    fn drop(&mut self) {
        rustix::net::shutdown(&*self.0.stream(), rustix::net::Shutdown::Both).ok();
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream()).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.stream()).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream()).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream()).poll_shutdown(context)
    }
}
