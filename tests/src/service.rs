//! A process that a test starts and watches, and that ends with the test.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU16, Ordering};

use rustix::process::{Pid, Signal, kill_process};

use crate::wait_until;

pub struct Service {
    process: Child,
    messages: PathBuf,
}

/// A port of loopback that is free. It is below those that the kernel hands out, so it stays free.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next =
        || 12_000 + ((std::process::id() * 211 + u32::from(TAKEN.fetch_add(1, Ordering::Relaxed))) % 20_000) as u16;
    std::iter::repeat_with(next).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl Service {
    /// Its stderr goes to the file `messages`.
    pub fn spawn(command: &mut Command, messages: PathBuf) -> Self {
        let process = command.stderr(File::create(&messages).unwrap()).spawn();
        Self { process: process.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")), messages }
    }

    pub fn messages(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.messages).unwrap()).into_owned()
    }

    pub fn wait_for_message(&mut self, words: &str) {
        self.wait_for_messages(words, 1);
    }

    pub fn wait_for_messages(&mut self, words: &str, count: usize) {
        wait_until(&format!("{} has {words:?}", self.messages.display()), || {
            let has_ended = self.has_ended();
            let messages = self.messages();
            let is_there = messages.matches(words).count() >= count;
            assert!(is_there || !has_ended, "it ended without saying {words:?}: {messages}");
            is_there
        });
    }

    pub fn has_ended(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("a process ends", || self.has_ended());
        self.process.wait().unwrap()
    }

    /// Asserts that the signal ends it with status 0.
    pub fn stop_with(&mut self, signal: Signal) {
        self.signal(signal);
        let status = self.wait();
        assert!(status.success(), "{status}: {}", self.messages());
    }

    pub fn kill(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }

    /// The status and body of a page at its `--metrics` address.
    pub fn get(&self, path: &str) -> (u16, String) {
        let messages = self.messages();
        let address = messages.split_once("metrics are at http://").unwrap().1.split_once('/').unwrap().0;
        let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        write!(socket, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    /// The value of the first metric that starts like this.
    pub fn metric(&self, start: &str) -> Option<f64> {
        self.get("/metrics").1.lines().find(|line| line.starts_with(start))?.rsplit(' ').next()?.parse().ok()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.kill();
    }
}
