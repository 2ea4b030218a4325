//! The settings that a workload lets a patch change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use toml::Value;

/// A setting that a patch may change between two steps. See [`Context::hot`](super::Context::hot).
#[derive(Debug, Clone)]
pub struct Hot<T>(Arc<Mutex<T>>);

impl<T: Clone> Hot<T> {
    /// The value for the step in hand. Read it each time that it is used.
    pub fn get(&self) -> T {
        self.0.lock().clone()
    }
}

type Setter = Box<dyn Fn(Option<&Value>) -> Result<(), String> + Send>;

/// Which of a built workload's settings can be patched, and how.
#[derive(Default)]
pub struct Live {
    hot: BTreeMap<String, Vec<Setter>>,
    pub(super) warm: BTreeSet<String>,
    /// Those that it read in any other way.
    pub(super) cold: BTreeSet<String>,
}

impl Live {
    pub(super) fn add_hot<T: Clone + Send + 'static>(
        &mut self,
        key: &str,
        first: T,
        read: impl Fn(&Value) -> Result<T, String> + Send + 'static,
    ) -> Hot<T> {
        let hot = Hot(Arc::new(Mutex::new(first.clone())));
        let cell = Arc::clone(&hot.0);
        self.hot.entry(key.into()).or_default().push(Box::new(move |value| {
            let value = value.map_or_else(|| Ok(first.clone()), &read)?;
            *cell.lock() = value;
            Ok(())
        }));
        hot
    }

    /// Whether `key` can change with no rebuild.
    pub fn is_hot(&self, key: &str) -> bool {
        self.hot.contains_key(key) && !self.is_warm(key)
    }

    /// Whether `key` can change with a rebuild.
    pub fn is_warm(&self, key: &str) -> bool {
        self.warm.contains(key)
    }

    /// Whether the workload has `key`, but does not let it change.
    pub fn is_cold(&self, key: &str) -> bool {
        self.cold.contains(key) && !self.is_hot(key) && !self.is_warm(key)
    }

    /// The keys that can change.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let keys: BTreeSet<_> = self.hot.keys().chain(&self.warm).map(String::as_str).collect();
        keys.into_iter()
    }

    /// Gives each hot setting the value that `patched` has for it, or else its first one.
    pub fn set(&self, patched: impl Fn(&str) -> Option<Value>) -> Result<(), String> {
        self.hot.iter().try_for_each(|(key, setters)| {
            let value = patched(key);
            let set = setters.iter().try_for_each(|set| set(value.as_ref()));
            set.map_err(|cause| format!("{key}: {cause}"))
        })
    }
}

impl fmt::Debug for Live {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.keys()).finish()
    }
}
