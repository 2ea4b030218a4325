//! Tells a GPU's own failures from the model's.
//!
//! Kernels run behind the code that launches them, so a failure shows at the next read. That is
//! often a panic inside Burn or the user's loss, and its text is all there is to go by.

use std::panic::{self, AssertUnwindSafe};

use flockstep_core::WorkloadError;
use flockstep_core::panic::panic_text;
use flockstep_core::workload::Accelerator;

/// What CubeCL, wgpu and the CUDA driver say, in lower case and without separators.
const OUT_OF_MEMORY: [&str; 5] =
    ["outofmemory", "outofdevicememory", "cantallocate", "failedtoreserve", "buffertoobig"];
const LOST: [&str; 6] = [
    "devicelost",
    "deviceislost",
    "devicewaslost",
    "devicepoisoned",
    "deviceispoisoned",
    "devicewaspoisoned",
];

/// Runs `work`, and names the cause if `gpu` made it fail. Any other failure passes as it is.
pub(super) fn watch<T>(
    gpu: &Accelerator,
    work: impl FnOnce() -> Result<T, WorkloadError>,
) -> Result<T, WorkloadError> {
    match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| explain(gpu, &error.to_string()).unwrap_or(error)),
        Err(panic) => {
            Err(explain(gpu, panic_text(&*panic)).unwrap_or_else(|| panic::resume_unwind(panic)))
        }
    }
}

fn explain(gpu: &Accelerator, text: &str) -> Option<WorkloadError> {
    let letters = text.to_lowercase().replace(|letter: char| !letter.is_alphabetic(), "");
    let says = |signs: &[&str]| signs.iter().any(|sign| letters.contains(sign));
    let (kind, cause): (fn(String) -> WorkloadError, _) = if says(&LOST) {
        (
            WorkloadError::DeviceLost,
            "is lost, and this process cannot use it again: check its driver's log",
        )
    } else if says(&OUT_OF_MEMORY) {
        let cause = "is out of memory: lower --micro-batch-size and raise --micro-batches to match, \
                     or in a job lower its batch size";
        (WorkloadError::Failed, cause)
    } else if says(&["nvrtc", "cudainstallation"]) {
        (
            WorkloadError::Usage,
            "needs the CUDA toolkit beside its driver: install it, and set CUDA_PATH",
        )
    } else {
        return None;
    };
    Some(kind(format!("{} ({}) {cause}\n{text}", gpu.device, gpu.name)))
}
