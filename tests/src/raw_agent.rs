//! Speaks the wire protocol to `winseal receive` by hand, as no honest agent would.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use ring::signature::{Ed25519KeyPair, KeyPair};
use winseal::wire::message::{Inbox, ToAgent, ToServer, join_statement};

use crate::Scratch;

pub struct RawAgent {
    receiver: Child,
    inbox: Inbox,
    pub challenge: [u8; 32],
}

impl RawAgent {
    /// Stores into `store`.
    pub fn connect(scratch: &Scratch, options: &[&str]) -> Self {
        Self::over(
            &mut scratch.winseal(&[&["receive", "--dir", "store", "--authorized-keys", "none"], options].concat()),
        )
        .unwrap()
    }

    /// Speaks on the command's stdin and stdout. `Err` has the reason for which it was not greeted.
    pub fn over(command: &mut Command) -> Result<Self, String> {
        let receiver = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut agent = Self { receiver, inbox: Inbox::default(), challenge: [0; 32] };
        agent.challenge = match agent.hear() {
            ToAgent::Hello { challenge, .. } => challenge,
            ToAgent::Refused { reason } => return Err(reason.to_owned()),
            _ => panic!("no greeting"),
        };
        Ok(agent)
    }

    /// Sends the proof of a node key, and does not wait for the answer.
    pub fn join(scratch: &Scratch, options: &[&str], host: &str, key_seed: u8) -> Self {
        Self::join_with_key(scratch, options, host, [key_seed; 32])
    }

    pub fn join_with_key(scratch: &Scratch, options: &[&str], host: &str, seed: [u8; 32]) -> Self {
        let mut agent = Self::connect(scratch, options);
        agent.prove(host, seed);
        agent
    }

    /// In version 1 of the protocol, as the first release does.
    pub fn prove(&mut self, host: &str, seed: [u8; 32]) {
        let key = Ed25519KeyPair::from_seed_unchecked(&seed).unwrap();
        let signature = key.sign(&join_statement(&self.challenge, host)).as_ref().try_into().unwrap();
        let node_key = key.public_key().as_ref().try_into().unwrap();
        self.send(&ToServer::Join { version: 1, host, node_key, signature });
    }

    pub fn send(&mut self, message: &ToServer) {
        let mut bytes = Vec::new();
        message.write(&mut bytes);
        self.send_bytes(&bytes);
    }

    /// The receiver may have hung up already.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.receiver.stdin.as_mut().unwrap().write_all(bytes).ok();
    }

    pub fn hear(&mut self) -> ToAgent<'_> {
        while !self.inbox.has_message().unwrap() {
            let mut buffer = [0; 4096];
            let len = self.receiver.stdout.as_mut().unwrap().read(&mut buffer).unwrap();
            assert!(len > 0, "the receiver hung up without a word");
            self.inbox.buffer().extend(&buffer[..len]);
        }
        ToAgent::parse(self.inbox.next_message().unwrap().unwrap()).unwrap()
    }

    /// Passes over answers until one is wanted, which must not be a refusal.
    #[track_caller]
    pub fn hear_until(&mut self, is_wanted: impl Fn(&ToAgent) -> bool) {
        loop {
            match self.hear() {
                answer if is_wanted(&answer) => return,
                ToAgent::Refused { reason } => panic!("refused: {reason}"),
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn is_refused(mut self, words: &str) {
        self.hear_until(|answer| matches!(answer, ToAgent::Refused { reason } if reason.contains(words)));
    }

    /// Sends a whole segment and waits until it is closed.
    pub fn store(&mut self, name: &str, bytes: &[u8]) {
        self.send(&ToServer::Open { stream: 99, name });
        for (position, bytes) in bytes.chunks(16 << 10).enumerate() {
            self.send(&ToServer::Append { stream: 99, offset: (position as u64) << 14, bytes });
        }
        self.send(&ToServer::Close { stream: 99 });
        self.hear_until(|answer| *answer == ToAgent::Closed { stream: 99 });
    }
}

impl Drop for RawAgent {
    /// Hangs up, and lets the receiver record that.
    fn drop(&mut self) {
        self.receiver.wait().unwrap();
    }
}
