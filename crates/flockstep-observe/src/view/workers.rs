//! The workers that a run has and has had. One that comes back under its number takes its own place.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::{Event, WorkerId};
use serde::Serialize;

use super::MAX_KEPT;
use super::text::{Message, clip};
use crate::rewinds::goes_back_to;

/// Any more are not shown.
const MAX_WORKERS: usize = 16_384;

#[derive(Debug, Default, Serialize)]
#[serde(transparent)]
pub(crate) struct Workers {
    all: BTreeMap<u32, Worker>,
    /// In the order in which they went.
    #[serde(skip)]
    gone: VecDeque<u32>,
}

#[derive(Debug, Default, Serialize)]
struct Worker {
    state: State,
    device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_memory: Option<u64>,
    /// The bytes that it holds of a shared optimizer.
    #[serde(skip_serializing_if = "Option::is_none")]
    holds: Option<u64>,
    /// The step of its last good audit, and the worker that computed it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    audited: Option<(u64, WorkerId)>,
    /// Whether it has failed an audit, and has not been cleared by a good one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    suspect: bool,
    /// When it went, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    went: Option<(f64, String)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Joining,
    Healing,
    Ready,
    Left,
    /// It computed wrong numbers.
    Evicted,
    /// It was a member to the end of an earlier scheduler.
    Dismissed,
}

impl State {
    fn is_gone(self) -> bool {
        matches!(self, Self::Left | Self::Evicted | Self::Dismissed)
    }
}

impl Workers {
    pub(super) fn follow(&mut self, time: f64, event: &Event) {
        if let Some(to) = goes_back_to(event) {
            for worker in self.all.values_mut() {
                worker.audited.take_if(|it| it.0 > to);
            }
        }
        match event {
            Event::SchedulerStarted { .. } => {
                let members = self.all.iter().filter(|(_, worker)| !worker.state.is_gone());
                for id in Vec::from_iter(members.map(|(&id, _)| id)) {
                    self.set(id, State::Dismissed);
                }
            }
            Event::WorkerJoined { worker, .. } => {
                if self.all.len() < MAX_WORKERS {
                    self.all.entry(worker.0).or_default();
                }
                self.set(worker.0, State::Joining);
                self.edit(*worker, |it| (it.audited, it.suspect) = (None, false));
            }
            Event::WorkerProbed { worker, device, .. } => {
                self.edit(*worker, |it| it.device = clip(device));
            }
            &Event::MemoryPeaked { worker, bytes } => {
                self.edit(worker, |it| it.peak_memory = Some(bytes));
            }
            Event::TransferStarted { worker, .. } | Event::ReplicaDiverged { worker, .. } => {
                self.set(worker.0, State::Healing);
            }
            Event::WorkerReady { worker, .. } => self.set(worker.0, State::Ready),
            Event::SharesHeld { shares, .. } => {
                self.all.values_mut().for_each(|it| it.holds = None);
                shares.iter().for_each(|&(id, bytes)| self.edit(id, |it| it.holds = Some(bytes)));
            }
            &Event::Audited { step, worker, by } => {
                self.edit(worker, |it| (it.audited, it.suspect) = (Some((step, by)), false));
            }
            Event::AuditFailed { workers, .. } => {
                workers.iter().for_each(|&id| self.edit(id, |it| it.suspect = true));
            }
            Event::DeviceEvicted { worker, sound_until, .. } => {
                self.all.values_mut().for_each(|it| it.suspect = false);
                let why =
                    format!("it computes wrong numbers, and is trusted to step {sound_until}");
                self.part(*worker, State::Evicted, (time, why));
            }
            Event::WorkerLeft { worker, reason } if !self.is_evicted(*worker) => {
                self.part(*worker, State::Left, (time, Message::new(reason).gist()));
            }
            _ => {}
        }
    }

    pub(crate) fn has(&self, worker: WorkerId) -> bool {
        self.all.contains_key(&worker.0)
    }

    pub(super) fn ready(&self) -> usize {
        self.all.values().filter(|worker| worker.state == State::Ready).count()
    }

    fn is_evicted(&self, id: WorkerId) -> bool {
        self.all.get(&id.0).is_some_and(|it| it.state == State::Evicted)
    }

    fn edit(&mut self, id: WorkerId, edit: impl FnOnce(&mut Worker)) {
        self.all.entry(id.0).and_modify(edit);
    }

    fn part(&mut self, id: WorkerId, state: State, went: (f64, String)) {
        self.edit(id, |it| it.went = Some(went));
        self.set(id.0, state);
    }

    fn set(&mut self, id: u32, state: State) {
        let Some(worker) = self.all.get_mut(&id) else { return };
        worker.state = state;
        worker.holds.take_if(|_| state.is_gone());
        worker.went.take_if(|_| !state.is_gone());
        self.gone.retain(|&other| other != id);
        self.gone.extend(state.is_gone().then_some(id));
        if self.gone.len() > MAX_KEPT
            && let Some(oldest) = self.gone.pop_front()
        {
            self.all.remove(&oldest);
        }
    }
}
