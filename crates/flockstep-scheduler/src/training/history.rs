//! The run's latest commit, which is called its head, and all that follows from it.

use flockstep_core::config::Length;
use flockstep_core::patch::{self, Patch, Patches};
use flockstep_core::workload::Outline;
use flockstep_core::{Batching, Config, Head, Position};

/// All of a run's patches travel in one message, so their number is bounded.
const MOST_PATCHES: usize = 1024;

/// What is being trained.
#[derive(Debug)]
pub(super) struct Model {
    pub(super) outline: Outline,
    pub(super) batching: Batching,
}

impl Model {
    fn new(config: &Config, outline: Outline) -> Self {
        Self { batching: Batching::new(config, &outline.train), outline }
    }
}

#[derive(Debug)]
pub(super) struct History {
    head: Head,
    /// Why the workload wants the run to end at the head.
    end: Option<String>,
    /// The furthest step that this scheduler has known, and that which its predecessor committed.
    furthest: u64,
    inherited: u64,
    patches: Patches,
    /// The settings as they were launched, and with the patches that hold at the head.
    launched: Config,
    config: Config,
    /// The first workload, and the one at the head if a patch has switched to another.
    first: Option<Model>,
    switched: Option<Model>,
}

impl History {
    pub(super) fn new(config: &Config, patches: Patches, inherited: u64) -> Self {
        let (launched, config) = (config.clone(), config.clone());
        let (first, switched) = (None, None);
        Self {
            head: Head::START,
            end: None,
            furthest: 0,
            inherited,
            patches,
            launched,
            config,
            first,
            switched,
        }
    }

    pub(super) fn head(&self) -> Head {
        self.head
    }

    pub(super) fn step(&self) -> u64 {
        self.head.step
    }

    pub(super) fn end(&self) -> Option<&str> {
        self.end.as_deref()
    }

    pub(super) fn end_here(&mut self, reason: String) {
        self.end = Some(reason);
    }

    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    pub(super) fn patches(&self) -> &Patches {
        &self.patches
    }

    pub(super) fn add_patch(&mut self, patch: Patch) {
        self.patches = self.patches.with(patch);
    }

    pub(super) fn has_room_for_a_patch(&self) -> Result<(), String> {
        let full = || format!("the run has had {MOST_PATCHES} patches, which is the limit");
        (self.patches.iter().len() < MOST_PATCHES).then_some(()).ok_or_else(full)
    }

    /// The run has gone back, and nothing that was begun so far will count.
    pub(super) fn forget_steps(&mut self) {
        self.move_to(Head::START);
        (self.furthest, self.inherited) = (0, 0);
    }

    /// The workload as the first worker described it, once there has been one.
    pub(super) fn first_outline(&self) -> Option<&Outline> {
        self.first.as_ref().map(|model| &model.outline)
    }

    pub(super) fn describe_model(&mut self, outline: Outline) {
        self.first.get_or_insert_with(|| Model::new(&self.config, outline));
    }

    pub(super) fn model(&self) -> &Model {
        let model = self.switched.as_ref().or(self.first.as_ref());
        model.expect("the first registration sets the model, and no phase starts before")
    }

    /// Where the next step starts in the data. A changed revision may have left the head's own
    /// place unusable.
    pub(super) fn position(&self) -> Position {
        self.model().batching.settle(self.head.position)
    }

    /// The step at which the run ends, if each further commit is one step over the data.
    pub(super) fn steps_by_data(&self) -> u64 {
        self.model().batching.total_steps(self.config.length, self.head.step, self.position())
    }

    /// The latest step that anybody can have begun, under this scheduler or an earlier one.
    pub(super) fn step_in_flight(&self) -> u64 {
        self.furthest.max(self.inherited) + 1
    }

    /// Whether the next commit replaces the workload.
    pub(super) fn switch_is_next(&self) -> bool {
        self.patches.switches_after(self.head.step)
    }

    /// Whether the next commit is a step over the data.
    pub(super) fn trains_next(&self) -> bool {
        self.patches.trains_after(self.head.step)
    }

    /// Whether no commit after the next is one, in a run that ends with step `last`.
    pub(super) fn trains_only_once_more(&self, last: u64) -> bool {
        !(self.head.step + 1..last).any(|step| self.patches.trains_after(step))
    }

    /// Whether a switch at the last step makes the run longer. Under `--epochs` it does, because
    /// the other workload has a length of its own.
    pub(super) fn switch_outlasts_the_end(&self) -> bool {
        matches!(self.config.length, Length::Epochs(_))
    }

    /// Moves the head, and takes up the intervals and the workload that hold there. Says whether
    /// the run has never been as far.
    pub(super) fn move_to(&mut self, head: Head) -> bool {
        let [old, new] = [self.head.step, head.step].map(|step| self.patches.count_before(step));
        if old != new {
            let in_force = self.patches.in_force(head.step);
            if let Ok(config) = patch::with_intervals(&self.launched, &in_force.settings) {
                self.config = config;
            }
            let switch = self.patches.switch_for(head.step);
            self.switched = switch.map(|switch| Model::new(&self.config, switch.outline.clone()));
        }
        self.end = None;
        let is_progress = head.step > self.furthest;
        (self.head, self.furthest) = (head, self.furthest.max(head.step));
        is_progress
    }
}
