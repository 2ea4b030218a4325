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

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep::jobs::JobBatch;
use flockstep::workload::{
    Dataset, EvalBatch, Layout, Measure, MicroBatch, Outcome, Slot, Spec, Update,
};
use flockstep::{Buffer, Context, Factory, Pool, Snapshot, Tensor, Workload, WorkloadError};
use rustix::process::{Signal, getpid, kill_process};

struct Items {
    weight: f32,
    slots: BTreeMap<Slot, f32>,
    item: Duration,
    batches: u64,
    killed_at: Option<u64>,
    panics_at: Option<u64>,
}

/// The workload. Its weight starts at 0, and is the number of steps that it has trained.
pub fn factory() -> Factory {
    Factory::new("items", |context: &Context| {
        Ok(Items {
            weight: 0.0,
            slots: BTreeMap::new(),
            item: Duration::from_micros(context.operational("item-us")?.unwrap_or(0)),
            batches: 0,
            killed_at: context.operational("killed-at")?,
            panics_at: context.operational("panics-at")?,
        })
    })
    .with_defaults("steps = 3\nmicro-batches = 1")
}

/// What a model with `weight` makes of `item`.
pub fn output(weight: f32, item: u64) -> Vec<u8> {
    format!("{item} at {weight}").into()
}

impl Workload for Items {
    fn process(&mut self, batch: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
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
            _ => Ok(items.map(|item| output(self.weight, item)).collect()),
        }
    }

    fn spec(&self) -> Spec {
        Spec::new(Layout::new([("weight".into(), vec![1])], []), Dataset::endless("nothing"))
    }

    fn compute(&mut self, _: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        self.slots.insert(slot, 1.0);
        Ok(Outcome::new(Measure::new(1.0, 1), [0].into_iter().collect()))
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        self.slots.insert(into, self.slots[&into] + self.slots[&from]);
        Ok(())
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        Ok(pool.copy_of(&[self.slots[&slot]])?)
    }

    fn apply(&mut self, mean: &Buffer, _: &Update) -> Result<(), WorkloadError> {
        self.weight += mean.as_slice::<f32>()[0];
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = Snapshot::default();
        snapshot.model.insert("weight".into(), Tensor::from_f32([1], &[self.weight]));
        Ok(snapshot)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.weight = snapshot.model["weight"].to_f32().expect("it is f32")[0];
        Ok(())
    }

    fn evaluate(&mut self, _: &EvalBatch) -> Result<Measure, WorkloadError> {
        Err(WorkloadError::failed("it has no validation data"))
    }
}
