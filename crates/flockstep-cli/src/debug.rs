//! `run --debug`: the scheduler and one worker in this process, where a debugger can stop them.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use clap::Arg;
use clap::builder::BoolishValueParser;
use flockstep_core::config::Placement;
use flockstep_core::{Config, Event, Factory};
use flockstep_launch::node::block_on;
use flockstep_launch::signals::Signals;
use flockstep_launch::{Run, wording};
use flockstep_run::{Cause, Claim, Error, os};

use super::flag::with_variable;

pub(super) const FLAG: &str = "debug";
/// Nobody stays at a breakpoint for longer.
const PATIENCE: Duration = Duration::from_hours(24 * 7);

pub(super) fn argument() -> Arg {
    let help = "Train on one worker in the foreground, where breakpoints and prints work";
    let flag = with_variable(FLAG, "BOOL", help).value_parser(BoolishValueParser::new());
    flag.num_args(0..=1).default_missing_value("true")
}

pub(super) fn run(mut config: Config, factory: &Factory) -> Result<(), Error> {
    factory.place(&mut config)?;
    let mut claim = Claim::new(config.clone())?;
    claim.place(factory)?;
    config.device = Placement::from(claim.config().device.of_worker(0));
    drop(claim);
    (config.workers, config.grows, config.min_workers, config.max_restarts) = (1, false, 1, 0);
    (config.compute_timeout, config.checkpoint_timeout) = (PATIENCE, PATIENCE);
    (config.python.debug, config.python.loader_workers) = (true, 0);

    let (run_dir, began) = (config.run_dir.clone(), Instant::now());
    let run = Run::new(config, factory.clone()).on_event(move |event| {
        let line = match event {
            Event::RunFinished { summary, note } => {
                Some(wording::conclude(summary, note.as_deref(), &run_dir, began.elapsed()))
            }
            event => wording::describe(event, false),
        };
        line.map(|line| writeln!(io::stdout(), "{line}"));
    });
    let (drainer, (ended, end)) = (run.drainer(), tokio::sync::oneshot::channel());
    block_on(async {
        let (drain, abort) = Signals::install()?.split();
        // Not one of the runtime's threads, for which its shutdown would wait.
        std::thread::Builder::new()
            .spawn(move || drop(ended.send(run.finish())))
            .map_err(os("start a thread"))?;
        tokio::spawn(async move {
            drain.await;
            drainer.drain();
        });
        tokio::select! {
            result = end => result.map_err(|_| Cause::Failed("the run panicked".into()))?.map(drop),
            () = abort => Err(Cause::Failed("interrupted".into()).into()),
        }
    })
}
