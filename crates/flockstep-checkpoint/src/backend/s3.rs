//! A store in an S3 bucket.
//!
//! A put is atomic and durable, so there are no drafts and nothing to sync. The claim is the object
//! `owner`, which is read before each change.

use std::iter::successors;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flockstep_core::Digest;
use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_remote::{Requests, root_cause, s3};
use futures_util::future::{Either, select};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::HttpError;
use object_store::path::Path;
use object_store::{
    BackoffConfig, ClientConfigKey, ClientOptions, Error, ObjectStore, ObjectStoreExt, RetryConfig,
};
use tokio::time::{sleep, timeout};

use super::{Area, Backend, Files, Key, Listing, missing, too_large};
use crate::error::{Fault, Result, cannot, split};

/// How long one attempt at a request may take, unless `AWS_TIMEOUT` says otherwise.
const TIMEOUT: Duration = Duration::from_mins(1);
/// A store that refuses a request, or does not even answer a small one, for this part of that time
/// is away. It is short enough for a stop to save elsewhere.
const QUIET: u32 = 20;
/// The objects that are deleted between two looks at the claim.
const DELETIONS: usize = 256;
const OWNER: &str = "owner";

static REQUESTS: Requests = Requests::new("flockstep-s3", 2);

pub(super) struct S3 {
    client: Arc<AmazonS3>,
    prefix: Path,
    location: String,
    quiet: Duration,
}

impl S3 {
    /// The store at `BUCKET/PREFIX`, configured by the `AWS_*` among `variables`.
    pub(super) fn open(
        place: &str,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self, String> {
        let (bucket, prefix) = parse(place)?;
        let (builder, quiet) = configure(variables)?;
        let client = Arc::new(builder.with_bucket_name(bucket).build().map_err(|it| explain(&it))?);
        Ok(Self { client, prefix, location: format!("s3://{place}"), quiet })
    }

    fn object(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    /// Runs `request` on the object or folder `name`, until it ends or the store is away.
    fn wait<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        action: &str,
        name: &str,
        request: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> Result<T> {
        let request = Box::pin(request(self.client.clone(), self.object(name)));
        let silence = Box::pin(silence(self.client.clone(), self.object(OWNER), self.quiet));
        let answer = REQUESTS.wait(async {
            match select(request, silence).await {
                Either::Left((answer, _)) => Some(answer),
                Either::Right(_) => None,
            }
        });
        let away = |cause| CheckpointError::Away { location: self.location.clone(), cause };
        let failed = cannot(action, format!("{}/{name}", self.location.trim_end_matches('/')));
        match answer {
            Ok(Some(Ok(value))) => Ok(value),
            Ok(Some(Err(error))) if may_pass(&error) => Err(away(explain(&error))),
            Ok(Some(Err(error))) => Err(failed(explain(&error))),
            Ok(None) => Err(away("a request has timed out".into())),
            Err(error) => Err(failed(error.to_string())),
        }
    }

    fn read(&self, name: &str, limit: usize) -> Result<Bytes, Fault> {
        self.wait("read", name, |client, path| async move {
            match client.get(&path).await {
                Ok(found) if found.meta.size > limit as u64 => Ok(Err(too_large())),
                Ok(found) => found.bytes().await.map(Ok),
                Err(Error::NotFound { .. }) => Ok(Err(missing())),
                Err(error) => Err(error),
            }
        })?
    }

    fn write(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.wait("write", name, |client, path| async move {
            client.put(&path, bytes.into()).await.map(drop)
        })
    }
}

impl Files for S3 {
    fn location(&self) -> &str {
        &self.location
    }

    fn get(&self, key: Key) -> Result<Bytes, Fault> {
        self.read(&key.to_string(), key.limit())
    }

    fn list(&self, area: Area) -> Result<Listing> {
        if area == Area::Drafts {
            return Ok(Listing::new());
        }
        let found = self.wait("list", area.prefix(), |client, path| async move {
            client.list_with_delimiter(Some(&path)).await
        })?;
        let objects = found.objects.iter();
        Ok(objects.filter_map(|o| Some((area.key(o.location.filename()?)?, o.size))).collect())
    }

    fn put_chunk(&self, hash: Digest, bytes: &Bytes) -> Result<()> {
        self.write(&Key::Chunk(hash).to_string(), bytes.clone())
    }
}

impl Backend for S3 {
    fn claims(&self) -> Result<Vec<String>> {
        let claim = split(self.read(OWNER, 1 << 10))?;
        Ok(claim.iter().map(|claim| String::from_utf8_lossy(claim).into_owned()).collect())
    }

    fn claim(&self, claim: &str) -> Result<()> {
        self.write(OWNER, claim.to_owned().into())
    }

    fn publish(&self, claim: &str, key: Key, bytes: Bytes) -> Result<()> {
        self.check_claim(claim)?;
        self.write(&key.to_string(), bytes)
    }

    fn remove(&self, claim: &str, keys: &[Key], go_on: &dyn Fn() -> bool) -> Result<usize> {
        let mut removed = 0;
        for batch in keys.chunks(DELETIONS) {
            self.check_claim(claim)?;
            if !go_on() {
                break;
            }
            let paths: Vec<_> = batch.iter().map(|key| Ok(self.object(&key.to_string()))).collect();
            self.wait("delete from", "", |client, _| {
                client.delete_stream(stream::iter(paths).boxed()).try_collect::<Vec<_>>()
            })?;
            removed += batch.len();
        }
        Ok(removed)
    }

    fn sync(&self, _: Area) -> Result<()> {
        Ok(())
    }
}

fn parse(place: &str) -> Result<(&str, Path), String> {
    let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
    if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    {
        return Err(format!(
            "{bucket:?} is not a bucket's name: expected s3://BUCKET/PREFIX, with any other \
             server than Amazon's in AWS_ENDPOINT_URL"
        ));
    }
    Ok((bucket, Path::parse(prefix).map_err(|error| format!("its prefix is malformed: {error}"))?))
}

/// Ends once the store does not answer. A large request that is only slow is left to finish.
async fn silence(client: Arc<AmazonS3>, small: Path, quiet: Duration) {
    loop {
        sleep(quiet).await;
        if timeout(quiet, client.head(&small)).await.is_err() {
            return;
        }
    }
}

/// Whether the network has failed, or the server says that it cannot serve now.
fn may_pass(error: &Error) -> bool {
    let mut chain = successors(Some(error as &dyn std::error::Error), |&it| it.source());
    // The library keeps the type that has the status to itself.
    let has_status = |code| root_cause(error).contains(&format!("status code: {code}"));
    chain.any(|it| it.is::<HttpError>()) || ["5", "408", "429"].into_iter().any(has_status)
}

/// Applies the `AWS_*` variables, and says for how long the store may be quiet.
fn configure(
    variables: impl Iterator<Item = (String, String)>,
) -> Result<(AmazonS3Builder, Duration), String> {
    let options = ClientOptions::new().with_allow_http(true).with_timeout(TIMEOUT);
    // Some stores refuse to delete in bulk.
    let builder =
        AmazonS3Builder::new().with_client_options(options).with_disable_bulk_delete(true);
    let builder = s3::configure(builder, s3::inherited(variables))?;
    let given = builder.get_config_value(&AmazonS3ConfigKey::Client(ClientConfigKey::Timeout));
    let given = given.and_then(|given| humantime::parse_duration(&given).ok());
    let quiet = given.unwrap_or_default().max(TIMEOUT) / QUIET;
    let backoff = BackoffConfig { max_backoff: quiet, ..BackoffConfig::default() };
    Ok((
        builder.with_retry(RetryConfig { backoff, retry_timeout: quiet, ..RetryConfig::default() }),
        quiet,
    ))
}

/// The root of `error`, which is what a user can act on. A server's answer is cut to its point.
fn explain(error: &Error) -> String {
    let root = root_cause(error);
    let field = |name: &str| Some(root.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    match (field("Code"), field("Message")) {
        (Some(code), Some(message)) => format!("{message} ({code})"),
        _ => root.chars().take(500).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only configures a builder: no client is made.
    fn refusal(variables: &[(&str, &str)]) -> Option<String> {
        configure(variables.iter().map(|&(name, value)| (name.into(), value.into()))).err()
    }

    #[test]
    fn a_key_must_be_whole_and_fit_in_a_request() {
        let [id, secret] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")];
        assert_eq!(refusal(&[id, secret]), None);
        assert_eq!(refusal(&[("AWS_SKIP_SIGNATURE", "true")]), None);
        for (variables, cause) in [
            (&[id][..], "AWS_SECRET_ACCESS_KEY"),
            (&[("AWS_ACCESS_KEY_ID", ""), secret], "AWS_ACCESS_KEY_ID"),
            (&[("AWS_ACCESS_KEY_ID", "id\r"), secret], "AWS_ACCESS_KEY_ID has a space"),
            (&[id, secret, ("AWS_ENDPOINT_URL", "localhost:9000")], "AWS_ENDPOINT_URL is not"),
        ] {
            assert!(refusal(variables).unwrap().contains(cause), "{variables:?}");
        }
    }

    #[test]
    fn a_url_has_a_bucket_and_any_prefix() {
        assert_eq!(parse("runs").unwrap(), ("runs", Path::default()));
        assert_eq!(parse("runs/a/b/").unwrap(), ("runs", Path::from("a/b")));
        for bad in ["", "/a", "host:9000/runs", "runs/a//b", "runs/../b"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
