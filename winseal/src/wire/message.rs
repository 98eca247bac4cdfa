//! The messages between an agent and a server, inside one SSH channel.
//!
//! None of them can overwrite, shorten, read or delete what the server holds.

use winseal_format::Digest;
use winseal_format::bytes::{ByteReader, Malformed, Put};
use winseal_format::segment::EXTENSION;
use winseal_format::text::is_plain_name;

pub const WIRE_VERSION: u16 = 2;
/// From this version on, the server sends [`ToAgent::Signer`].
pub const SIGNER_VERSION: u16 = 2;
/// From this version on, the server takes [`ToServer::AppendQuietly`].
pub const QUIET_VERSION: u16 = 2;

/// What the agent asks the SSH server to run. A forced command replaces it.
pub const REMOTE_COMMAND: &str = "winseal receive";

/// With its length, a message fits one SSH packet. This bounds what a connection makes a server hold.
const MAX_MESSAGE_BYTES: usize = (32 << 10) - 4;
pub const MAX_DATA_BYTES: usize = MAX_MESSAGE_BYTES - 17;
/// A stream counts until it is durable or given up.
pub const MAX_OPEN_STREAMS: usize = 16;
/// How many segments one connection may announce as its backlog, and one message.
pub const MAX_BACKLOG: usize = 4096;
pub const MAX_BACKLOG_A_MESSAGE: usize = 200;
const MAX_FILE_NAME_BYTES: usize = 128;

/// The server's first bytes, so that the output of some other command is recognised as such.
const GREETING: &[u8; 8] = b"winseal\n";

pub type NodeKey = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToServer<'a> {
    /// Proves the node key, by a signature of [`join_statement`].
    Join {
        version: u16,
        host: &'a str,
        node_key: NodeKey,
        signature: [u8; 64],
    },
    /// Names a file, and asks what the server has of it.
    Open {
        stream: u32,
        name: &'a str,
    },
    Append {
        stream: u32,
        offset: u64,
        bytes: &'a [u8],
    },
    /// The same, but its receipt waits for that of a later `Append`, or for up to a second.
    AppendQuietly {
        stream: u32,
        offset: u64,
        bytes: &'a [u8],
    },
    /// The segment is whole. Asks for it to be made durable now.
    Close {
        stream: u32,
    },
    /// Forgets a stream whose segment is not whole.
    Abandon {
        stream: u32,
    },
    /// The names and lengths of segments that newer ones are about to overtake.
    Backlog(Vec<(&'a str, u64)>),
    /// Asks for all that has arrived to be made durable now.
    Sync,
}

/// What a server has of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    pub len: u64,
    pub digest: Digest,
    /// It takes no more bytes.
    pub is_whole: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToAgent<'a> {
    /// The highest version that the server speaks.
    Hello {
        version: u16,
        challenge: [u8; 32],
    },
    /// Just before `Welcome`: the key that signs the manifests.
    Signer {
        key: [u8; 32],
    },
    Welcome,
    Have {
        stream: u32,
        held: Held,
    },
    Received {
        stream: u32,
        len: u64,
    },
    Durable {
        stream: u32,
        len: u64,
    },
    /// The segment is durable, and recorded as whole.
    Closed {
        stream: u32,
    },
    /// The last message of a connection.
    Refused {
        reason: &'a str,
    },
}

pub fn join_statement(challenge: &[u8; 32], host: &str) -> Vec<u8> {
    [b"winseal join", &challenge[..], host.as_bytes()].concat()
}

pub fn is_segment_name(name: &str) -> bool {
    name.len() <= MAX_FILE_NAME_BYTES
        && is_plain_name(name)
        && name.rsplit_once('.').is_some_and(|(_, end)| end == EXTENSION)
}

/// The name under which an agent ships a segment of which the server holds `copy` differing copies.
pub fn name_of_copy(name: &str, copy: u32) -> String {
    match copy {
        0 => name.to_owned(),
        _ => format!("{}{copy}.{EXTENSION}", name.trim_end_matches(EXTENSION)),
    }
}

impl<'a> ToServer<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = ByteReader(message);
        let parsed = match reader.u8()? {
            1 => Self::Join {
                version: reader.u16()?,
                host: reader.text()?,
                node_key: reader.array()?,
                signature: reader.array()?,
            },
            2 => Self::Open { stream: reader.u32()?, name: reader.text()? },
            3 => Self::Append { stream: reader.u32()?, offset: reader.u64()?, bytes: reader.string()? },
            4 => Self::Close { stream: reader.u32()? },
            5 => Self::Abandon { stream: reader.u32()? },
            6 => {
                let count = reader.count(MAX_BACKLOG_A_MESSAGE)?;
                Self::Backlog((0..count).map(|_| Ok((reader.text()?, reader.u64()?))).collect::<Result<_, _>>()?)
            }
            7 => Self::Sync,
            8 => Self::AppendQuietly { stream: reader.u32()?, offset: reader.u64()?, bytes: reader.string()? },
            _ => return Err(Malformed),
        };
        reader.finish().map(|()| parsed)
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        match self {
            Self::Join { version, host, node_key, signature } => {
                put_message(output, 1, &[&version.to_le_bytes()], Some(host.as_bytes()), &[node_key, signature]);
            }
            Self::Open { stream, name } => put_message(output, 2, &[&stream.to_le_bytes()], Some(name.as_bytes()), &[]),
            Self::Append { stream, offset, bytes } | Self::AppendQuietly { stream, offset, bytes } => {
                let kind = if matches!(self, Self::Append { .. }) { 3 } else { 8 };
                put_message(output, kind, &[&stream.to_le_bytes(), &offset.to_le_bytes()], Some(bytes), &[]);
            }
            Self::Close { stream } => put_message(output, 4, &[&stream.to_le_bytes()], None, &[]),
            Self::Abandon { stream } => put_message(output, 5, &[&stream.to_le_bytes()], None, &[]),
            Self::Backlog(segments) => {
                let mut list = Vec::new();
                list.put_varint(segments.len() as u64);
                for (name, len) in segments {
                    list.put_string(name.as_bytes());
                    list.extend(len.to_le_bytes());
                }
                put_message(output, 6, &[&list], None, &[]);
            }
            Self::Sync => put_message(output, 7, &[], None, &[]),
        }
    }
}

impl<'a> ToAgent<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = ByteReader(message);
        let parsed = match reader.u8()? {
            129 if reader.array()? == *GREETING => Self::Hello { version: reader.u16()?, challenge: reader.array()? },
            130 => Self::Welcome,
            131 => Self::Have {
                stream: reader.u32()?,
                held: Held { len: reader.u64()?, digest: reader.array()?, is_whole: reader.count(1)? == 1 },
            },
            132 => Self::Received { stream: reader.u32()?, len: reader.u64()? },
            133 => Self::Durable { stream: reader.u32()?, len: reader.u64()? },
            134 => Self::Refused { reason: reader.text()? },
            135 => Self::Closed { stream: reader.u32()? },
            136 => Self::Signer { key: reader.array()? },
            _ => return Err(Malformed),
        };
        reader.finish().map(|()| parsed)
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        match self {
            Self::Hello { version, challenge } => {
                put_message(output, 129, &[GREETING, &version.to_le_bytes(), challenge], None, &[])
            }
            Self::Signer { key } => put_message(output, 136, &[key], None, &[]),
            Self::Welcome => put_message(output, 130, &[], None, &[]),
            Self::Have { stream, held: Held { len, digest, is_whole } } => put_message(
                output,
                131,
                &[&stream.to_le_bytes(), &len.to_le_bytes(), digest, &[u8::from(*is_whole)]],
                None,
                &[],
            ),
            Self::Received { stream, len } => {
                put_message(output, 132, &[&stream.to_le_bytes(), &len.to_le_bytes()], None, &[])
            }
            Self::Durable { stream, len } => {
                put_message(output, 133, &[&stream.to_le_bytes(), &len.to_le_bytes()], None, &[])
            }
            Self::Closed { stream } => put_message(output, 135, &[&stream.to_le_bytes()], None, &[]),
            Self::Refused { reason } => put_message(output, 134, &[], Some(reason.as_bytes()), &[]),
        }
    }
}

pub(super) fn put_message(output: &mut Vec<u8>, kind: u8, before: &[&[u8]], string: Option<&[u8]>, after: &[&[u8]]) {
    let start = output.len();
    output.extend([0, 0, 0, 0, kind]);
    before.iter().for_each(|part| output.extend_from_slice(part));
    string.into_iter().for_each(|string| output.put_string(string));
    after.iter().for_each(|part| output.extend_from_slice(part));
    let len = (output.len() - start - 4) as u32;
    output[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

/// Splits the bytes of a channel into messages.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    /// The buffer to append received bytes to, once [`Self::next_message`] has no more.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        // Room for the rest of a message, without growing past two of them.
        self.bytes.reserve_exact(MAX_MESSAGE_BYTES + 4);
        &mut self.bytes
    }

    /// Whether a whole message is waiting. One that is too long is refused as soon as it says so.
    pub fn has_message(&self) -> Result<bool, Malformed> {
        let mut reader = ByteReader(&self.bytes[self.taken..]);
        match reader.u32() {
            Ok(len) if len as usize > MAX_MESSAGE_BYTES => Err(Malformed),
            len => Ok(len.is_ok_and(|len| len as usize <= reader.0.len())),
        }
    }

    pub fn next_message(&mut self) -> Result<Option<&[u8]>, Malformed> {
        if !self.has_message()? {
            return Ok(None);
        }
        let message = ByteReader(&self.bytes[self.taken..]).string()?;
        self.taken += 4 + message.len();
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_arriving_a_byte_at_a_time() {
        let sent = [
            ToServer::Join { version: 1, host: "web-1", node_key: [1; 32], signature: [2; 64] },
            ToServer::Open { stream: 7, name: "a.wseg" },
            ToServer::Append { stream: 7, offset: 1 << 40, bytes: b"bytes" },
            ToServer::AppendQuietly { stream: 7, offset: 5, bytes: b"more" },
            ToServer::Close { stream: 7 },
            ToServer::Abandon { stream: 8 },
            ToServer::Backlog(vec![("a.wseg", 1), ("b.wseg", 2)]),
        ];
        let mut channel = Vec::new();
        sent.iter().for_each(|message| message.write(&mut channel));
        let (mut inbox, mut expected) = (Inbox::default(), sent.iter());
        for byte in channel {
            inbox.buffer().push(byte);
            if let Some(message) = inbox.next_message().unwrap() {
                assert_eq!(ToServer::parse(message).as_ref().ok(), expected.next());
            }
        }
        assert_eq!(expected.next(), None);
    }

    #[test]
    fn an_oversized_message_is_refused_by_its_length() {
        let mut inbox = Inbox::default();
        inbox.buffer().extend(u32::MAX.to_le_bytes());
        assert_eq!(inbox.next_message(), Err(Malformed));
    }
}
