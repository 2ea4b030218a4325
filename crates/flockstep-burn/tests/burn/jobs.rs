//! Jobs on Burn's devices.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use flockstep::config::Device;
use flockstep::jobs::{Job, JobBatch, Setup, Strategy};
use flockstep::{Config, Context, WorkloadError};

use crate::support::net;

const PATIENCE: Duration = Duration::from_mins(1);

/// Runs a job of one item for each of `devices`, with `work` before each. Returns who did them.
fn run(
    devices: usize,
    work: impl Fn() -> Result<(), WorkloadError> + Clone + Send + Sync + 'static,
) -> Vec<u32> {
    let factory = move |context: &Context| {
        let work = work.clone();
        net(context)?.task("", move |_, _: &JobBatch, _| work().map(|()| vec![Vec::new()])).build()
    };
    let cluster =
        Setup::new(Config::default(), factory).devices(vec![Device::Cpu; devices]).start().unwrap();
    cluster
        .submit(Job::new("job", 0..devices as u64).batch_size(1).strategy(Strategy::Equal))
        .unwrap();
    let completed = cluster.wait("job", PATIENCE).unwrap();
    completed.iter().flat_map(|done| &done.parts).map(|part| part.device.0).collect()
}

#[test]
fn the_devices_of_one_process_work_at_the_same_time() {
    let meeting = Arc::new(Barrier::new(3));
    let meet = move || {
        meeting.wait();
        Ok(())
    };
    assert_eq!(run(3, meet).len(), 3);
}

#[test]
fn a_lost_device_is_replaced_and_one_that_only_failed_is_kept() {
    for (error, finisher) in
        [(WorkloadError::DeviceLost("gone".into()), 1), (WorkloadError::failed("once"), 0)]
    {
        let armed = Arc::new(AtomicBool::new(true));
        let once =
            move || if armed.swap(false, Ordering::Relaxed) { Err(error.clone()) } else { Ok(()) };
        assert_eq!(run(1, once), [finisher]);
    }
}
