//! What the actors record: in one process, on its way to the scheduler, and put together there.

mod exposition;
mod fleet;
mod registry;
mod usage;

pub(crate) use exposition::Exposition;
pub(crate) use fleet::Fleet;
pub use registry::Registry;
use serde::{Deserialize, Serialize};
pub(crate) use usage::Usage;

/// The upper bounds of every histogram's buckets, in seconds.
const BOUNDS: [f64; 13] =
    [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0];

/// One process's metrics at one moment, and its spans since the last reading.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Reading {
    /// By that process's own clocks: Unix seconds, and seconds since it started.
    pub(crate) time: f64,
    pub(crate) uptime: f64,
    pub(crate) series: Vec<Series>,
    pub(crate) spans: Vec<Span>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Series {
    pub name: String,
    pub labels: Vec<(String, String)>,
    pub value: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Value {
    Counter(u64),
    Gauge(f64),
    /// Each bucket counts only its own values. The last has no bound.
    Histogram {
        buckets: [u64; BOUNDS.len() + 1],
        sum: f64,
    },
}

/// One value of a histogram of seconds, as the stretch of time that ended when it was recorded.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Span {
    /// Its histogram's place in [`Reading::series`].
    pub series: u32,
    pub end: f64,
    pub seconds: f64,
    pub step: u64,
}

impl Series {
    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|label| label.0 == key).map(|label| label.1.as_str())
    }
}

impl Reading {
    /// The sum and the count of what `name` has recorded, under a `label` or under any.
    fn total(&self, name: &str, label: Option<(&str, &str)>) -> (f64, f64) {
        let fits = |series: &&Series| {
            series.name == name && label.is_none_or(|(key, value)| series.label(key) == Some(value))
        };
        self.series.iter().filter(fits).fold((0.0, 0.0), |all, series| match &series.value {
            Value::Counter(value) => (all.0 + *value as f64, all.1),
            Value::Gauge(value) => (all.0 + value, all.1),
            Value::Histogram { buckets, sum } => {
                (all.0 + sum, all.1 + buckets.iter().map(|&count| count as f64).sum::<f64>())
            }
        })
    }
}
