//! A recorder whose contents can be sent to another process, in bounded memory.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use metrics::{
    Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use parking_lot::{Mutex, RwLock};

use super::{BOUNDS, Reading, Series, Span, Value};
use crate::now;

/// Any more series are not recorded.
const MAX_SERIES: usize = 2048;
/// The most spans between two readings. Any more are left out of the trace.
const MAX_SPANS: usize = 100_000;
/// The gauge that says which step a device's spans belong to.
const STEP: &str = "flockstep_device_step";

/// The metrics of one process. Clones share them.
#[derive(Debug, Clone)]
pub struct Registry {
    cells: Arc<RwLock<Cells>>,
    timeline: Arc<Timeline>,
    started: Instant,
}

/// Each with its place in a reading.
type Cells = HashMap<Key, (u32, Cell), BuildHasherDefault<Prehashed>>;

/// A [`Key`] carries its hash, and keys are looked up in every step.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash.rotate_left(8) ^ u64::from(byte));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Debug, Clone)]
enum Cell {
    Counter(Arc<AtomicU64>),
    Gauge(Arc<AtomicU64>),
    Histogram(Arc<Buckets>),
}

#[derive(Debug)]
struct Buckets {
    series: u32,
    counts: [AtomicU64; BOUNDS.len() + 1],
    sum: AtomicU64,
    timeline: Arc<Timeline>,
}

#[derive(Debug, Default)]
struct Timeline {
    is_on: AtomicBool,
    step: Arc<AtomicU64>,
    spans: Mutex<Vec<Span>>,
}

impl Default for Registry {
    fn default() -> Self {
        Self { cells: Arc::default(), timeline: Arc::default(), started: Instant::now() }
    }
}

impl Registry {
    /// This process's recorder, which the first call installs. It stays empty in a program that has
    /// installed another.
    pub fn global() -> Self {
        static GLOBAL: OnceLock<Registry> = OnceLock::new();
        let install = || {
            let registry = Self::default();
            if metrics::set_global_recorder(registry.clone()).is_err() {
                tracing::info!("this program has a recorder of its own, which gets the metrics");
            }
            registry
        };
        GLOBAL.get_or_init(install).clone()
    }

    /// Whether each value of a histogram is also kept as a span, for a trace.
    pub fn keep_spans(&self, keep: bool) {
        self.timeline.is_on.store(keep, Relaxed);
    }

    /// The metrics as they are, and the spans that no earlier call has taken.
    pub fn take(&self) -> Reading {
        // In this order, every span's series is in the reading.
        let spans = std::mem::take(&mut *self.timeline.spans.lock());
        Reading { spans, ..self.read() }
    }

    pub(crate) fn read(&self) -> Reading {
        let cells = self.cells.read();
        let mut cells = Vec::from_iter(cells.iter());
        cells.sort_unstable_by_key(|(_, (place, _))| *place);
        let float = |bits: &AtomicU64| f64::from_bits(bits.load(Relaxed));
        let series = cells.into_iter().map(|(key, (_, cell))| Series {
            name: key.name().into(),
            labels: key.labels().map(|label| (label.key().into(), label.value().into())).collect(),
            value: match cell {
                Cell::Counter(count) => Value::Counter(count.load(Relaxed)),
                Cell::Gauge(bits) => Value::Gauge(float(bits)),
                Cell::Histogram(it) => Value::Histogram {
                    buckets: it.counts.each_ref().map(|count| count.load(Relaxed)),
                    sum: float(&it.sum),
                },
            },
        });
        let uptime = self.started.elapsed().as_secs_f64();
        Reading { time: now(), uptime, series: series.collect(), spans: Vec::new() }
    }

    fn cell(&self, key: &Key, new: impl FnOnce(u32) -> Cell) -> Option<Cell> {
        if let Some((_, cell)) = self.cells.read().get(key) {
            return Some(cell.clone());
        }
        let mut cells = self.cells.write();
        let place = Some(cells.len()).filter(|&length| length < MAX_SERIES)? as u32;
        Some(cells.entry(key.clone()).or_insert_with(|| (place, new(place))).1.clone())
    }
}

impl Recorder for Registry {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        match self.cell(key, |_| Cell::Counter(Arc::default())) {
            Some(Cell::Counter(count)) => Counter::from_arc(count),
            _ => Counter::noop(),
        }
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        let step = || (key.name() == STEP).then(|| Arc::clone(&self.timeline.step));
        match self.cell(key, |_| Cell::Gauge(step().unwrap_or_default())) {
            Some(Cell::Gauge(bits)) => Gauge::from_arc(bits),
            _ => Gauge::noop(),
        }
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        let new = |series| {
            let (counts, sum, timeline) = (Default::default(), 0.into(), self.timeline.clone());
            Cell::Histogram(Arc::new(Buckets { series, counts, sum, timeline }))
        };
        match self.cell(key, new) {
            Some(Cell::Histogram(buckets)) => Histogram::from_arc(buckets),
            _ => Histogram::noop(),
        }
    }
}

impl HistogramFn for Buckets {
    fn record(&self, seconds: f64) {
        self.counts[BOUNDS.partition_point(|&bound| bound < seconds)].fetch_add(1, Relaxed);
        GaugeFn::increment(&self.sum, seconds);
        if self.timeline.is_on.load(Relaxed) {
            let step = f64::from_bits(self.timeline.step.load(Relaxed)) as u64;
            let mut spans = self.timeline.spans.lock();
            if spans.len() < MAX_SPANS {
                spans.push(Span { series: self.series, end: now(), seconds, step });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_and_spans_are_bounded_and_a_span_is_taken_once() {
        let registry = Registry::default();
        metrics::with_local_recorder(&registry, || {
            let time = metrics::histogram!("time");
            time.record(9.0);
            registry.keep_spans(true);
            metrics::gauge!(STEP).set(7);
            (0..=MAX_SPANS).for_each(|_| time.record(0.5));
            (0..MAX_SERIES).for_each(|n| metrics::counter!(format!("c{n}")).increment(1));
        });
        let Reading { series, spans, .. } = registry.take();
        assert_eq!((series.len(), spans.len()), (MAX_SERIES, MAX_SPANS));
        let Span { series: place, seconds, step, .. } = spans[0];
        assert_eq!((series[place as usize].name.as_str(), seconds, step), ("time", 0.5, 7));
        assert!(registry.take().spans.is_empty());
    }
}
