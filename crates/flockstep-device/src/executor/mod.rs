//! Runs jobs on a workload. It is the only code that calls one.

mod flat;
mod job;
mod local;
mod lookahead;
mod merger;
mod patching;
mod plain;
mod process;
mod replica;
mod soundness;
mod subtree;
mod transfer;
mod update;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::Mode;
use flockstep_core::message::checkpoint::{Checkpoint, Restored};
use flockstep_core::message::control::Answer;
use flockstep_core::patch::{InForce, Patches};
use flockstep_core::workload::{Built, Measure, Outbox, PendingSnapshot};
use flockstep_core::{Config, Factory, Head, Pool, Prefix, Snapshot, WorkloadError};
pub(crate) use job::{Activity, Computed, Description, Subtree};
pub use job::{Done, Job};
use local::{Bench, Local};
pub use merger::{Gathered, Merger};
pub(crate) use merger::{Slices, slices};
use patching::Builder;
use replica::Replica;
pub(crate) use subtree::Assignment;

/// Owns a workload, and does what the device's machine asks of it.
pub struct Executor {
    builder: Builder,
    pool: Pool,
    replica: Option<Replica>,
    /// The canonical model, in the modes that train in windows.
    local: Option<Local>,
    /// How many of the run's patches the replica has had.
    patched: usize,
}

impl Executor {
    /// An executor that builds its workload at its first job.
    pub fn new(config: Config, factory: Factory, pool: Pool) -> Self {
        Self { builder: Builder { config, factory }, pool, replica: None, local: None, patched: 0 }
    }

    /// Runs `job` to its end, under those of the run's `patches` that hold for it. The start of a
    /// subtree may be `announce`d before that.
    pub fn run(
        &mut self,
        job: Job,
        patches: &Patches,
        announce: &dyn Fn(Prefix),
    ) -> Result<Done, WorkloadError> {
        if matches!(job, Job::Restore { restored: None, .. }) {
            // Dropped before the new one is built, as the device may not have room for both.
            self.replica.take_if(|replica| !replica.pristine);
            self.local = None;
        }
        // Windows train on between the blocks of an evaluation, which must not undo their patches.
        let beside_windows = self.local.is_some() && matches!(job, Job::Evaluate { .. });
        let step = job.settings_of().filter(|_| !beside_windows);
        let patched = step.map_or(self.patched, |step| patches.count_before(step));
        let replica = match self.replica.take() {
            Some(replica) if patched == self.patched => replica,
            old => {
                let loads = matches!(job, Job::Restore { .. } | Job::Assemble { .. });
                self.builder.refit(old, patches.in_force(step.unwrap_or(0)), !loads)?
            }
        };
        self.patched = patched;
        let replica = self.replica.insert(replica);
        let config = &self.builder.config;
        if config.mode != Mode::Sync && self.local.is_none() {
            let Built { workload, spec, .. } = &mut replica.built;
            self.local =
                Some(Local::from_state(&mut workload.snapshot()?, &spec.layout, config.mode)?);
        }
        let job = match &mut self.local {
            Some(local) => {
                match run_in_windows(local, Bench { replica, config, pool: &self.pool }, job)? {
                    ControlFlow::Break(done) => return Ok(done),
                    ControlFlow::Continue(job) => job,
                }
            }
            None => job,
        };
        let Built { workload, spec, revision, .. } = &mut replica.built;
        let (workload, outbox) = (workload.as_mut(), Outbox { pool: &self.pool, announce });
        Ok(match job {
            Job::Build => {
                let probe = workload.probe(&replica.order.micro_batch(&Head::START, 0))?;
                let (outline, revision) = (spec.outline(), revision.clone());
                let on_device = spec.on_device;
                Done::Built(Box::new(Description { outline, revision, probe, on_device }))
            }
            Job::Compute { head, assignment } => {
                Done::Computed(replica.compute(head, &assignment, outbox)?)
            }
            Job::Unload => Done::Unloaded(replica.unload(outbox)?),
            Job::Apply { commit, sum } => {
                replica.apply(&commit, sum, &self.pool, config.on_non_finite)?;
                Done::Applied
            }
            Job::Check { round } => Done::Answered(round, Answer::Checked(workload.digest()?)),
            Job::Evaluate { round, split, start, end } => {
                let mut total = Measure::default();
                for batch in replica.order.eval_batches(split, start..end) {
                    total.add(&workload.evaluate(&batch)?);
                }
                Done::Answered(round, Answer::Evaluated(total))
            }
            Job::Save { round, constants } => {
                let pending: PendingSnapshot = match &self.local {
                    Some(local) => local.state(replica).map(|state| Box::new(move || Ok(state)))?,
                    None => workload.begin_snapshot()?,
                };
                Done::Captured(round, replica.capture(pending, round.step, constants)?)
            }
            Job::Vet { round, patch } => {
                Done::Answered(round, Answer::Vetted(self.builder.vet(replica, patches, *patch)))
            }
            Job::Restore { round, restored: None } => {
                Done::Answered(round, Answer::Restored { head: Head::START, skipped: Vec::new() })
            }
            Job::Restore { round, restored: Some(restored) } => {
                Done::Answered(round, restore(replica, &mut self.local, config.mode, *restored)?)
            }
            Job::Donate { tag, to, part, parts } => {
                let state = match &self.local {
                    Some(local) => local.state(replica)?,
                    None => workload.snapshot()?,
                };
                let data = transfer::encode(&state, part, parts, &self.pool)?;
                Done::Donation { tag, to, data: Arc::new(data) }
            }
            Job::Assemble { round, parts, .. } => {
                load(replica, &mut self.local, config.mode, transfer::decode(parts)?)?;
                Done::Answered(round, Answer::Fetched)
            }
            Job::Export { round } => Done::Weights(round, workload.weights()?),
            Job::Finish { round } => {
                let note = workload.hooks().map_or(Ok(None), |it| it.finish(&config.run_dir))?;
                Done::Answered(round, Answer::Finished(Ok(note)))
            }
            Job::Process { round, batch } => {
                Done::Answered(round, Answer::Processed(process::run(workload, &batch)?))
            }
            Job::Train { .. }
            | Job::Absorb { .. }
            | Job::Undo { .. }
            | Job::Offer { .. }
            | Job::Mix { .. } => {
                return Err(WorkloadError::failed(
                    "the scheduler trains in windows, and this worker does not",
                ));
            }
        })
    }
}

/// Builds the workload on this thread, and has it time the run's first micro-batch.
pub fn time_a_micro_batch(config: Config, factory: Factory) -> Result<Duration, WorkloadError> {
    let mut replica = Builder { config, factory }.refit(None, InForce::default(), false)?;
    let batch = replica.order.micro_batch(&Head::START, 0);
    let time = replica.built.workload.probe(&batch)?.and_then(|probe| probe.micro_batch_time);
    // A probe keeps the cause of a failure to itself.
    time.map_or_else(
        || {
            replica.train_on(&batch, 1, &Pool::new())?;
            Err(WorkloadError::failed("the workload does not time itself"))
        },
        Ok,
    )
}

/// Does the jobs that differ when a run trains in windows, and prepares for the others.
fn run_in_windows(
    local: &mut Local,
    bench: Bench<'_>,
    job: Job,
) -> Result<ControlFlow<Done, Job>, WorkloadError> {
    Ok(ControlFlow::Break(match job {
        Job::Train { lease, number, head } => {
            Done::Trained(lease.round, local.train(bench, &lease, number, head)?)
        }
        Job::Absorb { merged, age, .. } => {
            local.absorb(bench, &merged, age).map(|()| Done::Applied)?
        }
        Job::Undo { delta } => local.undo(bench, &delta).map(|()| Done::Applied)?,
        Job::Offer { round } => Done::Offered(round, Arc::new(local.offer(bench)?)),
        Job::Mix { round, offered, mean } => {
            local.mix(bench, offered.as_slice(), mean.as_slice())?;
            Done::Answered(round, Answer::Mixed)
        }
        Job::Check { round } => Done::Answered(round, Answer::Checked(local.digest())),
        Job::Evaluate { .. } | Job::Export { .. } | Job::Finish { .. } | Job::Process { .. } => {
            return local.show_canonical(bench).map(|()| ControlFlow::Continue(job));
        }
        job => return Ok(ControlFlow::Continue(job)),
    }))
}

fn load(
    replica: &mut Replica,
    local: &mut Option<Local>,
    mode: Mode,
    mut state: Snapshot,
) -> Result<(), WorkloadError> {
    if let Some(local) = local {
        *local = Local::from_state(&mut state, &replica.built.spec.layout, mode)?;
    }
    replica.load(state)
}

fn restore(
    replica: &mut Replica,
    local: &mut Option<Local>,
    mode: Mode,
    restored: Restored,
) -> Result<Answer, WorkloadError> {
    let Checkpoint { head, digest, snapshot, .. } = restored.checkpoint;
    load(replica, local, mode, snapshot)?;
    let loaded = match local {
        Some(local) => local.state(replica)?.digest(),
        None => replica.built.workload.digest()?,
    };
    if loaded != digest {
        return Err(WorkloadError::failed(format_args!(
            "the checkpoint of step {} has digest {digest:.16}, but the state has {loaded:.16} \
             after loading it: `load` must restore all that `snapshot` holds",
            head.step
        )));
    }
    Ok(Answer::Restored { head, skipped: restored.skipped })
}
