//! The merge policies. Each works on any slice of the deltas, as it needs no more of the rest than
//! their norms.

use flockstep_core::config::MergePolicy;
use flockstep_core::window::{Contribution, Delta};

/// Writes to `merged` what `policy` makes of one or more `deltas` of its length, which are in the
/// order of arrival and have weights above 0. [`MergePolicy::Custom`] is the caller's to run.
pub fn combine(policy: MergePolicy, deltas: &[Delta<'_>], merged: &mut [f32]) {
    let contributions = || deltas.iter().map(|delta| delta.contribution);
    let shares = normalised(contributions().map(|contribution| contribution.weight as f64));
    let factors = match policy {
        MergePolicy::Trimmed(share) => return trimmed_mean(share, deltas, merged),
        MergePolicy::Clipped(limit) => {
            let limit = limit.unwrap_or_else(|| lower_median(contributions().map(|c| c.norm)));
            let clip = |norm: f64| if norm > limit { limit / norm } else { 1.0 };
            contributions().zip(shares).map(|(c, share)| share * clip(c.norm)).collect()
        }
        MergePolicy::Ema(rate) => moving_average((0..deltas.len()).map(|index| (index, rate))),
        MergePolicy::QualityEma(rate) => {
            let qualities = qualities(deltas);
            let rates = qualities.into_iter().map(|share| rate * share * deltas.len() as f64);
            let mut rates = Vec::from_iter(rates.enumerate());
            rates.sort_by(|a, b| a.1.total_cmp(&b.1));
            moving_average(rates.into_iter().map(|(index, rate)| (index, rate.min(1.0))))
        }
        MergePolicy::Mean | MergePolicy::Custom => shares,
    };
    for (at, merged) in merged.iter_mut().enumerate() {
        let terms = deltas.iter().zip(&factors).map(|(delta, by)| by * f64::from(delta.values[at]));
        *merged = terms.sum::<f64>() as f32;
    }
}

/// The same for float buffers, which are values and not deltas. They get the plain mean, as in a
/// synchronous step, so that a variance stays positive. The robust policies trim it.
pub fn combine_buffers(policy: MergePolicy, values: &[Delta<'_>], merged: &mut [f32]) {
    let share = match policy {
        MergePolicy::Trimmed(share) => share,
        MergePolicy::Clipped(_) => 0.5,
        MergePolicy::Mean
        | MergePolicy::Ema(_)
        | MergePolicy::QualityEma(_)
        | MergePolicy::Custom => 0.0,
    };
    trimmed_mean(share, values, merged);
}

/// Shares in inverse proportion to the validation losses.
fn qualities(deltas: &[Delta<'_>]) -> Vec<f64> {
    let losses = deltas.iter().map(|delta| {
        // One whose loss is missing or NaN is as bad as can be.
        let loss = delta.contribution.metrics.get(Contribution::VALIDATION_LOSS).copied();
        loss.filter(|loss| loss.is_finite()).unwrap_or(f32::MAX.into())
    });
    // A log-density can be 0 or less. Then all losses move up, until the least is 1.
    let least = losses.clone().fold(f64::INFINITY, f64::min);
    let relative = |loss: f64| if least > 0.0 { least / loss } else { 1.0 / (loss - least + 1.0) };
    normalised(losses.map(relative))
}

fn normalised(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let values = Vec::from_iter(values);
    let sum: f64 = values.iter().sum();
    values.into_iter().map(|value| value / sum).collect()
}

/// Of two values it is the lesser, so that one huge delta cannot raise its own limit.
fn lower_median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2]
}

/// The factor of each delta after `m = (1 - rate) * m + rate * delta` for each in turn, from 0.
fn moving_average(turns: impl ExactSizeIterator<Item = (usize, f64)>) -> Vec<f64> {
    let mut factors = vec![0.0; turns.len()];
    for (index, rate) in turns {
        factors.iter_mut().for_each(|factor| *factor *= 1.0 - rate);
        factors[index] = rate;
    }
    factors
}

fn trimmed_mean(share: f64, deltas: &[Delta<'_>], merged: &mut [f32]) {
    // Rounded up, so that any share drops one from each end of three. 0.1 * 30 is not quite 3.
    let count = deltas.len();
    let cut = ((share * count as f64 - 1e-9).ceil() as usize).min((count - 1) / 2);
    let mut column = vec![0.0; count];
    for (at, merged) in merged.iter_mut().enumerate() {
        column.iter_mut().zip(deltas).for_each(|(value, delta)| *value = delta.values[at]);
        column.sort_unstable_by(f32::total_cmp);
        let sum: f64 = column[cut..count - cut].iter().copied().map(f64::from).sum();
        *merged = (sum / (count - 2 * cut) as f64) as f32;
    }
}

#[cfg(test)]
mod tests {
    use flockstep_core::{Round, WorkerId};

    use super::*;

    /// Each delta is its values, its weight and its validation loss.
    fn merged(policy: &str, deltas: &[([f32; 2], u64, f64)]) -> [f32; 2] {
        let contributions = Vec::from_iter(deltas.iter().map(|&([x, y], weight, loss)| {
            let mut contribution = Contribution::new(WorkerId(0), Round::default(), None, weight);
            contribution.norm = f64::from(x.hypot(y));
            contribution.metrics.insert(Contribution::VALIDATION_LOSS.into(), loss);
            contribution
        }));
        let deltas = deltas.iter().zip(&contributions).map(|(delta, c)| Delta::new(&delta.0, c));
        let mut merged = [f32::NAN; 2];
        combine(policy.parse().unwrap(), &Vec::from_iter(deltas), &mut merged);
        merged
    }

    #[test]
    fn the_mean_is_weighted() {
        assert_eq!(merged("mean", &[([4.0, 0.0], 1, 1.0), ([0.0, 8.0], 3, 1.0)]), [1.0, 6.0]);
    }

    #[test]
    fn clipping_cuts_long_deltas_to_the_limit_or_the_median_and_keeps_the_weights() {
        let deltas = [([3.0, 4.0], 2, 1.0), ([0.0, 1.0], 1, 1.0), ([-60.0, 80.0], 1, 1.0)];
        // To 5: (3, 4), (0, 1) and (-3, 4). To 2.5: (1.5, 2), (0, 1) and (-1.5, 2).
        assert_eq!(merged("clipped", &deltas), [0.75, 3.25]);
        assert_eq!(merged("clipped:2.5", &deltas), [0.375, 1.75]);
        assert_eq!(merged("clipped", &[([0.0, 0.0], 1, 1.0); 2]), [0.0, 0.0]);
    }

    #[test]
    fn trimming_drops_each_coordinates_own_extremes() {
        let values = [[1.0, 90.0], [2.0, 10.0], [-500.0, 20.0], [6.0, 60.0], [70.0, -3.0]];
        let deltas = values.map(|values| (values, 1, 1.0));
        assert_eq!(merged("trimmed", &deltas), [3.0, 30.0]);
        assert_eq!(merged("trimmed:0.5", &deltas), [2.0, 20.0]);
        assert_eq!(merged("trimmed", &deltas[..2]), [1.5, 50.0]);
    }

    #[test]
    fn buffers_get_the_plain_mean_unless_the_policy_is_robust() {
        let by =
            [1, 1, 9].map(|weight| Contribution::new(WorkerId(0), Round::default(), None, weight));
        let values = [[1.0], [2.0], [900.0]];
        let values =
            Vec::from_iter(values.iter().zip(&by).map(|(value, by)| Delta::new(value, by)));
        for (policy, expected) in
            [("mean", 301.0), ("ema", 301.0), ("trimmed", 2.0), ("clipped", 2.0)]
        {
            let mut merged = [f32::NAN];
            combine_buffers(policy.parse().unwrap(), &values, &mut merged);
            assert_eq!(merged, [expected], "{policy}");
        }
    }

    #[test]
    fn the_moving_average_starts_at_the_base_and_favours_the_latest() {
        // (0, 0), then (2, 0), then (1.5, 4).
        assert_eq!(merged("ema:0.25", &[([8.0, 0.0], 1, 1.0), ([0.0, 16.0], 9, 1.0)]), [1.5, 4.0]);
    }

    #[test]
    fn a_lower_validation_loss_weighs_more_whenever_it_arrives() {
        // The qualities are 1 and 1/3, so the rates are 0.75 and 0.25: (0, 4), and then (12, 1).
        let (good, bad) = (([16.0, 0.0], 1, 1.0), ([0.0, 16.0], 1, 3.0));
        assert_eq!(merged("quality-ema", &[good, bad]), [12.0, 1.0]);
        assert_eq!(merged("quality-ema", &[bad, good]), [12.0, 1.0]);
        assert_eq!(merged("quality-ema", &[good, ([0.0, 16.0], 1, f64::NAN)]), [16.0, 0.0]);
    }

    #[test]
    fn losses_of_zero_or_less_keep_their_order() {
        for least in [0.0, -1.0, -7.0] {
            let (good, bad) = (([16.0, 0.0], 1, least), ([0.0, 16.0], 1, least + 2.0));
            assert_eq!(merged("quality-ema", &[good, bad]), [12.0, 1.0], "{least}");
        }
    }
}
