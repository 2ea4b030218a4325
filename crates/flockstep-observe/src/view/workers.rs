//! The workers that a run has and has had. One that comes back under its number takes its own place.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::{Event, WorkerId};
use serde::Serialize;

use super::{MAX_KEPT, clip};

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
    reason: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Joining,
    Healing,
    Ready,
    Left,
    /// It was a member to the end of an earlier scheduler.
    Dismissed,
}

impl State {
    fn is_gone(self) -> bool {
        matches!(self, Self::Left | Self::Dismissed)
    }
}

impl Workers {
    pub(super) fn follow(&mut self, event: &Event) {
        match event {
            Event::SchedulerStarted { .. } => {
                let members = self.all.iter().filter(|(_, worker)| !worker.state.is_gone());
                for id in Vec::from_iter(members.map(|(&id, _)| id)) {
                    self.set(id, State::Dismissed, "");
                }
            }
            Event::WorkerJoined { worker, .. } => {
                if self.all.len() < MAX_WORKERS {
                    self.all.entry(worker.0).or_default();
                }
                self.set(worker.0, State::Joining, "");
            }
            Event::WorkerProbed { worker, device, .. } => {
                self.all.entry(worker.0).and_modify(|it| it.device = clip(device));
            }
            &Event::MemoryPeaked { worker, bytes } => {
                self.all.entry(worker.0).and_modify(|it| it.peak_memory = Some(bytes));
            }
            Event::TransferStarted { worker, .. } | Event::ReplicaDiverged { worker, .. } => {
                self.set(worker.0, State::Healing, "");
            }
            Event::WorkerReady { worker, .. } => self.set(worker.0, State::Ready, ""),
            Event::WorkerLeft { worker, reason } => self.set(worker.0, State::Left, reason),
            _ => {}
        }
    }

    pub(crate) fn has(&self, worker: WorkerId) -> bool {
        self.all.contains_key(&worker.0)
    }

    pub(super) fn ready(&self) -> usize {
        self.all.values().filter(|worker| worker.state == State::Ready).count()
    }

    fn set(&mut self, id: u32, state: State, reason: &str) {
        let Some(worker) = self.all.get_mut(&id) else { return };
        (worker.state, worker.reason) = (state, clip(reason));
        self.gone.retain(|&other| other != id);
        self.gone.extend(state.is_gone().then_some(id));
        if self.gone.len() > MAX_KEPT
            && let Some(oldest) = self.gone.pop_front()
        {
            self.all.remove(&oldest);
        }
    }
}
