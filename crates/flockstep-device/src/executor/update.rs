//! From a step's sums to the values that a workload applies, on the host.
//!
//! Every replica runs this on the same bits, in the same order, and so gets the same bits.

use flockstep_core::workload::{Layout, Means};

/// The partial sums of the norm. Enough to vectorise, and fixed, so the order is the same anywhere.
const LANES: usize = 16;
const NOT_FINITE: u32 = 1 << 31;

/// Turns the parameters' sums into the clipped mean gradient, and the buffers' into their means.
/// Returns false if any value is not finite, and `values` is then of no use.
pub(crate) fn to_means(values: &mut [f32], layout: &Layout, means: Means) -> bool {
    let parameters = layout.elements() - layout.buffer_elements();
    let (gradient, buffers) = values.split_at_mut(parameters);
    let count = means.weight;
    // PyTorch's `clip_grad_norm_` has the same small term.
    let clip = |limit| (f64::from(limit) / (norm(gradient) / count + 1e-6)).min(1.0);
    let clip = means.clip_norm.map_or(1.0, clip);

    // Adding 0.0 turns -0.0 into 0.0. A zero's sign is the one bit that depends on who added what:
    // a device skips an absent gradient, where a slice's owner adds its zeros.
    let scale = (clip / count) as f32;
    let mut marks = 0;
    for value in gradient {
        marks |= mark(*value);
        *value = *value * scale + 0.0;
    }
    buffers.iter_mut().for_each(|value| *value = *value / means.micro_batches as f32 + 0.0);
    marks < NOT_FINITE && all_finite(buffers)
}

pub(crate) fn all_finite(values: &[f32]) -> bool {
    // No early exit, so that the loop vectorises.
    values.iter().fold(0, |marks, value| marks | mark(*value)) < NOT_FINITE
}

/// Has the bit [`NOT_FINITE`] if the exponent is all ones, as adding one to that carries into it.
/// Unlike a comparison, it keeps a pass over a gradient as quick as the memory.
fn mark(value: f32) -> u32 {
    (value.to_bits() & 0x7f80_0000) + 0x0080_0000
}

pub(crate) fn norm(values: &[f32]) -> f64 {
    let square = |value: &f32| f64::from(*value) * f64::from(*value);
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane += square(value));
    }
    lanes.into_iter().chain(rest.iter().map(square)).sum::<f64>().sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three parameters and a buffer, summed over two micro-batches of five samples.
    fn means(mut values: [f32; 4], clip_norm: Option<f32>) -> Option<[f32; 4]> {
        let layout = Layout::new([("w".into(), vec![3])], [("b".into(), vec![1])]);
        let means = Means { weight: 10.0, micro_batches: 2, clip_norm };
        to_means(&mut values, &layout, means).then_some(values)
    }

    #[test]
    fn gradients_are_divided_by_the_count_and_buffers_by_the_micro_batches() {
        let values = means([30.0, 40.0, -0.0, 7.0], None).unwrap();
        assert_eq!(values.map(f32::to_bits), [3.0, 4.0, 0.0, 3.5].map(f32::to_bits));
    }

    #[test]
    fn clipping_limits_the_mean_gradient_and_leaves_buffers_alone() {
        let [x, y, _, buffer] = means([30.0, 40.0, 0.0, 7.0], Some(1.0)).unwrap();
        assert!((x - 0.6).abs() < 1e-6 && (y - 0.8).abs() < 1e-6, "{x} {y}");
        assert_eq!(buffer, 3.5);
        assert_eq!(means([30.0, 40.0, 0.0, 7.0], Some(6.0)), Some([3.0, 4.0, 0.0, 3.5]));
    }

    #[test]
    fn nothing_that_is_not_finite_passes() {
        for clip_norm in [None, Some(1.0)] {
            assert_eq!(means([f32::INFINITY, 0.0, 0.0, 0.0], clip_norm), None);
            assert_eq!(means([0.0, 0.0, 0.0, f32::NAN], clip_norm), None);
        }
    }

    #[test]
    fn the_largest_and_the_smallest_numbers_are_finite() {
        assert!(all_finite(&[f32::MAX, f32::MIN, f32::MIN_POSITIVE / 2.0, -0.0]));
        assert!(!all_finite(&[f32::NEG_INFINITY]) && !all_finite(&[-f32::NAN]));
    }

    #[test]
    fn the_norm_covers_the_lanes_and_the_rest() {
        assert_eq!(norm(&[2.0; 49]), 14.0);
    }
}
