//! The settings of an S3 client.
//!
//! Each caller must see to it that a source of credentials is named. The library would otherwise ask
//! the host's metadata service, which takes long to fail where there is none.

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

/// Gives `builder` the `settings` in order, or says which of them cannot work. One that is to sign
/// nothing gets empty credentials, so that it looks for none.
pub fn configure(
    mut builder: AmazonS3Builder,
    settings: impl Iterator<Item = Setting>,
) -> Result<AmazonS3Builder, String> {
    for (name, key, value) in settings {
        // The library panics on what it cannot put in a request.
        let is_word = value.chars().all(|c| c.is_ascii_graphic());
        let is_url =
            || Url::parse(&value).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        match key {
            Key::Endpoint | Key::S3Endpoint | Key::MetadataEndpoint if !(is_word && is_url()) => {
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

/// Whether `value` turns a setting on.
pub fn is_true(value: &str) -> bool {
    ["true", "1"].contains(&value.to_ascii_lowercase().as_str())
}
