//! Patches: a worker tries one out, it is made durable, and only then are the workers told.
//!
//! A patch holds only for steps that nobody can have begun, under this scheduler or an earlier one.
//! So no step is ever computed under two sets of values.

use flockstep_core::message::admin::{Applied, PatchKind, Refusal};
use flockstep_core::message::control::Order;
use flockstep_core::patch::{self, Patch, Settings, Switch, WORKLOAD};
use flockstep_core::{Batching, Port, Position, WorkerId};

use super::replica::Cluster;
use super::run::Run;
use super::strategy::Strategy;
use crate::cluster::OrderId;

/// All of a run's patches travel in one message, so their size is bounded.
const MOST_PATCH_BYTES: usize = 4096;

type Reply = Port<Result<Applied, Refusal>>;

/// The one patch that a worker is trying out, if there is one.
#[derive(Debug, Default)]
pub(super) struct Vetting(Option<Pending>);

#[derive(Debug)]
struct Pending {
    order: OrderId,
    patch: Patch,
    after: Option<u64>,
    reply: Reply,
}

impl Vetting {
    pub(super) fn request(
        &mut self,
        run: &mut Run,
        strategy: &dyn Strategy,
        settings: Settings,
        after: Option<u64>,
        reply: Reply,
    ) {
        let can_switch = strategy.can_switch_workload() && !run.config().is_sharded();
        if settings.contains_key(WORKLOAD) && !can_switch {
            let reason =
                "only a run under --mode sync can switch its workload, with no --shard".into();
            return run.cluster.reply(reply, Err(Refusal::RequiresRestart(reason)));
        }
        let worker = self.worker_for(run, &settings);
        match worker.and_then(|worker| Ok((worker, step_for(run, strategy, &settings, after)?))) {
            Ok((worker, step)) => {
                let patch = Patch::new(step, settings, None);
                let order = run.cluster.order(worker, Order::Vet(patch.clone()));
                self.0 = Some(Pending { order, patch, after, reply });
            }
            Err(reason) => run.cluster.reply(reply, Err(Refusal::Rejected(reason))),
        }
    }

    /// The worker that is to try a patch out, or what speaks against the patch.
    fn worker_for(&self, run: &Run, settings: &Settings) -> Result<WorkerId, String> {
        let bytes: usize = settings.iter().map(|(key, value)| key.len() + value.len()).sum();
        if !(1..=MOST_PATCH_BYTES).contains(&bytes) {
            return Err(format!("a patch has 1 to {MOST_PATCH_BYTES} bytes, and this has {bytes}"));
        }
        run.history.has_room_for_a_patch()?;
        if self.0.is_some() {
            return Err("another patch is being checked; try again".into());
        }
        let is_wild = |text: &str| patch::typed(text).as_float().is_some_and(|x| !x.is_finite());
        if let Some((key, text)) = settings.iter().find(|(_, text)| is_wild(text)) {
            return Err(format!("{key}={text}: expected a finite number"));
        }
        patch::with_intervals(run.config(), settings)?;
        run.cluster.members.able().pop().ok_or("no worker is ready to check it; try again".into())
    }

    /// Takes the worker's verdict, and records the patch if that is good.
    pub(super) fn answered(
        &mut self,
        run: &mut Run,
        strategy: &dyn Strategy,
        from: OrderId,
        verdict: Result<(PatchKind, Option<Box<Switch>>), Refusal>,
    ) {
        let pending = self.0.take_if(|pending| pending.order == from);
        let Some(Pending { patch, after, reply, .. }) = pending else { return };
        let applied = verdict.and_then(|(kind, switch)| {
            // The run has gone on meanwhile.
            let step =
                step_for(run, strategy, &patch.settings, after).map_err(Refusal::Rejected)?;
            let workload_after = |step: u64| run.history.patches().in_force(step + 1).start();
            if workload_after(step) != workload_after(patch.step) {
                return Err(Refusal::Rejected("the workload has just switched; try again".into()));
            }
            run.record(Patch::new(step, patch.settings, switch.map(|switch| *switch)));
            Ok(Applied::new(step, kind))
        });
        run.cluster.reply(reply, applied);
    }

    pub(super) fn abort_by(&mut self, cluster: &mut Cluster, worker: WorkerId) {
        if let Some(pending) = self.0.take_if(|pending| pending.order.worker == worker) {
            let reason = format!("{worker} was lost while it checked the patch; try again");
            cluster.reply(pending.reply, Err(Refusal::Rejected(reason)));
        }
    }
}

/// The last step that is to keep the old values.
fn step_for(
    run: &Run,
    strategy: &dyn Strategy,
    settings: &Settings,
    after: Option<u64>,
) -> Result<u64, String> {
    let (history, patches) = (&run.history, run.history.patches());
    let in_flight = history.step_in_flight();
    let step = after.unwrap_or(in_flight);
    if step < in_flight {
        return Err(format!("--after is {step}, but step {in_flight} may have begun"));
    }
    let switches = settings.contains_key(WORKLOAD);
    if let Some(later) = patches.iter().find(|patch| switches && patch.step > step) {
        return Err(format!("a switch cannot come before the patch of step {}", later.step));
    }
    let pending = patches.iter().rfind(|it| it.step >= history.step() && it.switch.is_some());
    let pending = pending.filter(|pending| pending.step <= step);
    let total = match pending.and_then(|patch| Some((patch.step, patch.switch.as_ref()?))) {
        Some((at, _)) if switches => {
            return Err(format!("the workload has yet to be switched after step {at}"));
        }
        Some((at, switch)) => {
            let batching = Batching::new(run.config(), &switch.outline.train);
            batching.total_steps(run.config().length, at + 1, Position::START)
        }
        None => strategy.total_steps(run),
    };
    if step > total || (step == total && !(switches && history.switch_outlasts_the_end())) {
        return Err(format!("the run ends with step {total}, so it would change nothing"));
    }
    Ok(step)
}
