//! Prometheus's text format, in which all series of one name must stand together.

use std::collections::BTreeMap;

use flockstep_core::WorkerId;

use super::{BOUNDS, Reading, Value};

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
        let name = identifier(name);
        let line = |suffix: &str, more: Option<(&str, &str)>, value: String| {
            let pair = |(key, value): (&str, &str)| {
                let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
                format!("{}=\"{value}\"", identifier(key))
            };
            match Vec::from_iter(labels.iter().copied().chain(more).map(pair)).join(",") {
                none if none.is_empty() => format!("{name}{suffix} {value}\n"),
                labels => format!("{name}{suffix}{{{labels}}} {value}\n"),
            }
        };
        let (kind, lines) = match value {
            Value::Counter(count) => ("counter", line("", None, count.to_string())),
            Value::Gauge(value) => ("gauge", line("", None, number(*value))),
            Value::Histogram { buckets, sum } => {
                let (mut lines, mut count) = (String::new(), 0_u64);
                for (bound, own) in BOUNDS.into_iter().chain([f64::INFINITY]).zip(buckets) {
                    count = count.saturating_add(*own);
                    lines += &line("_bucket", Some(("le", &number(bound))), count.to_string());
                }
                lines += &line("_sum", None, number(*sum));
                ("histogram", lines + &line("_count", None, count.to_string()))
            }
        };
        let family = self.0.entry(name).or_insert((kind, String::new()));
        if family.0 == kind {
            family.1 += &lines;
        }
    }
}

fn identifier(name: &str) -> String {
    let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    if name.starts_with(char::is_alphabetic) { name } else { format!("_{name}") }
}

fn number(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".into(),
        f64::NEG_INFINITY => "-Inf".into(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Registry;

    #[test]
    fn workers_share_a_family_and_text_from_users_cannot_break_a_line() {
        let registry = Registry::default();
        metrics::with_local_recorder(&registry, || {
            metrics::counter!("1.total", "set" => "a\"\\\nb").increment(2);
            [0.1, 0.25, 1e3]
                .into_iter()
                .for_each(|seconds| metrics::histogram!("seconds").record(seconds));
        });
        let mut exposition = Exposition::default();
        (3..=4).for_each(|id| exposition.add(&registry.read(), Some(WorkerId(id))));
        let text = exposition.text();
        for expected in [
            "counter\n_1_total{worker=\"3\",set=\"a\\\"\\\\\\nb\"} 2\n_1_total{worker=\"4\",",
            "seconds_bucket{worker=\"3\",le=\"0.03\"} 0\nseconds_bucket{worker=\"3\",le=\"0.1\"} 1\n",
            "le=\"100\"} 2\nseconds_bucket{worker=\"4\",le=\"+Inf\"} 3\n",
            "seconds_sum{worker=\"4\"} 1000.35\nseconds_count{worker=\"4\"} 3\n",
        ] {
            assert!(text.contains(expected), "no {expected} in {text}");
        }
        assert_eq!(text.matches("# TYPE").count(), 2);
    }
}
