//! Patches: a worker vets one, it is made durable, and only then are the workers told.
//!
//! A patch holds only for steps that nobody can have begun, under this scheduler or an earlier one.
//! So no step is ever computed under two sets of values.

use flockstep_core::message::admin::{Applied, PatchKind, Refusal};
use flockstep_core::message::control::{Commit, Order};
use flockstep_core::patch::{self, Patch, Settings, Switch, WORKLOAD};
use flockstep_core::{Batching, Event, Head, Port, Position, WorkerId, config::Length};

use super::member::Member;
use super::{Errand, Machine, Model};

/// All of a run's patches travel in one message, so their number and size are bounded.
const MOST_PATCHES: usize = 1024;
const MOST_PATCH_BYTES: usize = 4096;

type Reply = Port<Result<Applied, Refusal>>;

/// The patch that a worker is trying out.
#[derive(Debug)]
pub(super) struct Vetting {
    errand: Errand,
    patch: Patch,
    after: Option<u64>,
    reply: Reply,
}

impl Machine {
    pub(super) fn request_patch(&mut self, settings: Settings, after: Option<u64>, reply: Reply) {
        if self.has_windows() && settings.contains_key(WORKLOAD) {
            let reason = "only a run under --mode sync can switch its workload".into();
            return self.reply(reply, Err(Refusal::RequiresRestart(reason)));
        }
        match self.admissible(&settings, after) {
            Ok((worker, step)) => {
                let patch = Patch::new(step, settings, None);
                let errand = self.order(worker, Order::Vet(patch.clone()));
                self.vetting = Some(Vetting { errand, patch, after, reply });
            }
            Err(reason) => self.reply(reply, Err(Refusal::Rejected(reason))),
        }
    }

    /// The worker to vet a patch and the patch's step, or what speaks against it.
    fn admissible(
        &self,
        settings: &Settings,
        after: Option<u64>,
    ) -> Result<(WorkerId, u64), String> {
        let bytes: usize = settings.iter().map(|(key, value)| key.len() + value.len()).sum();
        if !(1..=MOST_PATCH_BYTES).contains(&bytes) {
            return Err(format!("a patch has 1 to {MOST_PATCH_BYTES} bytes, and this has {bytes}"));
        }
        if self.patches.iter().len() >= MOST_PATCHES {
            return Err(format!("the run has had {MOST_PATCHES} patches, which is the limit"));
        }
        if self.vetting.is_some() {
            return Err("another patch is being checked; try again".into());
        }
        let is_wild = |text: &str| patch::typed(text).as_float().is_some_and(|x| !x.is_finite());
        if let Some((key, text)) = settings.iter().find(|(_, text)| is_wild(text)) {
            return Err(format!("{key}={text}: expected a finite number"));
        }
        patch::with_intervals(&self.config, settings)?;
        let worker = self.members.prompt(Member::is_current).last().copied();
        let worker = worker.ok_or("no worker is ready to check it; try again")?;
        Ok((worker, self.step_for(settings, after)?))
    }

    /// The last step that is to keep the old values.
    fn step_for(&self, settings: &Settings, after: Option<u64>) -> Result<u64, String> {
        let in_flight = self.head.step.max(self.furthest).max(self.inherited) + 1;
        let step = after.unwrap_or(in_flight);
        if step < in_flight {
            return Err(format!("--after is {step}, but step {in_flight} may have begun"));
        }
        let switches = settings.contains_key(WORKLOAD);
        if let Some(later) = self.patches.iter().find(|patch| switches && patch.step > step) {
            return Err(format!("a switch cannot come before the patch of step {}", later.step));
        }
        let mut switches_ahead = self
            .patches
            .iter()
            .filter(|patch| patch.step >= self.head.step && patch.switch.is_some());
        let pending = switches_ahead.next_back().filter(|pending| pending.step <= step);
        let total = match pending.and_then(|patch| Some((patch.step, patch.switch.as_ref()?))) {
            Some((at, _)) if switches => {
                return Err(format!("the workload has yet to be switched after step {at}"));
            }
            Some((at, switch)) => {
                let batching = Batching::new(&self.config, &switch.outline.train);
                batching.total_steps(self.config.length, at + 1, Position::START)
            }
            None => self.total_steps(),
        };
        if step > total || (step == total && !(switches && self.switch_outlasts_the_end())) {
            return Err(format!("the run ends with step {total}, so it would change nothing"));
        }
        Ok(step)
    }

    /// Under `--epochs`, another workload has a length of its own.
    pub(super) fn switch_outlasts_the_end(&self) -> bool {
        matches!(self.config.length, Length::Epochs(_))
    }

    pub(super) fn vetted(
        &mut self,
        from: Errand,
        verdict: Result<(PatchKind, Option<Box<Switch>>), Refusal>,
    ) {
        let Some(vetting) = self.vetting.take_if(|vetting| vetting.errand == from) else { return };
        let Vetting { patch, after, reply, .. } = vetting;
        let applied = verdict.and_then(|(kind, switch)| {
            // The run has gone on meanwhile.
            let step = self.step_for(&patch.settings, after).map_err(Refusal::Rejected)?;
            let workload_after = |step: u64| self.patches.in_force(step + 1).start();
            if workload_after(step) != workload_after(patch.step) {
                return Err(Refusal::Rejected("the workload has just switched; try again".into()));
            }
            self.record(Patch::new(step, patch.settings, switch.map(|switch| *switch)));
            Ok(Applied::new(step, kind))
        });
        self.reply(reply, applied);
    }

    fn record(&mut self, patch: Patch) {
        self.patches = self.patches.with(patch.clone());
        self.emit(Event::Patched { patch });
        for worker in self.members.ids(|_| true) {
            self.order(worker, Order::Patches(self.patches.clone()));
        }
    }

    pub(super) fn abort_vetting_by(&mut self, worker: WorkerId) {
        if let Some(vetting) = self.vetting.take_if(|vetting| vetting.errand.worker == worker) {
            let reason = format!("{worker} was lost while it checked the patch; try again");
            self.reply(vetting.reply, Err(Refusal::Rejected(reason)));
        }
    }

    /// Moves the head, and takes up the intervals and the workload that hold there.
    pub(super) fn set_head(&mut self, head: Head) {
        let [old, new] = [self.head.step, head.step].map(|step| self.patches.count_before(step));
        self.head = head;
        if old == new {
            return;
        }
        let in_force = self.patches.in_force(head.step);
        if let Ok(config) = patch::with_intervals(&self.launched, &in_force.settings) {
            self.config = config;
        }
        let switch = self.patches.switch_for(head.step);
        self.switched = switch.map(|switch| Model::new(&self.config, switch.outline.clone()));
    }

    /// Commits the step that replaces the workload. Its data is read from the start.
    pub(super) fn switch_workload(&mut self) {
        self.send_commits();
        let mut head = self.head.next(self.round.term, Position::START, None);
        head.loss = None;
        self.set_head(head);
        let (step, workers) = (self.head.step, self.current_count());
        let metrics = Default::default();
        self.emit(Event::StepCommitted {
            step,
            epoch: 0,
            loss: None,
            count: 0,
            samples: 0,
            workers,
            metrics,
        });
        let workload = self.patches.in_force(step).settings.remove(WORKLOAD).unwrap_or_default();
        self.emit(Event::WorkloadSwitched { step, workload });
        self.emit(Event::TrainingStarted { step, total_steps: self.total_steps() });

        self.publish(Commit::new(self.head), self.now, |_| false);
        // The check waits for every worker to build the new workload, and shows that they agree.
        (self.at_head.check_due, self.usual_step, self.stirred) = (true, None, true);
    }
}
