//! A snapshot's parameters and float buffers as one run of `f32` values, in the layout's order.

use flockstep_core::workload::{Entry, Layout};
use flockstep_core::{DType, Snapshot, Tensor, WorkloadError};

pub(super) fn read(snapshot: &Snapshot, layout: &Layout) -> Result<Vec<f32>, WorkloadError> {
    let mut values = Vec::with_capacity(layout.elements());
    for entry in layout.entries() {
        let tensor = snapshot.model.get(&entry.name).cloned();
        let part = tensor.and_then(|tensor| tensor.cast(DType::F32)?.to_f32());
        let part = part.filter(|part| part.len() == entry.range.len());
        values.extend(part.ok_or_else(|| lacks(entry))?);
    }
    Ok(values)
}

pub(super) fn write(
    snapshot: &mut Snapshot,
    layout: &Layout,
    values: &[f32],
) -> Result<(), WorkloadError> {
    for entry in layout.entries() {
        let tensor = snapshot.model.get_mut(&entry.name).ok_or_else(|| lacks(entry))?;
        let new = Tensor::from_f32(tensor.shape.clone(), &values[entry.range.clone()]);
        *tensor = new.cast(tensor.dtype).ok_or_else(|| lacks(entry))?;
    }
    Ok(())
}

fn lacks(entry: &Entry) -> WorkloadError {
    WorkloadError::failed(format_args!(
        "{} is trained, but is not among the floats of the model's snapshot, which are all that \
         this --mode can merge: make it a parameter of the model, or use --mode sync",
        entry.name
    ))
}
