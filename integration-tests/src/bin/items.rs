//! The workload for jobs with Flockstep's whole command line, and the benchmark of strategies.
//!
//! `items bench` runs one job on three worker processes of speeds 1 : 2 : 4, whose compute is
//! simulated by waiting. It prints the seconds from submission to result, as JSON.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use flockstep::jobs::{Job, Setup, Strategy};
use integration_tests::{harness, items};

/// The microseconds that an item takes on each device.
const ITEM_US: [u32; 3] = [4000, 2000, 1000];
const ITEMS: u64 = 3500;
const BATCH_SIZE: u32 = 10;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<ExitCode, Box<dyn Error>> {
    harness::die_with_harness();
    if std::env::args().nth(1).is_none_or(|command| command != "bench") {
        return Ok(flockstep::main(items::factory()));
    }
    let setup = Setup::new(flockstep::default_config(&items::factory())?, items::factory());
    let cluster = setup.devices([]).listen("127.0.0.1:0").start()?;
    let address = cluster.address().ok_or("it does not listen")?;
    let mut home = harness::Cluster::new(std::env::current_exe()?, "");
    let _workers =
        ITEM_US.map(|time| home.start(&format!("worker --join {address} --set item-us={time}")));
    cluster.wait_for_devices(ITEM_US.len(), TIMEOUT)?;

    let time = |strategy| {
        let started = Instant::now();
        cluster.submit(Job::new("job", 0..ITEMS).batch_size(BATCH_SIZE).strategy(strategy))?;
        let results = cluster.wait("job", TIMEOUT)?;
        let seconds = started.elapsed().as_secs_f64();
        let outputs = results.into_iter().flat_map(|result| result.outputs);
        assert!(outputs.eq((0..ITEMS).map(|item| items::output(0.0, item))));
        Ok::<_, Box<dyn Error>>(seconds)
    };
    let (cold, warm) = (time(Strategy::Adaptive)?, time(Strategy::Adaptive)?);
    let equal = time(Strategy::Equal)?;
    let ideal = ITEMS as f64 / ITEM_US.map(|time| 1e6 / f64::from(time)).iter().sum::<f64>();
    println!("{}", serde_json::json!({"ideal": ideal, "cold": cold, "warm": warm, "equal": equal}));
    Ok(ExitCode::SUCCESS)
}
