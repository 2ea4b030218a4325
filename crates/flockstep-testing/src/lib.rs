//! What the tests of several crates share. It is not published.

#![allow(missing_docs, reason = "only Flockstep's own crates use this one")]

mod browser;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use browser::Browser;
use flockstep_core::config::Length;
use flockstep_core::workload::{Dataset, Measure, MicroBatch};
use flockstep_core::{Config, Context, Event, Factory, Port, WorkloadError};
use tokio::sync::mpsc;
pub use weights::{Problem, Weights};

/// Fits one weight to the mean of the numbers 0 to 9.
pub struct Mean {
    fails: Box<dyn Fn(&MicroBatch) -> bool>,
}

/// The workload, whose compute panics for each micro-batch that `fails`.
pub fn failing(fails: impl Fn(&MicroBatch) -> bool + Clone + Send + Sync + 'static) -> Factory {
    Factory::new("mean", move |context: &Context| {
        let (rate, fails) = (context.get("lr", 0.25)?, Box::new(fails.clone()));
        Ok(Weights::new(Mean { fails }, 1, rate))
    })
}

pub fn factory() -> Factory {
    failing(|_| false)
}

impl Problem for Mean {
    fn data(&self) -> Dataset {
        Dataset::new(10, "digits")
    }

    fn gradient(
        &self,
        weights: &[f32],
        batch: &MicroBatch,
    ) -> Result<(Measure, Vec<f32>), WorkloadError> {
        assert!(!(self.fails)(batch), "a scripted failure");
        let errors = batch.samples.iter().map(|&sample| weights[0] - sample as f32);
        let loss = errors.clone().map(|error| f64::from(error * error)).sum();
        Ok((Measure::new(loss, batch.samples.len() as u64), vec![errors.sum()]))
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
