//! Carries out instructions on the compute thread. Only this and the strategies call a workload.

mod audit;
mod ending;
mod evaluation;
mod instruction;
mod link;
mod lookahead;
mod patching;
mod plain;
mod portions;
mod process;
mod replay;
mod replica;
mod sharing;
mod soundness;
mod subtree;
mod transfer;
pub(crate) mod update;

use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::checkpoint::{Checkpoint, Restored};
use flockstep_core::message::control::Answer;
use flockstep_core::patch::{InForce, Patches};
use flockstep_core::workload::{Built, Outbox, UnitSet};
use flockstep_core::{Config, Factory, Head, Pool, Prefix, WorkloadError};
pub(crate) use instruction::{Activity, Computed, Description, Subtree};
pub use instruction::{Done, Instruction};
pub use link::GroupLink;
use patching::Builder;
pub use replay::{Inspected, Replay};
pub(crate) use replica::Replica;
pub(crate) use sharing::Publication;
pub(crate) use subtree::LeasedMicroBatch;

use crate::strategy::{self, RunState};

/// What a [`RunState`] works on and with.
pub(crate) struct Tools<'a> {
    pub(crate) replica: &'a mut Replica,
    pub(crate) config: &'a Config,
    pub(crate) pool: &'a Pool,
}

/// Owns a workload, and does what the device's machine asks of it.
pub struct Executor {
    builder: Builder,
    pool: Pool,
    link: GroupLink,
    replica: Option<Replica>,
    run_state: Option<Box<dyn RunState>>,
    /// How many of the run's patches the replica has had.
    patched: usize,
    ending: ending::Ending,
}

impl Executor {
    /// An executor that builds its workload at its first instruction.
    pub fn new(config: Config, factory: Factory, pool: Pool, link: GroupLink) -> Self {
        Self {
            builder: Builder { config, factory },
            pool,
            link,
            replica: None,
            run_state: None,
            patched: 0,
            ending: ending::Ending::default(),
        }
    }

    /// Fits the replica to the patches of `step`, if that is given. One that `loads` a state next
    /// keeps none, and may be going back to before a patch that it does not know yet.
    fn fit(
        &mut self,
        patches: &Patches,
        step: Option<u64>,
        loads: bool,
    ) -> Result<&mut Replica, WorkloadError> {
        let patched = step.map_or(self.patched, |step| patches.count_before(step));
        let replica = match self.replica.take() {
            Some(replica) if patched == self.patched && !loads => replica,
            old => self.builder.refit(old, patches.in_force(step.unwrap_or(0)), !loads)?,
        };
        self.patched = patched;
        Ok(self.replica.insert(replica))
    }

    /// Runs `instruction` to its end, under those of the run's `patches` that hold for it. The start of a
    /// subtree may be `announce`d before that.
    pub fn run(
        &mut self,
        instruction: Instruction,
        patches: &Patches,
        announce: &dyn Fn(Prefix),
    ) -> Result<Done, WorkloadError> {
        if matches!(instruction, Instruction::Restore { restored: None, .. }) {
            // Dropped before the new one is built, as the device may not have room for both.
            self.replica.take_if(|replica| !replica.pristine);
            self.run_state = None;
        }
        // An evaluation must not undo the patches of training that goes on between its blocks.
        let trains_on =
            self.run_state.as_ref().is_some_and(|run_state| run_state.trains_beside_evaluation());
        let step = instruction
            .settings_of()
            .filter(|_| !(trains_on && matches!(instruction, Instruction::Evaluate { .. })));
        let loads =
            matches!(instruction, Instruction::Restore { .. } | Instruction::Assemble { .. });
        self.fit(patches, step, loads)?;
        let replica = self.replica.as_mut().expect("it was just fitted");
        let (config, pool) = (&self.builder.config, &self.pool);
        if !std::mem::replace(&mut replica.is_linked, true) {
            self.link.open(&mut replica.built, config)?;
        }
        let run_state =
            self.run_state.take().map_or_else(|| strategy::run_state(config.mode, replica), Ok)?;
        let run_state = self.run_state.insert(run_state).as_mut();
        // One that joins before the first step is on the run's head as it was built.
        let is_member =
            matches!(instruction, Instruction::Check { .. } | Instruction::Apply { .. });
        if is_member && config.is_sharded() && replica.held.is_none() {
            replica.hold(UnitSet::new())?;
        }
        if instruction.reads_the_model() {
            run_state.show_model(Tools { replica, config, pool })?;
        }
        let Built { workload, spec, revision, .. } = &mut replica.built;
        let (workload, outbox) = (workload.as_mut(), Outbox { pool: &self.pool, announce });
        Ok(match instruction {
            Instruction::Build => {
                let probe = workload.probe(&replica.order.micro_batch(&Head::START, 0))?;
                let probe = probe.map(|probe| link::restrict(probe, config));
                let (outline, revision) = (spec.outline(), revision.clone());
                let (on_device, roles) = (spec.on_device, replica.roles.clone());
                Done::Built(Box::new(Description { outline, revision, probe, on_device, roles }))
            }
            Instruction::Compute { head, leased } => {
                Done::Computed(replica.compute(head, &leased, outbox)?)
            }
            Instruction::Unload(sum) => Done::Unloaded(replica.unload(sum, outbox)?),
            Instruction::Apply { commit, sum } => {
                replica.apply(&commit, sum, &self.pool, config.on_non_finite)?;
                if commit.head.is_open { Done::Opened } else { Done::Applied(replica.remarks()) }
            }
            Instruction::Publish { round, published, gifts } => {
                Done::Published(replica.publish(round, &published, gifts, pool)?)
            }
            Instruction::Settle { commit, weights, gains } => {
                replica.settle(commit.settles.as_deref().unwrap_or_default(), weights, gains)?;
                Done::Applied(replica.remarks())
            }
            Instruction::Hold(units) => replica.hold(units).map(|()| Done::Held)?,
            Instruction::Check { round } => {
                let answer = match replica.check_share()? {
                    Some(answer) => answer,
                    None => Answer::Checked(run_state.shared_digest(replica)?),
                };
                Done::Checked(round, answer, replica.remarks())
            }
            Instruction::Audit { round, head, index, interrupt } => Done::Answered(
                round,
                Answer::Audited(replica.opinion(head, index, pool, interrupt)),
            ),
            Instruction::Evaluate { round, split, start, end } => {
                let batches = replica.order.eval_batches(split, start..end);
                Done::Answered(round, Answer::Evaluated(evaluation::measure(workload, batches)?))
            }
            Instruction::Gather { round, predictions, first, last } => {
                let measure = evaluation::gather(workload, &predictions, first, last)?;
                Done::Answered(round, Answer::Evaluated(measure))
            }
            Instruction::Save { round, part, constants } => {
                Done::Captured(round, replica.capture(run_state, round.step, part, constants)?)
            }
            Instruction::Vet { round, patch } => {
                Done::Answered(round, Answer::Vetted(self.builder.vet(replica, patches, *patch)))
            }
            Instruction::Restore { round, restored, units } => {
                units.map_or(Ok(()), |units| replica.hold(units))?;
                let answer = match restored {
                    Some(restored) => {
                        restore(run_state, Tools { replica, config, pool }, *restored)?
                    }
                    None => Answer::Restored { head: Head::START.into(), skipped: Vec::new() },
                };
                Done::Answered(round, answer)
            }
            Instruction::Donate { tag, to, part } => {
                Done::Donation { tag, to, data: Arc::new(replica.donation(run_state, part)?) }
            }
            Instruction::Assemble { round, parts, .. } => {
                if config.is_sharded() {
                    replica.hold(UnitSet::new())?;
                }
                run_state.load(Tools { replica, config, pool }, transfer::decode(parts)?)?;
                Done::Answered(round, Answer::Fetched)
            }
            Instruction::Export { round, best } => {
                self.ending = ending::Ending::new(best);
                let tools = Tools { replica, config, pool };
                Done::Weights(round, self.ending.weights(run_state, tools)?)
            }
            Instruction::Finish { round } => {
                let model = self.ending.finish(run_state, Tools { replica, config, pool })?;
                Done::Answered(round, Answer::Finished(model))
            }
            Instruction::Process { round, batch } => {
                Done::Answered(round, Answer::Processed(process::run(workload, &batch)?))
            }
            Instruction::Train { .. }
            | Instruction::Absorb { .. }
            | Instruction::Undo { .. }
            | Instruction::Offer { .. }
            | Instruction::Mix { .. } => {
                run_state.run(Tools { replica, config, pool }, instruction)?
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

fn restore(
    run_state: &mut dyn RunState,
    tools: Tools<'_>,
    restored: Restored,
) -> Result<Answer, WorkloadError> {
    let Checkpoint { head, digest, snapshot, .. } = restored.checkpoint;
    let is_same = if tools.replica.held.is_some() {
        tools.replica.restore_share(snapshot)?
    } else {
        run_state.load(Tools { replica: tools.replica, ..tools }, snapshot)?;
        run_state.digest(tools.replica)? == digest
    };
    if !is_same {
        return Err(WorkloadError::failed(format_args!(
            "the checkpoint of step {} has digest {digest:.16}, but the state has another after \
             loading it: `load` must restore all that `snapshot` holds",
            head.step
        )));
    }
    Ok(Answer::Restored { head: head.into(), skipped: restored.skipped })
}
