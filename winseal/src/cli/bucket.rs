//! The options that say how to reach a bucket.

#[derive(clap::Args)]
#[group(id = "bucket")]
pub struct Args {
    /// The storage's address [default: AWS]
    #[arg(long, value_name = "URL", env = "AWS_ENDPOINT_URL", help_heading = "Bucket")]
    endpoint: Option<String>,
    /// The bucket's region
    #[arg(long, env = "AWS_REGION", default_value = "us-east-1", help_heading = "Bucket")]
    region: String,
    /// Without AWS_ACCESS_KEY_ID, use a web identity, a container's role or the instance's role
    #[arg(long, help_heading = "Bucket")]
    credential_chain: bool,
}

#[cfg(feature = "s3")]
impl Args {
    pub fn access(&self) -> anyhow::Result<crate::s3::Access> {
        let credentials = crate::s3::Credentials::from_environment(self.credential_chain)?;
        Ok(crate::s3::Access { endpoint: self.endpoint.clone(), region: self.region.clone(), credentials })
    }
}

#[cfg(not(feature = "s3"))]
pub const NO_S3: &str = "this winseal was built without S3; build it with the `s3` feature";
