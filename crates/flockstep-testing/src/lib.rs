//! What the unit tests of several crates share. It is not published.

#![allow(missing_docs, reason = "only Flockstep's own crates use this one")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use flockstep_core::config::Length;
use flockstep_core::workload::{
    Dataset, EvalBatch, Layout, Measure, MicroBatch, Outcome, Slot, Spec, Update,
};
use flockstep_core::{
    Buffer, Config, Context, Event, Factory, Pool, Port, Snapshot, Tensor, Workload, WorkloadError,
};
use tokio::sync::mpsc;

/// Fits one weight to the mean of the numbers 0 to 9.
pub struct Mean {
    weight: f32,
    rate: f32,
    slots: BTreeMap<Slot, f32>,
    fails: Box<dyn Fn(&MicroBatch) -> bool>,
}

/// The workload, whose compute panics for each micro-batch that `fails`.
pub fn failing(fails: impl Fn(&MicroBatch) -> bool + Clone + Send + Sync + 'static) -> Factory {
    Factory::new("mean", move |context: &Context| {
        let (rate, fails) = (context.get("lr", 0.25)?, Box::new(fails.clone()));
        Ok(Mean { weight: 0.0, rate, slots: BTreeMap::new(), fails })
    })
}

pub fn factory() -> Factory {
    failing(|_| false)
}

impl Workload for Mean {
    fn spec(&self) -> Spec {
        Spec::new(Layout::new([("weight".into(), vec![1])], []), Dataset::new(10, "digits"))
    }

    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        assert!(!(self.fails)(batch), "a scripted failure");
        let errors = batch.samples.iter().map(|&sample| self.weight - sample as f32);
        self.slots.insert(slot, errors.clone().sum());
        let loss = errors.map(|error| f64::from(error * error)).sum();
        Ok(Outcome::new(Measure::new(loss, batch.samples.len() as u64), [0].into_iter().collect()))
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        self.slots.insert(into, self.slots[&into] + self.slots[&from]);
        Ok(())
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        Ok(pool.copy_of(&[self.slots[&slot]])?)
    }

    fn apply(&mut self, values: &Buffer, _: &Update) -> Result<(), WorkloadError> {
        self.weight -= self.rate * values.as_slice::<f32>()[0];
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = Snapshot::default();
        snapshot.model.insert("weight".into(), Tensor::from_f32([1], &[self.weight]));
        Ok(snapshot)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.weight = snapshot.model["weight"].to_f32().unwrap()[0];
        Ok(())
    }

    fn evaluate(&mut self, _: &EvalBatch) -> Result<Measure, WorkloadError> {
        Err(WorkloadError::failed("it has no validation data"))
    }
}

/// Eight small steps in `run_dir`.
pub fn config(run_dir: &Path) -> Config {
    let mut config = Config::default();
    config.run_dir = run_dir.into();
    config.length = Length::Steps(8);
    (config.micro_batches, config.micro_batch_size) = (3, 1);
    config
}

/// Every file under `dir`, with its bytes.
pub fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| match std::fs::read(&path) {
            Ok(bytes) => BTreeMap::from([(path, bytes)]),
            Err(_) => files(&path),
        })
        .collect()
}

/// The journal of the run in `dir`.
pub fn events(dir: &Path) -> Vec<Event> {
    let text = std::fs::read_to_string(dir.join("events.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The receiving end of a [`mailbox`].
pub struct Mailbox<T>(mpsc::UnboundedReceiver<T>);

pub fn mailbox<T: Send + 'static>() -> (Port<T>, Mailbox<T>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Port::new(move |message| drop(sender.send(message))), Mailbox(receiver))
}

impl<T> Mailbox<T> {
    pub async fn next(&mut self) -> T {
        soon(self.0.recv()).await.expect("the port was dropped")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Turns a hang into a failure.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("it hung")
}
