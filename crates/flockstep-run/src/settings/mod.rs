//! Turns layers of flags, variables and files into a [`Config`], and a `Config` back into TOML.
//!
//! Invariants:
//! - Every setting is listed once, in `table.rs`.
//! - An error names the source, the key and the value, as the user wrote them.
//! - Reading [`to_toml`]'s text gives the same `Config`, whatever defaults lie under it.

mod layer;
mod table;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};

use flockstep_core::config::{Placement, Python, RangeError};
use flockstep_core::{Config, Factory};
pub use layer::{Layer, Source};
use table::PYTORCH;
pub use table::{GROUPS, Setting, variable_of};

use crate::{Error, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("{given}: {expected}")]
    Value { given: String, expected: String },
    #[error("{given} is not a setting; {hint}")]
    Unknown { given: String, hint: String },
    #[error("{first} and {second} exclude each other; give one of them")]
    Exclusive { first: String, second: String },
    #[error("--{key} is set for the whole run, so give it to the scheduler and not to a worker")]
    NotPerWorker { key: &'static str },
    #[error("--{key} is for PyTorch workloads, which the `flockstep` command trains")]
    NotPython { key: &'static str },
    #[error("cannot read the config file {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{name} is not TOML at line {line}, `{}`: {cause}", text.escape_debug())]
    Malformed { name: String, line: usize, text: String, cause: String },
    #[error(transparent)]
    Range(#[from] RangeError),
}

impl From<SettingsError> for Error {
    fn from(error: SettingsError) -> Self {
        Self::new(ErrorKind::Usage, error)
    }
}

/// The settings of `factory` when the user gives none. They leave the devices and the number of
/// workers to the command.
pub fn defaults(factory: &Factory) -> Result<Config, SettingsError> {
    let mut config = Config::default();
    (config.device, config.grows) = (Placement::Unset, true);
    config.run_dir = Path::new("runs").join(factory.name().replace('/', "-"));
    resolve(config, [&Layer::from_toml("the workload's defaults", factory.defaults())?])
}

/// Applies `layers` to `config`, each over those before it, and checks the result.
pub fn resolve<'a>(
    mut config: Config,
    layers: impl IntoIterator<Item = &'a Layer>,
) -> Result<Config, SettingsError> {
    let mut applied = Vec::new();
    for layer in layers {
        for (setting, text) in &layer.values {
            let given = layer.quote(setting, text);
            if let Err(expected) = (setting.read)(&mut config, text) {
                return Err(SettingsError::Value { given, expected });
            }
            applied.push((setting.key, given));
        }
        config.set.extend(layer.set.clone());
    }
    config.validate().map_err(|error| {
        match applied.into_iter().rfind(|(key, _)| *key == error.key) {
            Some((_, given)) => {
                SettingsError::Value { given, expected: format!("must be {}", error.expected) }
            }
            None => error.into(),
        }
    })?;
    Ok(config)
}

/// Refuses the settings that `factory` would ignore.
pub fn check_fit(config: &Config, factory: &Factory) -> Result<(), SettingsError> {
    let mut usual = Config::default();
    // Nothing is written for a workload that has none of them.
    usual.python.target = Some(String::new());
    let given = |s: &&Setting| s.spell(config).is_some_and(|value| Some(value) != s.spell(&usual));
    match PYTORCH.iter().find(given) {
        Some(Setting { key, .. }) if factory.name() != Python::FACTORY => {
            Err(SettingsError::NotPython { key })
        }
        _ => Ok(()),
    }
}

/// Every setting of `config`, as a `--config` file.
pub fn to_toml(config: &Config) -> String {
    let mut text: String = Setting::all()
        .filter_map(|setting| Some(format!("{} = {}\n", setting.key, (setting.write)(config)?)))
        .collect();
    if !config.set.is_empty() {
        let set = toml::Table::from_iter([("set".to_owned(), config.set.clone().into())]);
        text += &format!("\n{set}");
    }
    text
}

/// Reads what [`to_toml`] wrote in another process, which messages call `name`.
pub fn from_toml(name: &str, text: &str) -> Result<Config, SettingsError> {
    resolve(Config::default(), [&Layer::from_toml(name, text)?])
}
