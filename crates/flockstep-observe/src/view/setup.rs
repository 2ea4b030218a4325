//! How the run works at present: what it trains, how it exchanges and shares, and its audits.

use std::collections::{BTreeSet, VecDeque};

use flockstep_core::{Event, WorkerId};
use serde::Serialize;

use super::keep;
use super::text::clip;
use crate::rewinds::goes_back_to;

#[derive(Debug, Default, Serialize)]
pub(super) struct Setup {
    workload: Option<String>,
    /// The form, and the reason for it.
    exchange: Option<(String, String)>,
    shared: Option<Shared>,
    planned_memory: Option<u64>,
    good_audits: u64,
    /// The step of the last of them.
    audited: Option<u64>,
    /// The steps of the latest of them, for when the run goes back.
    #[serde(skip)]
    audits: VecDeque<u64>,
    /// Why there are no audits now.
    unaudited: Option<String>,
    /// The devices that are kept out.
    evicted: VecDeque<String>,
}

/// The state of a shared optimizer, as it was last spread.
#[derive(Debug, Serialize)]
struct Shared {
    copies: u32,
    hosts: u32,
    holders: usize,
    /// How many of those have left since.
    lost: usize,
    #[serde(skip)]
    remaining: BTreeSet<WorkerId>,
}

impl Setup {
    pub(super) fn follow(&mut self, event: &Event) {
        if let Some(to) = goes_back_to(event) {
            let known = self.audits.len();
            self.audits.retain(|&step| step <= to);
            self.good_audits -= (known - self.audits.len()) as u64;
            self.audited = self.audits.back().copied();
        }
        match event {
            Event::WorkerProbed { workload, .. } | Event::WorkloadSwitched { workload, .. } => {
                self.workload = Some(clip(workload));
            }
            // A scheduler says these again, if they still hold.
            Event::SchedulerStarted { .. } => {
                (self.exchange, self.shared, self.unaudited) = (None, None, None);
            }
            Event::ExchangeChosen { form, reason, .. } => {
                self.exchange = Some((clip(form), clip(reason)));
            }
            &Event::SharesHeld { copies, hosts, ref shares, .. } => {
                let (holders, remaining) = (shares.len(), shares.iter().map(|it| it.0).collect());
                self.shared = Some(Shared { copies, hosts, holders, lost: 0, remaining });
            }
            Event::WorkerLeft { worker, .. } => {
                if let Some(shared) = &mut self.shared {
                    shared.lost += usize::from(shared.remaining.remove(worker));
                }
            }
            &Event::MemoryPlanned { bytes } => self.planned_memory = Some(bytes),
            &Event::Audited { step, .. } => {
                self.good_audits += 1;
                keep(&mut self.audits, step);
                (self.audited, self.unaudited) = (Some(step), None);
            }
            Event::Unaudited { reason } => self.unaudited = Some(clip(reason)),
            Event::DeviceEvicted { device, .. } if !self.evicted.contains(&clip(device)) => {
                keep(&mut self.evicted, clip(device));
            }
            _ => {}
        }
    }
}
