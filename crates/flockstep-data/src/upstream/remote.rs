//! Files behind HTTP or S3.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use flockstep_remote::{Requests, root_cause, s3};
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::http::HttpBuilder;
use object_store::path::Path;
use object_store::{ClientOptions, Error, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use url::Url;

use super::{Stat, Store};

/// A server that ignores ranges sends the whole file for each microshard. This much is bearable.
const LARGEST_WITHOUT_RANGES: u64 = 64 << 20;

static REQUESTS: Requests = Requests::new("flockstep-fetch", 1);

#[derive(Debug)]
pub(super) struct Remote {
    store: Arc<dyn ObjectStore>,
    is_s3: bool,
}

impl Remote {
    /// The store of `location`, its root as it may be shown, and the path below that.
    pub(super) fn open(
        location: &str,
        options: &BTreeMap<String, String>,
        timeout: Duration,
    ) -> Result<(Self, String, String), Box<dyn std::error::Error>> {
        let client = ClientOptions::new().with_allow_http(true).with_timeout(timeout);
        // The upstream tries again itself, as it also does after a wrong hash.
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        if let Some(rest) = location.strip_prefix("s3://") {
            let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
            let builder = AmazonS3Builder::new().with_client_options(client).with_retry(once);
            let builder = configure(builder, options, s3::environment())?;
            let store = builder.with_bucket_name(bucket).build()?;
            let remote = Self { store: Arc::new(store), is_s3: true };
            return Ok((remote, format!("s3://{bucket}/"), path.into()));
        }
        let mut url = Url::parse(location)?;
        let slash = if url.path().len() > 1 && url.path().ends_with('/') { "/" } else { "" };
        let path = format!("{}{slash}", Path::from_url_path(url.path())?);
        url.set_path("");
        let root = format!("{}/", url.origin().ascii_serialization());
        let builder = HttpBuilder::new().with_url(url).with_client_options(client).with_retry(once);
        Ok((Self { store: Arc::new(builder.build()?), is_s3: false }, root, path))
    }

    /// Runs `request`, which ends at the client's timeout at the latest.
    fn wait<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        path: &str,
        request: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> io::Result<T> {
        let path = Path::parse(path).map_err(|e| io::Error::new(ErrorKind::Unsupported, e))?;
        REQUESTS.wait(request(self.store.clone(), path))?.map_err(explain)
    }
}

impl Store for Remote {
    fn stat(&self, path: &str) -> io::Result<Option<Stat>> {
        if path.is_empty() || path.ends_with('/') {
            return Ok(None);
        }
        match self.wait(path, |store, path| async move { store.head(&path).await }) {
            // S3 has no folders, only names that start alike.
            Err(error) if self.is_s3 && error.kind() == ErrorKind::NotFound => Ok(None),
            found => Ok(Some(stat(&found?))),
        }
    }

    fn list(&self, folder: &str) -> io::Result<Vec<(String, Stat)>> {
        if !self.is_s3 {
            let cause = "HTTP cannot list a folder: name one file, or load a saved registration";
            return Err(io::Error::new(ErrorKind::Unsupported, cause));
        }
        let all: Vec<_> = self.wait(folder, |store, path| store.list(Some(&path)).try_collect())?;
        let below = |path: &Path| Some(path.as_ref().strip_prefix(folder)?.to_owned());
        Ok(all.iter().filter_map(|file| Some((below(&file.location)?, stat(file)))).collect())
    }

    fn read(&self, path: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.wait(path, |store, path| async move {
            match store.get_range(&path, range.clone()).await {
                Err(Error::NotSupported { source }) => {
                    let whole = store.get(&path).await?;
                    if whole.meta.size > LARGEST_WITHOUT_RANGES {
                        return Err(Error::NotSupported { source });
                    }
                    let whole = whole.bytes().await?;
                    let part = whole.get(range.start as usize..range.end as usize);
                    Ok(part.unwrap_or_default().to_vec())
                }
                part => Ok(part?.into()),
            }
        })
    }
}

fn stat(file: &ObjectMeta) -> Stat {
    let tag = file.e_tag.as_deref().unwrap_or_default();
    Stat { size: file.size, version: format!("{tag} {}", file.last_modified.timestamp()) }
}

/// Applies the `AWS_*` variables and then `options`.
fn configure(
    builder: AmazonS3Builder,
    options: &BTreeMap<String, String>,
    variables: impl Iterator<Item = (String, String)>,
) -> Result<AmazonS3Builder, String> {
    let mut given = Vec::new();
    for (name, value) in options {
        let key = name.parse::<Key>().map_err(|_| format!("S3 has no option {name:?}"))?;
        given.push((format!("the option {name}"), key, value.clone()));
    }
    // Options that say who is asking stand alone, so that two accounts are never mixed.
    let alone =
        given.iter().any(|(_, key, _)| matches!(key, Key::AccessKeyId | Key::SkipSignature));
    s3::configure(builder, s3::inherited(variables.filter(|_| !alone)).chain(given))
}

/// `error` as a user can act on it, with a kind that says whether it will last.
fn explain(error: Error) -> io::Error {
    let kind = match error {
        Error::NotFound { .. } => return io::Error::new(ErrorKind::NotFound, "it does not exist"),
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
            ErrorKind::PermissionDenied
        }
        Error::NotSupported { .. } => {
            let limit = LARGEST_WITHOUT_RANGES >> 20;
            let cause = format!("the server ignores ranges, which a file over {limit} MiB needs");
            return io::Error::new(ErrorKind::Unsupported, cause);
        }
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, root_cause(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only configures a builder: no client is made.
    fn key_id(options: &[(&str, &str)], variables: &[(&str, &str)]) -> Result<String, String> {
        let own = |(name, value): &(&str, &str)| (name.to_string(), value.to_string());
        let (options, variables) = (options.iter().map(own).collect(), variables.iter().map(own));
        let builder = configure(AmazonS3Builder::new(), &options, variables)?;
        let [id, token] = [Key::AccessKeyId, Key::Token].map(|key| builder.get_config_value(&key));
        Ok(id.unwrap() + &token.unwrap_or_default())
    }

    #[test]
    fn two_accounts_are_never_mixed() {
        let account = [
            ("AWS_ACCESS_KEY_ID", "shell"),
            ("AWS_SESSION_TOKEN", "+token"),
            ("AWS_SECRET_ACCESS_KEY", "x"),
        ];
        assert_eq!(key_id(&[], &account).unwrap(), "shell+token");
        assert_eq!(
            key_id(&[("access_key_id", "given"), ("secret_access_key", "y")], &account).unwrap(),
            "given"
        );
        assert_eq!(key_id(&[], &[("AWS_SKIP_SIGNATURE", "true")]).unwrap(), "");
        assert!(key_id(&[("regoin", "x")], &account).unwrap_err().contains("regoin"));
    }

    #[test]
    fn what_cannot_be_put_in_a_request_is_refused_by_name() {
        let pasted = key_id(&[], &[("AWS_ACCESS_KEY_ID", "id\r")]).unwrap_err();
        assert!(pasted.contains("AWS_ACCESS_KEY_ID has a space"), "{pasted}");
        let bare =
            key_id(&[("access_key_id", "id"), ("endpoint", "localhost:9000")], &[]).unwrap_err();
        assert!(bare.contains("the option endpoint is not"), "{bare}");
    }
}
