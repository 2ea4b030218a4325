//! Finds out whether a [`Loss::mean`](crate::Loss::mean) gives every sample the same weight.
//!
//! A mean over the targets of padded sequences does not, and a step would then differ from one large
//! batch. Burn's graph does not show a divisor, so two samples are mixed in several proportions.

/// The samples that the first is compared with.
const PARTNERS: usize = 3;

/// Two of `samples` and the ratio of their weights, if that is not 1. `mean` gives a batch's loss,
/// or `None` if that has a count of its own or cannot be had.
pub(crate) fn uneven(
    samples: &[u64],
    mut mean: impl FnMut(&[u64]) -> Option<f64>,
) -> Option<([u64; 2], f64)> {
    let ([first, others @ ..], size) = (samples, samples.len().max(3)) else { return None };
    let only_first = mean(&vec![*first; size])?;
    for &other in others.iter().take(PARTNERS) {
        let mut mixed = |firsts| mean(&[vec![*first; firsts], vec![other; size - firsts]].concat());
        let only_other = mixed(0)?;
        let mut ratio = |firsts: usize| {
            let loss = mixed(firsts)?;
            Some(
                (size - firsts) as f64 * (only_other - loss)
                    / (firsts as f64 * (loss - only_first)),
            )
        };
        let (few, many) = (ratio(1)?, ratio(size - 1)?);
        // A loss whose samples act on each other, as a contrastive one's do, fits no single ratio.
        let is_clear = (only_other - only_first).abs() > 1e-5 * size as f64 * only_first.abs();
        if is_clear && (few - many).abs() < 0.01 * few && (few - 1.0).abs() > 0.03 {
            return Some(([*first, other], few));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weighted(weight: fn(f64) -> f64) -> Option<([u64; 2], f64)> {
        uneven(&[1, 2, 3, 4], |batch| {
            let sum = |of: &dyn Fn(f64) -> f64| batch.iter().map(|&x| of(x as f64)).sum::<f64>();
            Some(sum(&|x| weight(x) * x) / sum(&weight))
        })
    }

    #[test]
    fn only_a_mean_with_uneven_weights_is_found() {
        assert_eq!(weighted(|_| 3.0), None);
        let (pair, ratio) = weighted(|x| if x < 3.0 { 1.0 } else { 4.0 }).unwrap();
        assert!(pair == [1, 3] && (ratio - 0.25).abs() < 1e-9);
        let spread = |batch: &[u64]| Some((batch.iter().max()? * batch.iter().sum::<u64>()) as f64);
        assert_eq!(uneven(&[1, 2, 3, 4], spread), None);
    }
}
