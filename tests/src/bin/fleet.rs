//! The senders of `cargo xtask bench fleet`: `fleet PORT SENDERS QUIET_SECONDS FLOOD_SECONDS`, in a folder with keys.
//!
//! They speak the real protocol over SSH, without probes. It prints its measurements as JSON.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ring::signature::{Ed25519KeyPair, KeyPair};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use winseal::ssh::client::{Client, Connection};
use winseal::wire::message::{Inbox, MAX_DATA_BYTES, REMOTE_COMMAND, ToAgent, ToServer, join_statement};

const CHUNKS_A_SEGMENT: usize = 128;

struct Sender {
    connection: Connection,
    inbox: Inbox,
    /// Of the segment that is open as stream 0.
    len: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let numbers: Vec<u64> = std::env::args().skip(1).map(|word| word.parse().unwrap()).collect();
    let remote = format!("ssh://logs@127.0.0.1:{}", numbers[0]).parse().unwrap();
    let client = Arc::new(Client::new(remote, Path::new("agent.key"), Path::new("known_hosts")).unwrap());
    let (flood_until, mut senders) = (watch::Sender::new(None), JoinSet::new());
    let (began, quiet_phase) = (Instant::now(), Duration::from_secs(numbers[2]));
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    for number in 0..numbers[1] {
        senders.spawn(Sender::join(&client, &format!("node-{number}")).await.run(flood_until.subscribe()));
    }

    let joining = began.elapsed().as_secs();
    let mut probe = Sender::join(&client, "probe").await;
    let quiet = probe.round_trips(quiet_phase).await;
    // One stops in the middle of a message. The other goes on sending and reads nothing.
    let (mut mute, mut deaf) = (Sender::join(&client, "mute").await, Sender::join(&client, "deaf").await);
    mute.connection.stream.write_all(&[200, 0, 0, 0, 3]).await.unwrap();
    while timeout(Duration::from_millis(500), deaf.append(MAX_DATA_BYTES / 4)).await.is_ok() {}
    let with_stalled = probe.round_trips(quiet_phase).await;

    let began = Instant::now();
    flood_until.send_replace(Some(began + Duration::from_secs(numbers[3])));
    let sent = senders.join_all().await;
    let (bytes, seconds) = (sent.iter().sum::<u64>(), began.elapsed().as_secs_f64());
    let share = json!([sent.iter().min(), sent.iter().max()]);
    println!(
        "{}",
        json!({"joining": joining, "quiet": quiet, "with_stalled": with_stalled, "bytes": bytes, "seconds": seconds, "share": share})
    );
}

impl Sender {
    async fn join(client: &Client, host: &str) -> Self {
        let (mut connection, mut inbox) = (client.connect(REMOTE_COMMAND).await.unwrap(), Inbox::default());
        inbox.buffer().append(&mut connection.first_bytes);
        let ToAgent::Hello { challenge, .. } = hear(&mut connection.stream, &mut inbox).await else {
            panic!("no greeting")
        };
        let key = Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap();
        let signature = key.sign(&join_statement(&challenge, host)).as_ref().try_into().unwrap();
        // Version 1, as the first release has it.
        let join =
            ToServer::Join { version: 1, host, node_key: key.public_key().as_ref().try_into().unwrap(), signature };
        connection.stream.write_all(&encode(&[join, ToServer::Open { stream: 0, name: "0.wseg" }])).await.unwrap();
        while !matches!(hear(&mut connection.stream, &mut inbox).await, ToAgent::Have { .. }) {}
        Self { connection, inbox, len: 0 }
    }

    async fn append(&mut self, len: usize) {
        let message = encode(&[ToServer::Append { stream: 0, offset: self.len, bytes: &vec![1; len] }]);
        self.connection.stream.write_all(&message).await.unwrap();
        self.len += len as u64;
    }

    async fn round_trip(&mut self) -> f64 {
        let began = Instant::now();
        self.append(100).await;
        while !matches!(hear(&mut self.connection.stream, &mut self.inbox).await, ToAgent::Received { .. }) {}
        began.elapsed().as_secs_f64()
    }

    /// The median and the 99th percentile, in milliseconds.
    async fn round_trips(&mut self, duration: Duration) -> Value {
        let (began, mut times) = (Instant::now(), Vec::new());
        while began.elapsed() < duration {
            times.push(self.round_trip().await * 1e3);
            sleep(Duration::from_millis(2)).await;
        }
        times.sort_by(f64::total_cmp);
        json!([times[times.len() / 2], times[times.len() * 99 / 100]])
    }

    /// Sends a heartbeat's worth each second, then as much as it can. Returns how much of that is durable.
    async fn run(mut self, mut flood_until: watch::Receiver<Option<Instant>>) -> u64 {
        while timeout(Duration::from_secs(1), flood_until.changed()).await.is_err() {
            self.round_trip().await;
        }
        let (until, chunk) = (flood_until.borrow().unwrap(), vec![1; MAX_DATA_BYTES]);
        let (mut incoming, mut outgoing) = tokio::io::split(&mut self.connection.stream);
        let (closed, mut sent) = (watch::Sender::new(0), 0);
        let listen = async {
            loop {
                if let ToAgent::Closed { .. } = hear(&mut incoming, &mut self.inbox).await {
                    closed.send_modify(|count| *count += 1);
                }
            }
        };
        let send = async {
            let mut stream = 0;
            while Instant::now() < until {
                stream += 1;
                outgoing
                    .write_all(&encode(&[ToServer::Open { stream, name: &format!("{stream}.wseg") }]))
                    .await
                    .unwrap();
                for offset in (0..CHUNKS_A_SEGMENT)
                    .map(|index| (index * chunk.len()) as u64)
                    .take_while(|_| Instant::now() < until)
                {
                    outgoing.write_all(&encode(&[ToServer::Append { stream, offset, bytes: &chunk }])).await.unwrap();
                    sent += chunk.len() as u64;
                }
                outgoing.write_all(&encode(&[ToServer::Close { stream }])).await.unwrap();
            }
            closed.subscribe().wait_for(|count| *count == stream).await.unwrap();
        };
        tokio::select! {
            () = send => sent,
            never = listen => never,
        }
    }
}

fn encode(messages: &[ToServer]) -> Vec<u8> {
    let mut bytes = Vec::new();
    messages.iter().for_each(|message| message.write(&mut bytes));
    bytes
}

async fn hear<'a>(incoming: &mut (impl AsyncRead + Unpin), inbox: &'a mut Inbox) -> ToAgent<'a> {
    while !inbox.has_message().unwrap() {
        assert!(incoming.read_buf(inbox.buffer()).await.unwrap() > 0, "the server hung up");
    }
    match ToAgent::parse(inbox.next_message().unwrap().unwrap()).unwrap() {
        ToAgent::Refused { reason } => panic!("refused: {reason}"),
        message => message,
    }
}
