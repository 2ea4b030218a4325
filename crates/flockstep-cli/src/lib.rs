//! The command line that a training binary gets, with a module for each command.
//!
//! Programs use it through the `flockstep` crate. Its own interface changes freely.

mod access;
mod arguments;
mod checkpoint;
mod coordinator;
mod credentials;
mod debug;
mod devices;
mod doctor;
mod election;
mod flag;
mod launch;
mod logging;
mod patch;
mod progress;
mod replay;
mod report;
mod rewind;
mod scheduler;
mod site;
mod standby;
mod status;
#[cfg(test)]
mod tests;
mod token;
mod tool;
mod watch;
mod worker;

use std::process::ExitCode;
use std::time::Instant;

use clap::ArgMatches;
use flockstep_core::config::Device;
use flockstep_core::{Config, Factory};
use flockstep_launch::launcher::{self, Growth, LAUNCHED_BY};
use flockstep_launch::node::block_on;
use flockstep_launch::serving;
use flockstep_launch::signals::Signals;
use flockstep_run::placement::may_add_workers;
use flockstep_run::{Cause, Claim, Error, Notice, os, settings};

/// Gives a binary the whole command line for `factory`'s workload. Return its result from `main`.
///
/// `run` starts the scheduler and the workers by running this program again, so whatever comes
/// before this call is done in each of them. The exit status is 0 for a finished run, and
/// otherwise [`ErrorKind::exit_status`](flockstep_run::ErrorKind::exit_status).
pub fn main(factory: impl Into<Factory>) -> ExitCode {
    let Err(error) = dispatch(factory.into().and_then(flockstep_launch::init::load)) else {
        return ExitCode::SUCCESS;
    };
    logging::end_with(&error);
    error.kind().exit_status().into()
}

fn dispatch(factory: Factory) -> Result<(), Error> {
    let defaults = settings::defaults(&factory)?;
    let matches = arguments::command(factory.name(), &defaults).get_matches();
    let Some((command, arguments)) = matches.subcommand() else { return Ok(()) };
    let launcher = arguments.try_get_one::<i32>(LAUNCHED_BY).ok().flatten();
    launcher.map_or(Ok(()), |&pid| launcher::die_with(pid)).map_err(os("follow the launcher"))?;
    logging::start(arguments);
    let settings = |defaults| {
        let resolve = |defaults| arguments::run_settings(defaults, arguments, std::env::vars_os());
        // The settings name the workload, whose own defaults lie under them.
        let chosen = factory.select(resolve(defaults)?.workload.as_deref())?;
        let config = resolve(settings::defaults(chosen)?)?;
        settings::check_fit(&config, chosen)?;
        Ok::<_, Error>(config)
    };
    match (command, launcher) {
        ("status", _) => block_on(status::run(arguments)),
        ("patch", _) => block_on(patch::run(arguments)),
        ("replay", _) => replay::run(&factory, arguments),
        ("rewind", _) => block_on(rewind::run(arguments)),
        ("checkpoint", _) => block_on(checkpoint::run(arguments)),
        ("coordinator", _) => block_on(coordinator::run(arguments)),
        ("devices", _) => devices::run(&factory, &settings(defaults)?, arguments),
        ("doctor", _) => doctor::run(settings(defaults)?, &factory, arguments),
        ("report", _) => report::run(arguments),
        ("token", _) => token::run(arguments),
        ("credentials", _) => credentials::run(arguments),
        ("launch", _) => launch::run(settings(defaults)?, &factory, arguments),
        ("worker", _) => block_on(worker::run(factory.clone(), defaults, arguments)),
        ("scheduler", Some(_)) => block_on(scheduler::run_launched(arguments)),
        ("scheduler", None) => block_on(scheduler::run(settings(defaults)?, &factory, arguments)),
        _ if arguments.get_one(debug::FLAG) == Some(&true) => {
            debug::run(settings(defaults)?, &factory)
        }
        _ => run(settings(defaults)?, &factory, arguments)
            .map_err(|error| arguments::locate(error, arguments, std::env::vars_os())),
    }
}

fn run(mut config: Config, factory: &Factory, arguments: &ArgMatches) -> Result<(), Error> {
    factory.place(&mut config)?;
    let named = config.run_dir.clone();
    let mut claim = Claim::new(config)?;
    let placed = claim.place(factory)?;
    let config = claim.config();
    factory.place(config)?;
    config.grows = may_add_workers(config) && config.device == Device::Cpu.into();
    let site = site::given(arguments)?;
    block_on(async {
        let mut signals = Signals::install()?;
        let factory = factory.clone();
        let checking = tokio::task::spawn_blocking(move || {
            claim.check_workload(&factory).map(|observer| (claim, observer))
        });
        let (claim, observer) = tokio::select! {
            checked = checking => checked.map_err(os("check the workload"))??,
            // There is nothing to save yet, and what the build has started dies with this process.
            _ = signals.next() => return Err(Cause::Unstarted.into()),
        };
        let (_lock, config) = claim.commit()?;
        observer.follow(&config.run_dir);
        let notices = progress::show(named);
        placed.into_iter().for_each(|placed| notices.send(Notice::Note(placed)));
        site.warn_if_open(&notices);
        serving::warn_of_patches(&config, &notices)?;
        if let Some(length) = config.schedule_length {
            let warning =
                format!("schedules span {length} (--schedule-length), not this launch's length");
            notices.send(Notice::Warning(warning));
        }
        if config.min_workers > config.workers {
            notices.send(Notice::Warning(format!(
                "--min-workers is {} and --workers only {}, so the run waits for more: \
                 start each with `worker --join {}`",
                config.min_workers, config.workers, site.address
            )));
        }
        let growth =
            config.grows.then(|| Growth::new(&config, observer.gradient_bytes, Instant::now()));
        launcher::launch(config, site, 0, growth, signals, notices).await.map(drop)
    })
}
