//! The settings of an S3 client.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use url::Url;

/// A setting: its name as the user spelled it, its key, and its value.
pub type Setting = (String, Key, String);

/// This process's variables, but for those that are not Unicode.
pub fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

/// The settings that the `AWS_*` among `variables` give.
pub fn inherited(
    variables: impl Iterator<Item = (String, String)>,
) -> impl Iterator<Item = Setting> {
    let ours = variables.filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty());
    ours.filter_map(|(name, value)| {
        let key = name.to_ascii_lowercase().parse().ok()?;
        Some((name, key, value))
    })
}

/// Gives `builder` the `settings` in order, and then what the AWS tools would find beyond them.
pub fn configure(
    builder: AmazonS3Builder,
    settings: impl Iterator<Item = Setting>,
) -> Result<AmazonS3Builder, String> {
    let builder = apply(builder, settings)?;
    let has = |key| builder.get_config_value(&key).is_some();
    if has(Key::AccessKeyId) != has(Key::SecretAccessKey) {
        return Err("S3 needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into());
    }
    #[cfg(feature = "aws")]
    return crate::chain::complete(builder);
    #[cfg(not(feature = "aws"))]
    match has(Key::AccessKeyId) {
        true => Ok(builder),
        false => Err("S3 needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, as \
                      this program was built without the feature aws, which finds profiles and roles"
            .into()),
    }
}

/// Says which of the `settings` cannot work. A client that is to sign nothing gets empty
/// credentials, so that it looks for none.
pub(crate) fn apply(
    mut builder: AmazonS3Builder,
    settings: impl Iterator<Item = Setting>,
) -> Result<AmazonS3Builder, String> {
    for (name, key, value) in settings {
        let is_word = is_word(&value);
        let is_url =
            || Url::parse(&value).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        match key {
            Key::Endpoint | Key::S3Endpoint if !(is_word && is_url()) => {
                return Err(format!("{name} is not an http:// or https:// URL"));
            }
            Key::AccessKeyId | Key::Token | Key::Region | Key::DefaultRegion if !is_word => {
                return Err(format!(
                    "{name} has a space or another character that it may not have"
                ));
            }
            _ => builder = builder.with_config(key, value),
        }
    }
    if builder.get_config_value(&Key::SkipSignature).is_some_and(|value| is_true(&value)) {
        builder = builder.with_access_key_id("").with_secret_access_key("");
    }
    Ok(builder)
}

/// The library panics on what it cannot put in a request.
pub(crate) fn is_word(value: &str) -> bool {
    value.chars().all(|c| c.is_ascii_graphic())
}

fn is_true(value: &str) -> bool {
    ["true", "1"].contains(&value.to_ascii_lowercase().as_str())
}
