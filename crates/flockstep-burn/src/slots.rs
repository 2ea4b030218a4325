//! Sums of gradients. They hold the tensors that the backward pass made, and stay on the device
//! unless other workers need them.
//!
//! # Invariants
//!
//! 1. An entry with no tensor is -0.0 on the host, which changes no bit of what it is added to.
//! 2. Nothing here depends on whether a sum has been through the host.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use flockstep_core::workload::{Layout, Outbox, Touched};
use flockstep_core::{Buffer, Filler, WorkloadError};

use crate::backend::Backend;
use crate::error::RunError;
use crate::readings::Readings;

/// A flat `f32` tensor, or none, for each entry of the layout.
pub(crate) type Entries = Vec<Option<Tensor<1>>>;

pub(crate) fn add(left: Entries, right: Entries) -> Entries {
    let sum = |pair| match pair {
        (Some(left), Some(right)) => Some(left + right),
        (left, right) => left.or(right),
    };
    left.into_iter().zip(right).map(sum).collect()
}

/// The sum of the squares of the parameters' entries. Any NaN or infinity among them shows in it.
pub(crate) fn squares(entries: &Entries, layout: &Layout) -> Option<Tensor<1>> {
    squares_by_row(entries, layout).map(|rows| rows.sum_dim(0))
}

/// The same for each of their rows.
pub(crate) fn squares_by_row(entries: &Entries, layout: &Layout) -> Option<Tensor<1>> {
    // A GPU adds rows side by side, and a CPU in one order on any number of threads.
    let rows = layout.parameters().iter().zip(entries).filter_map(|(entry, tensor)| {
        let rows = if let [rows, _, ..] = entry.shape[..] { rows } else { 1 };
        let tensor = tensor.clone().filter(|_| !entry.range.is_empty())?;
        Some(tensor.reshape([rows, entry.range.len() / rows]).square().sum_dim(1).reshape([rows]))
    });
    let rows = Vec::from_iter(rows);
    (!rows.is_empty()).then(|| Tensor::cat(rows, 0))
}

/// Moves `entries` to host memory. Each bucket travels on to the peers while the next is copied.
pub(crate) fn export(
    mut entries: Entries,
    layout: &Layout,
    outbox: Outbox<'_>,
) -> Result<Arc<Buffer>, WorkloadError> {
    let mut filler = Filler::new(outbox.pool.take(layout.elements() * size_of::<f32>())?);
    for bucket in layout.buckets() {
        let mut readings = Readings::default();
        let ask = |tensor: &mut Option<_>| tensor.take().map(|tensor| readings.ask(tensor));
        let asked = Vec::from_iter(entries[bucket.clone()].iter_mut().map(ask));
        let answers = readings.read()?;
        for (entry, asked) in layout.entries()[bucket].iter().zip(asked) {
            let fits = match asked {
                Some(asked) => filler.append(answers[asked].as_bytes()),
                None => filler.append(&vec![-0.0_f32; entry.range.len()]),
            };
            fits.then_some(()).ok_or(RunError::BucketSize)?;
        }
        (outbox.announce)(filler.filled().clone());
    }
    Ok(filler.finish())
}

/// The `touched` parameters' entries of `values`, on `backend`'s device.
pub(crate) fn import(
    values: &[f32],
    layout: &Layout,
    backend: &Backend,
    touched: &Touched,
) -> Entries {
    let upload =
        |span: Range<usize>| Tensor::<1>::from_data(&values[span], (&backend.plain, DType::F32));
    let mut tensors = Vec::new();
    for bucket in layout.buckets() {
        let (span, mut joined) = (layout.span(bucket.clone()), None);
        tensors.extend(bucket.map(|index| {
            let own = layout.entries()[index].range.clone();
            let is_wanted = index < layout.parameters().len() && touched.contains(index);
            is_wanted.then(|| match backend.is_gpu() && !own.is_empty() {
                true => {
                    let joined = joined.get_or_insert_with(|| upload(span.clone()));
                    joined.clone().narrow(0, own.start - span.start, own.len())
                }
                false => upload(own),
            })
        }));
    }
    tensors
}
