//! An HTTP proxy, which opens a tunnel with `CONNECT`.

use std::io;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use url::{Host, Url};

use crate::ssh::Remote;

const MAX_ANSWER_BYTES: u64 = 16 << 10;

/// `http://USER:PASSWORD@HOST:PORT`.
#[derive(Clone)]
pub struct Proxy {
    pub host: String,
    pub port: u16,
    /// As `Proxy-Authorization` has them.
    credentials: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the proxy wants a user and a password, or other ones; write it as http://USER:PASSWORD@HOST:PORT")]
    Unauthorized,
    #[error("the proxy answers {0} to a tunnel to {1}; check that it allows CONNECT to that port")]
    Refused(u16, String),
    #[error("the proxy does not answer in HTTP; check --proxy")]
    NotHttp,
    #[error("{0}")]
    Network(#[from] io::Error),
}

impl FromStr for Proxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http" && url.path() == "/")?;
            let host = match url.host()? {
                Host::Ipv6(address) => address.to_string(),
                host => host.to_string(),
            };
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let credentials =
                (login != ":").then(|| BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login))));
            Some(Self { host, port: url.port_or_known_default()?, credentials })
        };
        parse().ok_or("write --proxy as http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")
    }
}

impl Proxy {
    /// What follows the proxy's answer stays in `stream`: an SSH server speaks first.
    pub async fn tunnel(
        &self,
        stream: &mut (impl AsyncBufRead + AsyncWrite + Unpin),
        to: &Remote,
    ) -> Result<(), Error> {
        let address = to.address();
        let login = self.credentials.iter().map(|credentials| format!("Proxy-Authorization: Basic {credentials}\r\n"));
        let request = format!("CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{}\r\n", login.collect::<String>());
        stream.write_all(request.as_bytes()).await?;
        let (mut answer, mut stream) = (Vec::new(), stream.take(MAX_ANSWER_BYTES));
        while stream.read_until(b'\n', &mut answer).await? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut response = httparse::Response::new(&mut headers);
            if response.parse(&answer).map_err(|_| Error::NotHttp)?.is_complete() {
                return match response.code.unwrap_or_default() {
                    200..300 => Ok(()),
                    407 => Err(Error::Unauthorized),
                    status => Err(Error::Refused(status, address)),
                };
            }
        }
        Err(Error::NotHttp)
    }
}
