//! What can go wrong with a bucket.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not an endpoint; write it as https://HOST or http://HOST:PORT")]
    BadEndpoint(String),
    #[error("the credentials or the region hold a character that cannot be in them; copy them again")]
    BadCredentials,
    #[error("{0} is not set; winseal looks for credentials elsewhere only with --credential-chain")]
    NoCredentials(&'static str),
    #[error("there is no bucket {0}; create it, with Object Lock if the storage has that")]
    NoBucket(String),
    #[error(
        "the storage does not say whether the bucket has Object Lock ({0}); check the credentials and the region, and allow s3:GetBucketObjectLockConfiguration"
    )]
    LockingUnknown(String),
    #[error("cannot reach {0}; check --endpoint")]
    Unreachable(String, #[source] object_store::client::HttpError),
    #[error("{0}")]
    Storage(String),
}

impl From<object_store::Error> for Error {
    /// Its text has that of its own sources, but not always that of the HTTP client's.
    fn from(error: object_store::Error) -> Self {
        let (text, cause) = (error.to_string(), anyhow::Error::from(error).root_cause().to_string());
        Self::Storage(if text.contains(&cause) { text } else { format!("{text}: {cause}") })
    }
}
