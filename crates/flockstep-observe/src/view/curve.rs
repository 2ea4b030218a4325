//! A value for each step, in bounded memory. Neighbours are merged, and keep their extremes.

use serde::{Serialize, Serializer};

const MAX_POINTS: usize = 600;

#[derive(Debug, Default)]
pub(super) struct Curve {
    /// A point holds the steps that are equal but for this many of their lowest bits.
    shift: u32,
    points: Vec<Point>,
    latest: Option<f64>,
}

#[derive(Debug, Clone, Copy)]
struct Point {
    first: u64,
    last: u64,
    weight: f64,
    mean: f64,
    least: f64,
    most: f64,
}

impl Curve {
    /// Adds a value that counts by its `weight`. It replaces those of this step and later ones.
    pub(super) fn push(&mut self, step: u64, value: f64, weight: f64) {
        if !value.is_finite() {
            return;
        }
        self.forget_from(step);
        self.latest = Some(value);
        self.add(Point { first: step, last: step, weight, mean: value, least: value, most: value });
        while self.points.len() > MAX_POINTS {
            self.shift += 1;
            std::mem::take(&mut self.points).into_iter().for_each(|point| self.add(point));
        }
    }

    /// What a point has merged cannot be parted, so the one around `step` keeps its values.
    pub(super) fn forget_from(&mut self, step: u64) {
        while self.points.pop_if(|point| point.first >= step).is_some() {
            self.latest = self.points.last().map(|point| point.mean);
        }
        match self.points.last_mut() {
            Some(point) => point.last = point.last.min(step - 1),
            None => self.shift = 0,
        }
    }

    pub(super) fn latest(&self) -> Option<f64> {
        self.latest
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

impl Serialize for Curve {
    /// As its latest value, and `[first, last, mean, least, most]` for each point.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let point = |p: &Point| (p.first, p.last, p.mean as f32, p.least as f32, p.most as f32);
        (self.latest, Vec::from_iter(self.points.iter().map(point))).serialize(serializer)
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

        curve.push(100_000, 2.0, 1.0);
        assert!(curve.points.iter().all(|point| point.most < 50.0 && point.last <= 100_000));
    }
}
