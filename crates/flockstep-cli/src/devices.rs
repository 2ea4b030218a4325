//! The `devices` command: what the workload could compute on here, and how fast.

use clap::{ArgMatches, Command};
use flockstep_core::config::{Device, Placement};
use flockstep_core::workload::Accelerator;
use flockstep_core::{Config, Factory, WorkloadError};
use flockstep_device::STACK_BYTES;
use flockstep_launch::wording::columns;
use flockstep_run::Error;
use indicatif::HumanBytes;
use serde_json::json;

use super::flag::switch;
use super::tool::print;

/// The settings that say what is measured. The others are taken too, so that a run's command line
/// works as it is.
const SHOWN: [&str; 7] =
    ["config", "set", "workload", "python", "python-exe", "micro-batch-size", "threads"];

pub(super) fn command(with_settings: impl FnOnce(Command) -> Command) -> Command {
    let command = Command::new("devices").about("List the devices found here").args([
        switch("measure", "Build the workload on each device, and time a micro-batch"),
        switch("json", "Print JSON"),
    ]);
    with_settings(command).after_help(None::<&str>).mut_args(|arg| {
        let id = arg.get_id().as_str();
        let shown = SHOWN.contains(&id) || matches!(id, "measure" | "json");
        arg.hide(!shown).help_heading(None)
    })
}

pub(super) fn run(factory: &Factory, config: &Config, arguments: &ArgMatches) -> Result<(), Error> {
    let mut everywhere = config.clone();
    everywhere.device = Placement::Auto;
    let hardware = factory.hardware(&everywhere)?;
    let mut cpu = Accelerator::new(Device::Cpu, processor(), "host");
    (cpu.memory, cpu.auto) =
        (flockstep_buffer::host_memory(), hardware.placement() == Placement::from(Device::Cpu));
    let mut notes = hardware.notes;
    let mut rows = Vec::new();
    for found in std::iter::once(cpu).chain(hardware.accelerators) {
        let speed = arguments.get_flag("measure").then(|| measure(factory, config, found.device));
        let speed = speed.transpose().unwrap_or_else(|error| {
            notes.push(format!("{} was not measured: {error}", found.device));
            None
        });
        rows.push((found, speed));
    }
    print(if arguments.get_flag("json") { as_json(&rows, &notes) } else { table(&rows, &notes) })
}

/// The samples a second of the workload on `device`.
fn measure(factory: &Factory, config: &Config, device: Device) -> Result<f64, WorkloadError> {
    let mut config = config.clone();
    config.device = device.into();
    let probe = || {
        let time = flockstep_device::time_a_micro_batch(config.clone(), factory.clone())?;
        Ok(f64::from(config.micro_batch_size) / time.as_secs_f64())
    };
    // A framework may bind the thread that builds to its own pool.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, probe);
        thread?.join().unwrap_or_else(|_| Err(WorkloadError::failed("the workload panicked")))
    })
}

fn processor() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{} x {cores}", model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()))
}

fn as_json(rows: &[(Accelerator, Option<f64>)], notes: &[String]) -> String {
    let devices = rows.iter().map(|(found, speed)| {
        json!({
            "device": found.device.to_string(),
            "name": found.name,
            "backend": found.backend,
            "memory": found.memory,
            "auto": found.auto,
            "samples_per_second": speed,
        })
    });
    json!({ "devices": Vec::from_iter(devices), "notes": notes }).to_string()
}

fn table(rows: &[(Accelerator, Option<f64>)], notes: &[String]) -> String {
    let measured = rows.iter().any(|(_, speed)| speed.is_some());
    let heads =
        ["DEVICE", "NAME", "BACKEND", "MEMORY", "AUTO", if measured { "SAMPLES/S" } else { "" }];
    let mut cells = vec![heads.map(String::from)];
    cells.extend(rows.iter().map(|(found, speed)| {
        [
            found.device.to_string(),
            found.name.clone(),
            found.backend.clone(),
            found.memory.map_or("unknown".into(), |bytes| HumanBytes(bytes).to_string()),
            if found.auto { "yes" } else { "no" }.into(),
            speed.map(|speed| format!("{speed:.1}")).unwrap_or_default(),
        ]
    }));
    let gap = notes.first().map(|_| String::new());
    Vec::from_iter(columns(&cells).chain(gap).chain(notes.iter().cloned())).join("\n")
}
