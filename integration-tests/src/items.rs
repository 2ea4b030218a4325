//! A workload for jobs. It trains one weight, and an item's output is the item with that weight.
//!
//! | `--set` | Meaning |
//! |---|---|
//! | `item-us` | Each item takes this many microseconds |
//! | `killed-at` | The process is killed in this batch of its own, counted from 1 |
//! | `panics-at` | Each replica panics in this batch of its own |
//!
//! | Task | Each batch |
//! |---|---|
//! | `fail` | Fails |
//! | `short` | Lacks an output |
//! | `large` | Has a mebibyte for each item |

use std::time::Duration;

use flockstep::jobs::JobBatch;
use flockstep::workload::{Dataset, Measure, MicroBatch};
use flockstep::{Context, Factory, WorkloadError};
use flockstep_testing::{Problem, Weights};
use rustix::process::{Signal, getpid, kill_process};

struct Items {
    item: Duration,
    batches: u64,
    killed_at: Option<u64>,
    panics_at: Option<u64>,
}

/// The workload. Its weight starts at 0, and is the number of steps that it has trained.
pub fn factory() -> Factory {
    Factory::new("items", |context: &Context| {
        let items = Items {
            item: Duration::from_micros(context.operational("item-us")?.unwrap_or(0)),
            batches: 0,
            killed_at: context.operational("killed-at")?,
            panics_at: context.operational("panics-at")?,
        };
        Ok(Weights::new(items, 1, 1.0))
    })
    .with_defaults("steps = 3\nmicro-batches = 1")
}

/// What a model with `weight` makes of `item`.
pub fn output(weight: f32, item: u64) -> Vec<u8> {
    format!("{item} at {weight}").into()
}

impl Problem for Items {
    fn process(
        &mut self,
        weights: &[f32],
        batch: &JobBatch,
    ) -> Result<Vec<Vec<u8>>, WorkloadError> {
        self.batches += 1;
        if self.killed_at == Some(self.batches) {
            kill_process(getpid(), Signal::KILL).map_err(WorkloadError::failed)?;
        }
        assert_ne!(self.panics_at, Some(self.batches), "a scripted panic");
        let items = batch.items.clone();
        std::thread::sleep(self.item * items.clone().count() as u32);
        match batch.task.as_str() {
            "fail" => Err(WorkloadError::failed("a scripted failure")),
            "short" => Ok(items.skip(1).map(|_| Vec::new()).collect()),
            "large" => Ok(items.map(|_| vec![0; 1 << 20]).collect()),
            _ => Ok(items.map(|item| output(weights[0], item)).collect()),
        }
    }

    fn data(&self) -> Dataset {
        Dataset::endless("nothing")
    }

    fn gradient(&self, _: &[f32], _: &MicroBatch) -> Result<(Measure, Vec<f32>), WorkloadError> {
        Ok((Measure::new(1.0, 1), vec![-1.0]))
    }
}
