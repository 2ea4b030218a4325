//! Gradient slots. They hold the tensors that the backward pass made, and stay on the device until
//! they are exported.
//!
//! # Invariants
//!
//! 1. An entry with no tensor stands for zeros, bit for bit: adding it turns -0.0 into 0.0, as it
//!    does on a worker that adds the exported values.
//! 2. Between a GPU and its host, entries travel joined, one transfer for each bucket.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};
use flockstep_core::workload::{Layout, Slot};
use flockstep_core::{Buffer, Filler, Pool, WorkloadError};

use crate::backend::Backend;
use crate::error::RunError;

/// A flat `f32` tensor, or none, for each entry of the layout.
pub(crate) type Entries = Vec<Option<Tensor<1>>>;

#[derive(Default)]
pub(crate) struct Slots(BTreeMap<Slot, Entries>);

impl Slots {
    pub(crate) fn put(&mut self, slot: Slot, entries: Entries) {
        self.0.insert(slot, entries);
    }

    pub(crate) fn add(&mut self, into: Slot, from: Slot) -> Result<(), RunError> {
        let pairs = self.take(into)?.into_iter().zip(self.take(from)?);
        let sums = pairs.map(|pair| match pair {
            (Some(left), Some(right)) => Some(left + right),
            (Some(only), None) | (None, Some(only)) => Some(only.zeros_like() + only),
            (None, None) => None,
        });
        self.put(into, sums.collect());
        Ok(())
    }

    pub(crate) fn export(
        &mut self,
        slot: Slot,
        layout: &Layout,
        pool: &Pool,
    ) -> Result<Buffer, WorkloadError> {
        let tensors = self.take(slot)?;
        let mut buffer = pool.take(layout.elements() * size_of::<f32>())?;
        let values = buffer.as_mut_slice::<f32>();
        for (entry, tensor) in layout.entries().iter().zip(tensors) {
            let values = &mut values[entry.range.clone()];
            match tensor {
                None => values.fill(0.0),
                Some(tensor) => {
                    let data = tensor.try_into_data_as::<f32>().map_err(WorkloadError::failed)?;
                    values.copy_from_slice(data.as_slice().map_err(WorkloadError::failed)?);
                }
            }
        }
        Ok(buffer)
    }

    pub(crate) fn export_part(
        &mut self,
        slot: Slot,
        part: Range<usize>,
        (layout, device): (&Layout, &Device),
        into: &mut Filler,
    ) -> Result<(), WorkloadError> {
        let tensors = self.0.get_mut(&slot).ok_or(RunError::EmptySlot(slot.0))?;
        let entries = layout.entries().iter().zip(tensors).take(part.end).skip(part.start);
        let entries = entries.filter(|(entry, _)| !entry.range.is_empty());
        let tensors = Vec::from_iter(entries.map(|(entry, tensor)| {
            tensor
                .take()
                .unwrap_or_else(|| Tensor::zeros([entry.range.len()], (device, DType::F32)))
        }));
        let joined = match <[_; 1]>::try_from(tensors) {
            Ok([alone]) => alone,
            Err(none) if none.is_empty() => return Ok(()),
            Err(several) => Tensor::cat(several, 0),
        };
        let data = joined.try_into_data_as::<f32>().map_err(WorkloadError::failed)?;
        Ok(into.append(data.as_bytes()).then_some(()).ok_or(RunError::BucketSize)?)
    }

    fn take(&mut self, slot: Slot) -> Result<Entries, RunError> {
        self.0.remove(&slot).ok_or(RunError::EmptySlot(slot.0))
    }
}

/// The `wanted` entries of `values` on `backend`'s device. `buckets` are the layout's.
pub(crate) fn import(
    values: &[f32],
    (layout, buckets): (&Layout, &[Range<usize>]),
    backend: &Backend,
    wanted: impl Fn(usize) -> bool,
) -> Entries {
    let upload =
        |span: Range<usize>| Tensor::<1>::from_data(&values[span], (&backend.plain, DType::F32));
    let mut tensors = Vec::new();
    for bucket in buckets {
        let (span, mut joined) = (layout.span(bucket.clone()), None);
        tensors.extend(bucket.clone().map(|index| {
            let own = layout.entries()[index].range.clone();
            wanted(index).then(|| match backend.is_gpu() && !own.is_empty() {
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
