//! A value for each step, in bounded memory. Neighbours are merged, and keep their extremes.

use serde::{Serialize, Serializer};

const MAX_POINTS: usize = 600;
const MAX_GAPS: usize = 100;

#[derive(Debug, Default, Serialize)]
pub(super) struct Curve {
    /// A point holds the steps that are equal but for this many of their lowest bits.
    #[serde(skip)]
    shift: u32,
    points: Vec<Point>,
    /// What a fall back has cut off, until the run has come that far again.
    lost: Vec<Point>,
    gaps: Vec<Gap>,
    latest: Option<Value>,
}

/// A number that JSON can hold even if it is not finite: it is then `"NaN"`, `"inf"` or `"-inf"`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Value(pub f64);

#[derive(Debug, Clone, Copy)]
struct Point {
    first: u64,
    last: u64,
    weight: f64,
    mean: f64,
    least: f64,
    most: f64,
}

/// Steps over which no value was finite.
#[derive(Debug, Serialize)]
struct Gap {
    first: u64,
    last: u64,
    value: Value,
}

impl Curve {
    /// Adds a value that counts by its `weight`. It replaces those of this step and later ones.
    pub(super) fn push(&mut self, step: u64, value: f64, weight: f64) {
        self.cut_from(step);
        if value.is_finite() {
            let (first, last) = (step, step);
            self.add(Point { first, last, weight, mean: value, least: value, most: value });
        } else {
            self.add_gap(step, Value(value));
        }
        self.latest = Some(Value(value));
        while self.points.len() > MAX_POINTS {
            self.shift += 1;
            std::mem::take(&mut self.points).into_iter().for_each(|point| self.add(point));
        }
    }

    /// Goes back `from` one step `to` an earlier one. What lies between them becomes lost.
    pub(super) fn fall_back(&mut self, from: u64, to: u64) {
        // A point cannot be parted, so one that has steps on both sides goes too.
        let mut lost = self.points.split_off(self.points.partition_point(|it| it.last <= to));
        let has_changed = !lost.is_empty() || self.gaps.last().is_some_and(|gap| gap.last > to);
        lost.extend(self.lost.iter().filter(|point| point.first > from));
        self.lost = lost.split_off(lost.len().saturating_sub(MAX_POINTS));
        self.cut_from(to.saturating_add(1));
        if has_changed {
            let mean = self.points.last().map(|point| Value(point.mean));
            self.latest = self.open_gap().map(|gap| gap.value).or(mean);
        }
    }

    pub(super) fn forget_lost(&mut self) {
        self.lost = Vec::new();
    }

    pub(super) fn latest(&self) -> Option<f64> {
        self.latest.map(|value| value.0)
    }

    fn cut_from(&mut self, step: u64) {
        while self.points.pop_if(|point| point.first >= step).is_some() {}
        while self.gaps.pop_if(|gap| gap.first >= step).is_some() {}
        self.gaps.last_mut().into_iter().for_each(|gap| gap.last = gap.last.min(step - 1));
        match self.points.last_mut() {
            Some(point) => point.last = point.last.min(step - 1),
            None => self.shift = 0,
        }
    }

    /// The last gap, unless a finite value has come after it.
    fn open_gap(&mut self) -> Option<&mut Gap> {
        let finite = self.points.last().map(|point| point.last);
        self.gaps.last_mut().filter(|gap| finite < Some(gap.first))
    }

    fn add_gap(&mut self, step: u64, value: Value) {
        match self.open_gap() {
            Some(gap) => (gap.last, gap.value) = (step, value),
            None => self.gaps.push(Gap { first: step, last: step, value }),
        }
        self.gaps.drain(..self.gaps.len().saturating_sub(MAX_GAPS));
    }

    fn add(&mut self, new: Point) {
        match self.points.last_mut() {
            Some(old) if old.first >> self.shift == new.first >> self.shift => {
                (old.last, old.weight) = (new.last, old.weight + new.weight);
                old.mean += (new.mean - old.mean) * (new.weight / old.weight);
                (old.least, old.most) = (old.least.min(new.least), old.most.max(new.most));
            }
            _ => self.points.push(new),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            // That is half the digits, and more than a chart can show.
            value if (value as f32).is_normal() => serializer.serialize_f32(value as f32),
            value if value.is_finite() => serializer.serialize_f64(value),
            value => serializer.collect_str(&value),
        }
    }
}

impl Serialize for Point {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [mean, least, most] = [self.mean, self.least, self.most].map(Value);
        (self.first, self.last, mean, least, most).serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_steps_stay_few_points_and_keep_one_spike() {
        let mut curve = Curve::default();
        for step in 1..=1_000_000 {
            curve.push(step, if step == 123_456 { 50.0 } else { 1.0 }, 1.0);
        }
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&curve.points.len()));
        let spikes = Vec::from_iter(curve.points.iter().filter(|point| point.most == 50.0));
        assert!(matches!(spikes[..], [it] if (it.first..=it.last).contains(&123_456)));
        assert!((spikes[0].mean - (1.0 + 49.0 / spikes[0].weight)).abs() < 1e-9);

        curve.fall_back(1_000_000, 123_455);
        assert!(curve.points.iter().all(|point| point.most < 50.0 && point.last <= 123_455));
        assert_eq!(curve.lost[0].most, 50.0);
    }

    #[test]
    fn what_is_not_finite_is_the_latest_value_until_the_run_goes_back_before_it() {
        let mut curve = Curve::default();
        for (step, value) in (1..).zip([1.0, f64::NAN, 2.0, f64::NAN, f64::INFINITY]) {
            curve.push(step, value, 1.0);
        }
        assert_eq!(
            Vec::from_iter(curve.gaps.iter().map(|it| (it.first, it.last))),
            [(2, 2), (4, 5)]
        );
        assert_eq!(curve.latest(), Some(f64::INFINITY));
        curve.fall_back(5, 3);
        assert_eq!(curve.latest(), Some(2.0));
        curve.fall_back(3, 2);
        assert!(curve.latest().unwrap().is_nan());
    }
}
