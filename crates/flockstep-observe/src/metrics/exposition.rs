//! Prometheus's text format, in which all series of one name must stand together.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::sync::LazyLock;

use flockstep_core::WorkerId;

use super::{BOUNDS, Reading, Value};

/// The label of each bucket.
static EDGES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let bounds = BOUNDS.into_iter().chain([f64::INFINITY]);
    bounds.map(|bound| format!("le=\"{}\"", Number(bound))).collect()
});

/// For each name, its type and its lines.
#[derive(Debug, Default)]
pub(crate) struct Exposition(BTreeMap<String, (&'static str, String)>);

impl Exposition {
    /// Adds the metrics of a `worker`, or of the scheduler.
    pub(crate) fn add(&mut self, reading: &Reading, worker: Option<WorkerId>) {
        let worker = worker.map(|worker| worker.0.to_string());
        for series in &reading.series {
            let own = series.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
            let own = own.filter(|(key, _)| !matches!(*key, "worker" | "le"));
            let labels = worker.iter().map(|id| ("worker", id.as_str())).chain(own);
            self.series(&series.name, &Vec::from_iter(labels), &series.value);
        }
    }

    pub(crate) fn gauge(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        self.series(name, labels, &Value::Gauge(value));
    }

    pub(crate) fn text(self) -> String {
        let family = |(name, (kind, lines)): (String, (_, String))| {
            let help = name.trim_start_matches("flockstep_").replace('_', " ");
            format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")
        };
        self.0.into_iter().map(family).collect()
    }

    fn series(&mut self, name: &str, labels: &[(&str, &str)], value: &Value) {
        let (name, kind) = (
            identifier(name),
            match value {
                Value::Counter(_) => "counter",
                Value::Gauge(_) => "gauge",
                Value::Histogram { .. } => "histogram",
            },
        );
        let (known, lines) = self.0.entry(name.clone()).or_insert((kind, String::new()));
        if *known != kind {
            return;
        }
        let labels = Vec::from_iter(labels.iter().map(|(key, value)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{}=\"{value}\"", identifier(key))
        }))
        .join(",");
        let mut line = |suffix: &str, edge: &str, value: &dyn Display| {
            let comma = if labels.is_empty() || edge.is_empty() { "" } else { "," };
            let [open, close] =
                if labels.is_empty() && edge.is_empty() { [""; 2] } else { ["{", "}"] };
            lines.extend([name.as_str(), suffix, open, &labels, comma, edge, close]);
            writeln!(lines, " {value}").expect("a string takes any text");
        };
        match value {
            Value::Counter(count) => line("", "", count),
            Value::Gauge(value) => line("", "", &Number(*value)),
            Value::Histogram { buckets, sum } => {
                let mut count = 0_u64;
                for (edge, own) in EDGES.iter().zip(buckets) {
                    count = count.saturating_add(*own);
                    line("_bucket", edge, &count);
                }
                line("_sum", "", &Number(*sum));
                line("_count", "", &count);
            }
        }
    }
}

fn identifier(name: &str) -> String {
    let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    if name.starts_with(char::is_alphabetic) { name } else { format!("_{name}") }
}

struct Number(f64);

impl Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            f64::INFINITY => f.write_str("+Inf"),
            f64::NEG_INFINITY => f.write_str("-Inf"),
            value => value.fmt(f),
        }
    }
}
