//! One pass over a gradient and the tensors that it updates.

use burn::tensor::{DType, Device, Tensor, TensorData};
use rayon::prelude::*;

/// The elements that are worth handing to another thread.
const SHARE: usize = 1 << 16;

/// Whether [`run`] can update `tensor`.
pub(super) fn suits<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.dtype() == DType::F32 && tensor.device() == Device::flex()
}

/// Replaces each element of `tensors` with what `rule` makes of them and of the gradient's. A
/// tensor that nothing else holds is not copied.
pub(super) fn run<const D: usize, const N: usize>(
    gradient: Tensor<D>,
    tensors: [Tensor<D>; N],
    rule: impl Fn(f32, [f32; N]) -> [f32; N] + Copy + Send + Sync,
) -> [Tensor<D>; N] {
    let device = gradient.device();
    let host = |tensor: Tensor<D>| tensor.into_data().convert_dtype(DType::F32);
    let (mut gradient, mut tensors) = (host(gradient), tensors.map(host));
    assert!(
        tensors.iter().all(|tensor| tensor.shape() == gradient.shape()),
        "an optimizer's state has another shape than its gradient, {:?}",
        gradient.shape()
    );

    let mut rests = tensors.each_mut().map(|tensor| floats(tensor).chunks_mut(SHARE));
    let shares = floats(&mut gradient)
        .chunks(SHARE)
        .map(|gradient| (gradient, rests.each_mut().map(|rest| rest.next().unwrap_or_default())));
    Vec::from_iter(shares)
        .into_par_iter()
        .for_each(|(gradient, share)| widest(gradient, share, rule));
    tensors.map(|data| Tensor::from_data(data, (&device, DType::F32)))
}

fn floats(data: &mut TensorData) -> &mut [f32] {
    data.as_mut_slice().expect("it was converted to f32")
}

/// Runs [`sweep`] with the widest vectors that pay: beyond AVX2, memory is the limit.
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "vector code"))]
fn widest<const N: usize>(
    gradient: &[f32],
    values: [&mut [f32]; N],
    rule: impl Fn(f32, [f32; N]) -> [f32; N],
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2<const N: usize>(
            gradient: &[f32],
            values: [&mut [f32]; N],
            rule: impl Fn(f32, [f32; N]) -> [f32; N],
        ) {
            sweep(gradient, values, rule);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { avx2(gradient, values, rule) };
    }
    sweep(gradient, values, rule);
}

#[inline(always)]
fn sweep<const N: usize>(
    gradient: &[f32],
    mut values: [&mut [f32]; N],
    rule: impl Fn(f32, [f32; N]) -> [f32; N],
) {
    // With this the loop has no bounds checks, and vectorises.
    assert!(values.iter().all(|values| values.len() == gradient.len()));
    for (index, &gradient) in gradient.iter().enumerate() {
        let new = rule(gradient, std::array::from_fn(|tensor| values[tensor][index]));
        values.iter_mut().zip(new).for_each(|(values, new)| values[index] = new);
    }
}
