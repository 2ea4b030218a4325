//! Batch inference with a trained run's newest checkpoint, over all devices:
//! `cargo run --release -p digits --bin predict -- runs/digits [DEVICES]`.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use flockstep::config::Placement;
use flockstep::jobs::{Job, Setup, Strategy};

fn main() -> ExitCode {
    predict()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn predict() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let run_dir = arguments.next().ok_or("usage: predict RUN_DIR [auto|cpu,wgpu:0,...]")?;
    let devices = arguments.next().map_or(Ok(Placement::Auto), |list| list.parse())?;

    let mut digits = Ok(0);
    let setup = Setup::from_run(run_dir, digits::factory())?.configure(|config| {
        config.device = devices;
        digits = digits::held_out(config);
    });
    let (digits, cluster) = (digits?, setup.start()?);

    let job = Job::new("held-out", 0..digits).task("predict").batch_size(30);
    cluster.submit(job.strategy(Strategy::Adaptive))?;
    let completed = cluster.wait("held-out", Duration::from_mins(10))?;

    for device in cluster.devices()? {
        let name = device.probe.map_or(device.id.to_string(), |probe| probe.device);
        println!("{name} read {} digits", device.items);
    }
    let outputs = completed.iter().flat_map(|assignment| &assignment.outputs);
    let right = outputs.filter(|output| output[0] == output[1]).count();
    println!("{right} of {digits} are right");
    Ok(())
}
