//! The settings from one source: flags, variables, a file or a workload's defaults.

mod file;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use toml::{Table, Value};

use super::{Setting, SettingsError};

/// The variable that stands for `--set`.
const SET_VARIABLE: &str = "FLOCKSTEP_SET";

/// Where a layer comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    Flags,
    Variables,
    /// A TOML text, under the name that messages give it.
    Toml(String),
}

/// Values as the user spelled them. They are read when the layer is applied.
#[derive(Debug)]
pub struct Layer {
    source: Source,
    pub(super) values: Vec<(&'static Setting, String)>,
    pub set: Table,
    /// For a TOML text, the line of each setting, and of each `set.KEY`.
    lines: BTreeMap<String, usize>,
}

impl Layer {
    pub fn new(source: Source) -> Self {
        Self { source, values: Vec::new(), set: Table::new(), lines: BTreeMap::new() }
    }

    /// The `FLOCKSTEP_*` variables, of which the caller reads the `others` itself.
    ///
    /// A name close to a known one is taken for a slip and refused. Any other is only logged,
    /// because Kubernetes, for one, makes such variables for a service called `flockstep`.
    pub fn from_variables(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        others: &[&str],
    ) -> Result<Self, SettingsError> {
        let mut layer = Self::new(Source::Variables);
        for (name, value) in variables {
            let name = name.to_string_lossy();
            let Some(key) = name.strip_prefix("FLOCKSTEP_") else { continue };
            if value.is_empty() || others.contains(&&*name) {
                continue;
            }
            let value = value.into_string().map_err(|_| SettingsError::Value {
                given: name.to_string(),
                expected: "expected UTF-8 text".into(),
            })?;
            if name == SET_VARIABLE {
                let mut pairs = value.split([';', '\n']).filter(|pair| !pair.trim().is_empty());
                pairs.try_for_each(|pair| layer.insert_pair(pair))?;
            } else if let Some(setting) = Setting::all().find(|s| s.variable() == name) {
                layer.insert(setting, value)?;
            } else if let Some(meant) = closest(&key.to_lowercase()) {
                return Err(SettingsError::Unknown {
                    given: name.into(),
                    hint: format!("did you mean {}?", meant.variable()),
                });
            } else {
                tracing::warn!("{name} is not a setting, and is ignored");
            }
        }
        Ok(layer)
    }

    pub fn from_file(path: &Path) -> Result<Self, SettingsError> {
        let text = file::read(path)
            .map_err(|cause| SettingsError::Unreadable { path: path.into(), cause })?;
        Self::from_toml(path.display(), &text)
    }

    pub fn from_toml(name: impl fmt::Display, text: &str) -> Result<Self, SettingsError> {
        let file::Parsed { table, lines } = file::parse(&name, text)?;
        let mut layer = Self::new(Source::Toml(name.to_string()));
        layer.lines = lines.clone();
        layer.lines.retain(|key, _| key.starts_with("set."));
        let mut entries: Vec<_> = table.into_iter().collect();
        entries.sort_by_key(|(key, _)| lines.get(key).copied());
        for (key, value) in entries {
            let line = lines.get(&key).copied().unwrap_or(1);
            let setting = Setting::all().find(|setting| setting.key == key.replace('_', "-"));
            match (setting, value) {
                (Some(setting), value) => {
                    layer.insert_at(setting, text_of(setting, value), Some(line))?;
                }
                (None, Value::Table(set)) if key == "set" => layer.set = set,
                (None, _) => {
                    let hint = closest(&key).map_or_else(
                        || "the workload's own settings belong in the table [set]".into(),
                        |meant| format!("did you mean {}?", meant.key),
                    );
                    let given = format!("{name}, line {line}: {key}");
                    return Err(SettingsError::Unknown { given, hint });
                }
            }
        }
        Ok(layer)
    }

    pub fn insert(&mut self, setting: &'static Setting, text: String) -> Result<(), SettingsError> {
        self.insert_at(setting, text, None)
    }

    fn insert_at(
        &mut self,
        setting: &'static Setting,
        text: String,
        line: Option<usize>,
    ) -> Result<(), SettingsError> {
        let rival = self.values.iter().find(|(s, _)| s.field == setting.field);
        let rival = rival.map(|(rival, value)| self.quote(rival, value));
        self.lines.extend(line.map(|line| (setting.key.to_owned(), line)));
        if let Some(first) = rival {
            return Err(SettingsError::Exclusive { first, second: self.quote(setting, &text) });
        }
        self.values.push((setting, text));
        Ok(())
    }

    /// Adds one `KEY=VALUE` for the workload: typed as TOML would type it, or else a string.
    pub fn insert_pair(&mut self, pair: &str) -> Result<(), SettingsError> {
        let Some((key, text)) = pair.split_once('=').filter(|(key, _)| !key.trim().is_empty())
        else {
            let name = if self.source == Source::Flags { "--set" } else { SET_VARIABLE };
            let given = format!("{name} {pair}");
            return Err(SettingsError::Value { given, expected: "expected KEY=VALUE".into() });
        };
        let text = text.trim();
        self.set.insert(key.trim().into(), text.parse().unwrap_or_else(|_| text.into()));
        Ok(())
    }

    /// Drops the settings that one worker cannot have for itself.
    pub fn keep_per_worker(&mut self) {
        self.values.retain(|(setting, _)| setting.is_per_worker());
    }

    /// A setting and its value, as this source spells them.
    pub(super) fn quote(&self, setting: &Setting, text: &str) -> String {
        let text = if text.is_empty() { "\"\"" } else { text };
        match &self.source {
            Source::Flags => format!("--{} {text}", setting.key),
            Source::Variables => format!("{}={text}", setting.variable()),
            Source::Toml(name) => match self.lines.get(setting.key) {
                Some(line) => format!("{name}, line {line}: {} = {text}", setting.key),
                None => format!("{name}: {} = {text}", setting.key),
            },
        }
    }

    /// The key of this layer that a workload's `refusal` is about. A workload knows nothing of
    /// layers, so it calls each of its settings `--set KEY`.
    pub fn refused_key(&self, refusal: &str) -> Option<&str> {
        let named = refusal.strip_prefix("--set ")?;
        let is_named =
            |key: &&str| named.strip_prefix(*key).is_some_and(|rest| rest.starts_with(['=', ':']));
        self.set.keys().map(String::as_str).find(is_named)
    }

    /// Where this layer sets the workload's `key`, unless that is on the command line.
    pub fn place_of(&self, key: &str) -> Option<String> {
        match &self.source {
            Source::Flags => None,
            Source::Variables => Some(format!("{key} is set in {SET_VARIABLE}")),
            Source::Toml(name) => {
                let line = self.lines.get(&format!("set.{key}"))?;
                let misplaced = Setting::all().any(|setting| setting.key == key.replace('_', "-"));
                let advice = if misplaced { "; the run's settings belong above [set]" } else { "" };
                Some(format!("{key} is set in {name}, line {line}{advice}"))
            }
        }
    }
}

/// A file's value as a flag would spell it.
fn text_of(setting: &Setting, value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Array(keys) if setting.key == "allow-change" => {
            keys.into_iter().map(|key| text_of(setting, key)).collect::<Vec<_>>().join(",")
        }
        other => other.to_string(),
    }
}

/// The setting that `key` is probably a misspelling of.
fn closest(key: &str) -> Option<&'static Setting> {
    let key = key.to_lowercase().replace('_', "-");
    Setting::all()
        .map(|setting| (strsim::damerau_levenshtein(setting.key, &key), setting))
        .filter(|(edits, setting)| *edits <= (setting.key.len() / 4).max(1))
        .min_by_key(|(edits, _)| *edits)
        .map(|(_, setting)| setting)
}
