//! Where the credentials for a bucket come from. Only on request does that include a metadata service.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use crate::s3::error::Error;

const KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";
const STATIC: [(&str, Key); 3] =
    [(KEY_ID, Key::AccessKeyId), (SECRET_KEY, Key::SecretAccessKey), ("AWS_SESSION_TOKEN", Key::Token)];
/// With none of these, the library asks the instance's metadata service.
const CHAIN: [(&str, Key); 8] = [
    ("AWS_WEB_IDENTITY_TOKEN_FILE", Key::WebIdentityTokenFile),
    ("AWS_ROLE_ARN", Key::RoleArn),
    ("AWS_ROLE_SESSION_NAME", Key::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", Key::StsEndpoint),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", Key::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", Key::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", Key::ContainerAuthorizationTokenFile),
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", Key::MetadataEndpoint),
];

pub struct Credentials {
    settings: Vec<(Key, String)>,
    pub(super) is_static: bool,
}

impl Credentials {
    pub fn from_environment(with_chain: bool) -> Result<Self, Error> {
        let variable =
            |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let is_static = !with_chain || variable(KEY_ID).or_else(|| variable(SECRET_KEY)).is_some();
        if let Some(absent) = [KEY_ID, SECRET_KEY].into_iter().find(|name| is_static && variable(name).is_none()) {
            return Err(Error::NoCredentials(absent));
        }
        let mut settings = Vec::new();
        for (name, key) in if is_static { &STATIC[..] } else { &CHAIN } {
            let Some(value) = variable(name) else { continue };
            // The library panics on what cannot be in a URL or a header.
            let is_path = name.ends_with("_FILE") || *name == SECRET_KEY;
            if !is_path && !value.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Error::BadCredentials);
            }
            settings.push((
                *key,
                if *key == Key::MetadataEndpoint { value.trim_end_matches('/').to_owned() } else { value },
            ));
        }
        Ok(Self { settings, is_static })
    }

    pub(super) fn builder(&self) -> AmazonS3Builder {
        self.settings.iter().fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(*key, value))
    }
}
