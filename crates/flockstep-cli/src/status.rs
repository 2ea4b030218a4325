//! The `status` command.

use std::fmt::Write;
use std::path::Path;

use clap::{ArgMatches, Command};
use flockstep_checkpoint::Store;
use flockstep_core::Event;
use flockstep_core::message::admin::{MemberStatus, SaveState, SaveStatus, Status};
use flockstep_launch::wording::{self, number, time};
use flockstep_rpc::{Overview, Question};
use flockstep_run::run_dir::{Journal, Lock, Record, RunDirError};
use flockstep_run::{Error, step_of};
use serde_json::{Value, json};

use super::flag::switch;
use super::tool::{self, Run};

pub(super) fn command() -> Command {
    let json = switch("json", "Print one JSON object");
    let about = "Show a run's step, loss, workers, queues, checkpoints and patches";
    Command::new("status").about(about).args(tool::run_arguments("10s")).arg(json)
}

pub(super) async fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let run = Run::named(arguments)?;
    let overview = match (run.remote(), run.dir()) {
        (Err(RunDirError::OutOfReach { .. }), Some(dir)) => {
            let mut status = from_files(dir)?;
            let newest = |store: Store| Ok(store.latest_step().map_err(RunDirError::from)?);
            status.checkpoint = run.with_store(false, newest).await?;
            Overview { run: Some(status), ..Overview::default() }
        }
        (remote, _) => remote?.ask(&Question::Status).await?,
    };
    match arguments.get_flag("json") {
        true => tool::print(to_json(&overview)),
        false => tool::print(to_text(&overview).trim_end()),
    }
}

/// What the run directory tells of a run whose scheduler cannot be asked.
fn from_files(dir: &Path) -> Result<Status, RunDirError> {
    let mut status = Status::default();
    if let Some(record) = Record::read(dir)? {
        (status.term, status.patches) = (record.term, record.patches);
    }
    let ending = Journal::latest(dir, |event| match event {
        Event::RunFinished { .. } => Some("finished".into()),
        Event::RunStopped { .. } => Some("stopped".into()),
        Event::RunFailed { cause } => Some(format!("failed: {cause}")),
        Event::SchedulerStarted { .. } | Event::StepCommitted { .. } => Some("interrupted".into()),
        _ => None,
    });
    let live = Lock::is_held(dir).then(|| "live, with no scheduler that listens".into());
    status.state = live.or(ending).unwrap_or("not started".into());
    status.step = Journal::latest(dir, |event| step_of(&event)).unwrap_or(0);
    let latest_loss = Journal::latest(dir, |event| match event {
        Event::StepCommitted { step, epoch, loss: loss @ Some(_), .. } if step <= status.step => {
            Some((epoch, loss))
        }
        _ => None,
    });
    (status.epoch, status.loss) = latest_loss.unwrap_or_default();
    Ok(status)
}

/// Scripts depend on these keys, so they are spelled here and not taken from a type.
fn to_json(Overview { run, coordinator }: &Overview) -> Value {
    let Some(run) = run else { return json!({ "coordinator": coordinator }) };
    let worker = |worker: &MemberStatus| {
        let queues = worker.queues;
        json!({
            "worker": worker.peer.id, "address": worker.peer.address, "rank": worker.rank,
            "step": worker.step, "last_seen": worker.last_seen.as_secs_f64(),
            "active": worker.active, "updates": worker.updates,
            "queues": {
                "compute": queues.compute, "communication": queues.communication,
                "checkpoint": queues.checkpoint,
            },
        })
    };
    let patches = run.patches.iter().map(|p| json!({ "step": p.step, "settings": p.settings }));
    json!({
        "state": run.state, "term": run.term, "step": run.step, "total_steps": run.total_steps,
        "epoch": run.epoch, "loss": run.loss, "checkpoint": run.checkpoint, "save": run.save,
        "active_workers": active(run), "aggregations": run.aggregations,
        "dropped_updates": run.dropped_updates,
        "workers": Value::from_iter(run.workers.iter().map(worker)),
        "patches": Value::from_iter(patches), "coordinator": coordinator,
    })
}

fn to_text(Overview { run, coordinator }: &Overview) -> String {
    let Some(run) = run else { return coordinator.to_string() };
    let total = run.total_steps.map_or(String::new(), |total| format!(" of {total}"));
    let mut rows = vec![("state", run.state.clone()), ("step", format!("{}{total}", run.step))];
    rows.push(("epoch", run.epoch.to_string()));
    rows.extend(run.loss.map(|loss| ("loss", number(loss))));
    rows.push(("checkpoint", run.checkpoint.map_or("none".into(), |step| format!("step {step}"))));
    rows.extend((!run.workers.is_empty()).then(|| ("workers", format!("{} active", active(run)))));
    if run.aggregations > 0 || !run.dropped_updates.is_empty() {
        let kinds = run.dropped_updates.iter().map(|(kind, count)| format!(", {count} {kind}"));
        let dropped: u64 = run.dropped_updates.values().sum();
        rows.push(("merges", run.aggregations.to_string()));
        rows.push(("dropped", format!("{dropped} updates{}", String::from_iter(kinds))));
    }
    let unsettled = run.save.iter().filter(|save| save.state != SaveState::Complete);
    rows.extend(unsettled.map(|save| ("save", describe(save))));
    rows.extend(run.patches.iter().map(|patch| ("patch", wording::patch(patch))));
    let mut text =
        String::from_iter(rows.iter().map(|(name, value)| format!("{name:<11}{value}\n")));

    if !run.workers.is_empty() {
        text += "\n    worker  rank  state        step   updates  last seen  compute  comm  store  address\n";
    }
    for MemberStatus { peer, rank, step, last_seen, active, updates, queues, .. } in &run.workers {
        let (state, seen) = (if *active { "active" } else { "joining" }, time(*last_seen));
        let _ = writeln!(
            text,
            "{:>10}{rank:>6}  {state:<7}{step:>10}{updates:>10}{seen:>11}{:>9}{:>6}{:>7}  {}",
            peer.id.0, queues.compute, queues.communication, queues.checkpoint, peer.address
        );
    }
    if *coordinator != Default::default() {
        let _ = write!(text, "\n{coordinator}");
    }
    text
}

fn active(run: &Status) -> usize {
    run.workers.iter().filter(|worker| worker.active).count()
}

fn describe(save: &SaveStatus) -> String {
    let done = save.workers.iter().filter(|share| share.done).count();
    let state = if save.state == SaveState::Aborted { "aborted" } else { "under way" };
    format!("step {} {state}, with {done} of {} shares written", save.step, save.workers.len())
}
