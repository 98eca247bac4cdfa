//! A bucket in S3-compatible storage.

mod credentials;
mod error;
pub mod layout;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AwsAuthorizer, Checksum};
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::header::{HeaderMap, HeaderValue};

pub use credentials::Credentials;
pub use error::Error;
pub use layout::Object;

/// `s3://BUCKET/PREFIX`.
#[derive(Clone, Debug)]
pub struct Location {
    bucket: String,
    prefix: Path,
}

pub struct Access {
    /// AWS's own, if there is none.
    pub endpoint: Option<String>,
    pub region: String,
    pub credentials: Credentials,
}

/// What a bucket does about Object Lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locking {
    Unavailable,
    OnRequest,
    /// It has a default retention, which applies to each new object.
    ByDefault,
}

pub struct Lock {
    pub is_compliance: bool,
    /// Nanoseconds since 1970.
    pub until: i64,
}

pub struct Bucket {
    store: AmazonS3,
    prefix: Path,
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rest = text.trim().strip_prefix("s3://").unwrap_or_default();
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = Path::parse(prefix).ok().filter(|_| winseal_format::text::is_plain_name(bucket));
        prefix
            .map(|prefix| Self { bucket: bucket.to_owned(), prefix })
            .ok_or_else(|| "write it as s3://BUCKET/PREFIX".to_owned())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(format!("s3://{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}

impl Access {
    fn client_options(&self) -> ClientOptions {
        crate::http::choose_cryptography();
        // The system's certificates may be absent. A role can need them even if the storage does not.
        let is_plain = self.credentials.is_static && self.endpoint.as_ref().is_some_and(|it| it.starts_with("http://"));
        // A segment may take minutes on a slow link. Only an endpoint that says http:// is reached without TLS.
        let options = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(900));
        options.with_no_system_certificates(is_plain)
    }

    pub async fn locking(&self, location: &Location) -> Result<Locking, Error> {
        let endpoint = self.checked_endpoint()?;
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        let address = format!("{endpoint}/{}?object-lock=", location.bucket);
        *request.uri_mut() = address.parse().map_err(|_| Error::BadEndpoint(endpoint.clone()))?;
        let credential = self.open(location, None)?.store.credentials().get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", &self.region).try_authorize(&mut request, None)?;
        let unreachable = |cause| Error::Unreachable(endpoint.clone(), cause);
        let response =
            ReqwestConnector::default().connect(&self.client_options())?.execute(request).await.map_err(unreachable)?;
        let status = response.status();
        let body = String::from_utf8_lossy(&response.into_body().bytes().await.map_err(unreachable)?).into_owned();
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
        match status.as_u16() {
            200 if body.contains("<DefaultRetention>") => Ok(Locking::ByDefault),
            200 if body.contains("<ObjectLockEnabled>Enabled<") => Ok(Locking::OnRequest),
            404 if code == "NoSuchBucket" => Err(Error::NoBucket(location.bucket.clone())),
            200 | 404 | 405 | 501 => Ok(Locking::Unavailable),
            _ => Err(Error::LockingUnknown(format!("{status} {code}"))),
        }
    }

    /// `lock` applies to every object that is put.
    pub fn open(&self, location: &Location, lock: Option<&Lock>) -> Result<Bucket, Error> {
        let mut headers = HeaderMap::new();
        let builder = self
            .credentials
            .builder()
            .with_endpoint(self.checked_endpoint()?)
            .with_region(&self.region)
            .with_bucket_name(&location.bucket)
            // Object Lock takes no object without one.
            .with_checksum_algorithm(Checksum::SHA256)
            .with_retry(RetryConfig { max_retries: 5, ..RetryConfig::default() });
        if let Some(lock) = lock {
            let (mode, until) = (
                if lock.is_compliance { "COMPLIANCE" } else { "GOVERNANCE" },
                winseal_format::text::short_time(lock.until),
            );
            headers.insert("x-amz-object-lock-mode", HeaderValue::from_static(mode));
            headers.insert("x-amz-object-lock-retain-until-date", until.parse().expect("a time is ASCII"));
        }
        let store = builder.with_client_options(self.client_options().with_default_headers(headers)).build()?;
        Ok(Bucket { store, prefix: location.prefix.clone() })
    }

    /// The library panics on what cannot be in a URL or a header.
    fn checked_endpoint(&self) -> Result<String, Error> {
        if !self.region.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::BadCredentials);
        }
        let endpoint = self.endpoint.clone().unwrap_or_else(|| format!("https://s3.{}.amazonaws.com", self.region));
        let url = reqwest::Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.map(|url| url.as_str().trim_end_matches('/').to_owned()).ok_or(Error::BadEndpoint(endpoint))
    }
}

impl Bucket {
    /// The objects in a folder and below it.
    pub async fn list(&self, folder: &str) -> Result<Vec<Object>, Error> {
        let objects: Vec<_> = self.store.list(Some(&self.path(folder))).try_collect().await?;
        Ok(self.objects(&objects))
    }

    /// The objects and the folders that are directly under the prefix.
    pub async fn list_top(&self) -> Result<(Vec<Object>, Vec<String>), Error> {
        let top = self.store.list_with_delimiter(Some(&self.prefix)).await?;
        Ok((self.objects(&top.objects), top.common_prefixes.iter().filter_map(|path| self.key(path)).collect()))
    }

    pub async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<(), Error> {
        Ok(self.store.put(&self.path(key), bytes.into()).await.map(drop)?)
    }

    pub async fn get(&self, key: &str, range: Range<u64>) -> Result<Vec<u8>, Error> {
        Ok(self.store.get_range(&self.path(key), range).await?.into())
    }

    fn objects(&self, listed: &[ObjectMeta]) -> Vec<Object> {
        let object = |it: &ObjectMeta| {
            Some(Object { key: self.key(&it.location)?, len: it.size, modified: it.last_modified.timestamp() })
        };
        listed.iter().filter_map(object).collect()
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }

    fn key(&self, path: &Path) -> Option<String> {
        Some(path.prefix_match(&self.prefix)?.collect::<Path>().into())
    }
}
