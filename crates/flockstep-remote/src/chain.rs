//! Profiles and roles, which Amazon's own library finds as its tools do.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::meta::region::ProvideRegion;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use tokio::sync::Mutex;

use crate::Requests;

/// Credentials are renewed this long before they expire.
const MARGIN: Duration = Duration::from_mins(4);
/// A profile may name a program, which may hang.
const PATIENCE: Duration = Duration::from_mins(1);

static LOOKUPS: Requests = Requests::new("flockstep-aws", 1);

/// Gives `builder` what it lacks of a region, an endpoint and credentials.
pub(crate) fn complete(builder: AmazonS3Builder) -> Result<AmazonS3Builder, String> {
    LOOKUPS.wait(look_up(builder)).map_err(|error| error.to_string())?
}

async fn look_up(mut builder: AmazonS3Builder) -> Result<AmazonS3Builder, String> {
    let given = |keys: &[Key]| keys.iter().find_map(|key| builder.get_config_value(key));
    let has_key = given(&[Key::AccessKeyId]).is_some();
    let has_endpoint = given(&[Key::S3Endpoint, Key::Endpoint]).is_some();
    // Left to itself, the library would ask the host's metadata service even if there is a key.
    let region = match given(&[Key::Region, Key::DefaultRegion]) {
        Some(region) => Region::new(region),
        None => ProfileFileRegionProvider::new().region().await.unwrap_or(Region::new("us-east-1")),
    };
    builder = builder.with_region(region.as_ref());
    let found = aws_config::defaults(BehaviorVersion::latest()).region(region).load().await;
    if let Some(endpoint) = found.endpoint_url().filter(|_| !has_endpoint) {
        let setting = ("the profile's endpoint_url".into(), Key::Endpoint, endpoint.into());
        builder = crate::s3::apply(builder, [setting].into_iter())?;
    }
    let Some(provider) = found.credentials_provider().filter(|_| !has_key) else {
        return Ok(builder);
    };
    let latest = Mutex::new(ask(&provider).await.map_err(|error| error.to_string())?);
    Ok(builder.with_credentials(Arc::new(Renewing { provider, latest })))
}

async fn ask(provider: &SharedCredentialsProvider) -> io::Result<Credentials> {
    let cause = match tokio::time::timeout(PATIENCE, provider.provide_credentials()).await {
        Ok(Ok(found)) => {
            let words = [found.access_key_id(), found.session_token().unwrap_or_default()].concat();
            if crate::s3::is_word(&words) {
                return Ok(found);
            }
            "the key that was found has a character that it may not have".into()
        }
        Ok(Err(error)) => crate::root_cause(&error),
        Err(_) => format!("none came within {PATIENCE:?}"),
    };
    Err(io::Error::other(format!(
        "S3 needs credentials ({cause}): set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
         AWS_PROFILE, or give this host a role. A public bucket needs AWS_SKIP_SIGNATURE=true"
    )))
}

#[derive(Debug)]
struct Renewing {
    provider: SharedCredentialsProvider,
    latest: Mutex<Credentials>,
}

#[async_trait::async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut latest = self.latest.lock().await;
        if let Some(expiry) = latest.expiry().filter(|&end| end < SystemTime::now() + MARGIN) {
            match ask(&self.provider).await {
                Ok(renewed) => *latest = renewed,
                Err(_) if expiry > SystemTime::now() => {}
                Err(error) => {
                    return Err(object_store::Error::Generic { store: "S3", source: error.into() });
                }
            }
        }
        Ok(Arc::new(AwsCredential {
            key_id: latest.access_key_id().into(),
            secret_key: latest.secret_access_key().into(),
            token: latest.session_token().map(Into::into),
        }))
    }
}
