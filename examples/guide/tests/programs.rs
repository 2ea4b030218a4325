//! The example's programs, as a user runs them.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use burn::data::dataloader::batcher::Batcher;
use burn::nn::LinearConfig;
use burn::nn::loss::CrossEntropyLoss;
use burn::optim::SgdConfig;
use burn::tensor::Device;
use flockstep::config::Length;
use flockstep::{Config, Context, Factory};
use flockstep_burn::{Builder, Dataset, Loss, Model};
use guide::data::{self, DigitBatcher};

const PATIENCE: Duration = Duration::from_millis(100);

fn output(program: &str, before: &str, folder: &Path, after: &str) -> String {
    let mut command = Command::new(program);
    command.args(before.split_whitespace()).arg(folder).args(after.split_whitespace());
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn right_answers(folder: &Path) -> f64 {
    let said = output(env!("CARGO_BIN_EXE_infer"), "", folder, "");
    said.strip_suffix(" of 360 are right\n").unwrap().parse().unwrap()
}

#[test]
fn processes_and_threads_train_one_model_which_burn_alone_loads() {
    let [processes, threads] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let flags = "run --device cpu --workers 3 --run-dir";
    output(env!("CARGO_BIN_EXE_guide"), flags, processes.path(), "");
    let said = output(env!("CARGO_BIN_EXE_one_process"), "", threads.path(), "cpu,cpu");
    let [first, second] = [&processes, &threads]
        .map(|run| std::fs::read(run.path().join("model.safetensors")).unwrap());
    assert!(first == second, "the models differ");

    let right = right_answers(processes.path());
    assert!(right >= 345.0, "{right}");
    assert!(said.contains(&format!("accuracy {:.2}%", right / 3.6)), "{said}");
    assert!(said.contains("the dashboard is at http://127.0.0.1:"), "{said}");
}

#[test]
fn burns_learner_trains_the_same_parts() {
    let folder = tempfile::tempdir().unwrap();
    output(env!("CARGO_BIN_EXE_learner"), "", folder.path(), "");
    // Its generator is not seeded, so the bar leaves room.
    assert!(right_answers(folder.path()) >= 300.0);
}

/// It is the only test here that uses Burn in this process, where any other would take turns too.
#[test]
fn two_devices_of_one_process_compute_at_once_with_the_digest_of_one() {
    let digest = |devices: &str, meeting: Arc<Meeting>| {
        let factory = Factory::from(move |context: &Context| {
            let model = Model::init(context, |device| LinearConfig::new(64, 10).init(device))?;
            let (digits, meeting) = (Dataset::from_burn(data::train(), ""), Arc::clone(&meeting));
            let batcher = |items, device: &Device| DigitBatcher.batch(items, device);
            Builder::new(model, digits, batcher, move |linear, batch| {
                meeting.attend();
                let logits = linear.forward(batch.images.flatten::<2>(1, 2));
                let criterion = CrossEntropyLoss::new(None, &logits.device());
                Ok(Loss::mean(criterion.forward(logits, batch.targets)))
            })
            .optimizer(SgdConfig::new().init(), 0.1)
            .build()
        });
        let (mut config, folder) = (Config::default(), tempfile::tempdir().unwrap());
        (config.run_dir, config.device) = (folder.path().into(), devices.parse().unwrap());
        (config.length, config.micro_batches) = (Length::Steps(50), 2);
        config.min_workers = devices.split(',').count() as u32;
        flockstep::run(config, factory).unwrap().digest
    };
    let meeting = Arc::<Meeting>::default();
    let two = digest("cpu,cpu", Arc::clone(&meeting));
    assert!(*meeting.most.lock().unwrap() > 1, "the forward passes took turns");
    assert_eq!(digest("cpu", meeting), two);
}

/// Counts the most threads that have attended at once.
#[derive(Default)]
struct Meeting {
    most: Mutex<usize>,
    present: AtomicUsize,
    changed: Condvar,
}

impl Meeting {
    /// Until two have met, each waits a while for the other.
    fn attend(&self) {
        let mut most = self.most.lock().unwrap();
        *most = (*most).max(self.present.fetch_add(1, Ordering::Relaxed) + 1);
        self.changed.notify_all();
        let _most = self.changed.wait_timeout_while(most, PATIENCE, |most| *most < 2);
        self.present.fetch_sub(1, Ordering::Relaxed);
    }
}
