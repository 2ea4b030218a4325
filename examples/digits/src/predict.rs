//! The task behind the `predict` program: one batch of inference.

use flockstep::jobs::JobBatch;
use flockstep::{Config, Context, WorkloadError};
use flockstep_burn::burn::tensor::Device;

use crate::data::Digit;
use crate::model::Net;

/// Two bytes for each of the job's `digits`: the model's answer, and the right one.
pub(crate) fn run(
    net: &Net,
    digits: &[Digit],
    job: &JobBatch,
    device: &Device,
) -> Result<Vec<Vec<u8>>, WorkloadError> {
    let digits = digits.get(job.items.start as usize..job.items.end as usize).ok_or_else(|| {
        WorkloadError::usage(format!("there are only {} held-out digits", digits.len()))
    })?;
    let (images, _) = crate::batch(digits.to_vec(), device);
    let answers = net.forward(images).argmax(1).into_data();
    Ok(answers
        .iter::<u8>()
        .zip(digits)
        .map(|(answer, digit)| vec![answer, digit.1 as u8])
        .collect())
}

/// How many digits the task has under `config`.
pub fn held_out(config: &Config) -> Result<u64, WorkloadError> {
    crate::data::load(&Context::new(config)).map(|[_, held_out]| held_out.len() as u64)
}
