//! Requests over HTTP and HTTPS.

use std::error::Error as _;
use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use url::Url;
use winseal_format::text::printable;

const ANSWER_TIME: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it answers {0}")]
    Status(reqwest::StatusCode),
    #[error("its answer is over 1 MiB")]
    TooLong,
    #[error("{0}")]
    Network(String),
}

impl From<reqwest::Error> for Error {
    /// Only the last cause says what happened, and the first would repeat a password in the address.
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::Network(printable(&cause.map_or_else(|| error.to_string(), ToString::to_string)))
    }
}

/// Call it before any client is made.
#[expect(
    deprecated,
    reason = "what is sent is encrypted or public already, and a second TLS library would double the build"
)]
pub fn choose_cryptography() {
    // It fails only if it has been done before.
    rustls::crypto::ring::default_provider().install_default().ok();
}

/// For a short answer.
pub async fn post(url: &Url, content_type: &str, body: Vec<u8>) -> Result<Vec<u8>, Error> {
    choose_cryptography();
    let client = reqwest::Client::builder().timeout(ANSWER_TIME);
    // The system's certificates may be absent, and plain HTTP needs none.
    let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client }.build()?;
    let mut response = client.post(url.clone()).header(CONTENT_TYPE, content_type).body(body).send().await?;
    if !response.status().is_success() {
        return Err(Error::Status(response.status()));
    }
    let mut answer = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        answer.extend(chunk);
        if answer.len() > MAX_ANSWER_BYTES {
            return Err(Error::TooLong);
        }
    }
    Ok(answer)
}
