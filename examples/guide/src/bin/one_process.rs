//! Trains inside this one process, with a device actor for each GPU and with the dashboard. It takes
//! a run directory, and may take a list of devices, such as `cpu,cpu`.

#[path = "../workload.rs"]
mod workload;

use std::error::Error;
use std::net::Ipv4Addr;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let factory = workload::factory();
    let mut config = flockstep::default_config(&factory)?;
    config.run_dir = arguments.next().ok_or("usage: one_process RUN_DIR [DEVICES]")?.into();
    config.device = arguments.next().as_deref().unwrap_or("auto").parse()?;
    let summary = flockstep::Run::new(config, factory)
        .dashboard((Ipv4Addr::LOCALHOST, 0), |url| println!("the dashboard is at {url}"))
        .finish()?;
    println!("accuracy {:.2}%, digest {}", summary.evaluation["accuracy"], summary.digest);
    Ok(())
}
