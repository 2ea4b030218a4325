//! Doing a scenario's faults to the cluster. They start at the first commit.

use std::sync::atomic::Ordering;

use flockstep_core::message::admin::Request;
use flockstep_core::message::control::DeviceMsg;
use flockstep_core::rewind::Rewind;
use flockstep_core::{Port, WorkerId};
use flockstep_device::machine as device;
use flockstep_scheduler::machine::Input;

use super::{Happening, ToScheduler, ToWorker, World};
use crate::scenario::{Fault, Kind};

impl World<'_> {
    pub(super) fn schedule_fault(&mut self, index: usize) {
        if let Some(&(gap, _)) = self.scenario.faults.get(index) {
            self.at(self.now + gap, Happening::Fault(index));
        }
    }

    pub(super) fn inject(&mut self, index: usize) {
        self.schedule_fault(index + 1);
        let (fault, term) = (self.scenario.faults[index].1, self.term);
        let spared = (self.scenario.kind == Kind::Survivor).then_some(WorkerId(0));
        let mut victims: Vec<_> =
            self.workers.keys().copied().filter(|&id| Some(id) != spared).collect();
        self.random.shuffle(&mut victims);
        self.note(&format!("{fault:?}, with the workers in the order {victims:?}"));
        match fault {
            Fault::Join => self.start_worker(),
            Fault::FillDisk => self.store.is_full = true,
            Fault::Miswire => self.groups.miswire = true,
            Fault::Jam => self.groups.jam = true,
            Fault::Save => self.request(Request::Save(Port::new(drop))),
            Fault::Patch(key, value) => {
                let settings = [(key.into(), value.into())].into();
                self.request(Request::Patch { settings, after: None, reply: Port::new(drop) });
            }
            Fault::Rewind(steps) => {
                let rewind = Rewind { to: self.furthest.saturating_sub(steps), skip: None };
                self.request(Request::Rewind(rewind, Port::new(drop)));
            }
            Fault::KillAllWorkers => victims.into_iter().for_each(|id| self.kill_worker(id)),
            Fault::KillScheduler => self.kill_scheduler(term),
            Fault::StopAndResume => {
                self.at(self.now, Happening::Scheduler(term, ToScheduler::Input(Input::Drain)))
            }
            Fault::FreezeScheduler(time) | Fault::DeposeScheduler(time) => {
                let Some(scheduler) = self.schedulers.get_mut(&term) else { return };
                scheduler.frozen_until = scheduler.frozen_until.max(self.now + time);
                if matches!(fault, Fault::DeposeScheduler(_)) {
                    self.at(self.now + 3 * time, Happening::KillScheduler(term));
                    self.start_scheduler();
                }
            }
            Fault::CutLink(time) => {
                self.fabric.cut.extend(victims.first_chunk().map(|&ends| (ends, self.now + time)))
            }
            _ => victims.first().into_iter().for_each(|&victim| self.strike(victim, fault)),
        }
        self.disturb_fabric();
    }

    fn request(&mut self, request: Request) {
        let request = ToScheduler::Input(Input::Request(request));
        self.at(self.now, Happening::Scheduler(self.term, request));
    }

    fn strike(&mut self, id: WorkerId, fault: Fault) {
        // One corrupt replica at a time, among enough others to outvote it.
        let all_sound = self.oracle.agreeing >= 5
            && self.oracle.corrupt.is_empty()
            && self.workers.values().all(|worker| !worker.sabotage.corrupt.load(Ordering::Relaxed));
        let holders = &self.oracle.holders;
        let has_copies =
            !holders.is_empty() && holders.iter().all(|it| self.workers.contains_key(it));
        let spares_holders =
            self.scenario.kind == Kind::Survivor && self.scenario.config.is_sharded();
        let Some(worker) = self.workers.get_mut(&id) else { return };
        match fault {
            Fault::KillWorker if spares_holders && !has_copies => {}
            Fault::KillWorker if spares_holders => {
                self.oracle.holders.clear();
                self.kill_worker(id);
            }
            Fault::KillWorker => self.kill_worker(id),
            Fault::FreezeWorker(time) => {
                worker.frozen_until = worker.frozen_until.max(self.now + time)
            }
            Fault::Isolate(time) => {
                worker.isolated_until = worker.isolated_until.max(self.now + time)
            }
            Fault::Slow(factor) => worker.slowness = factor,
            Fault::Stall(time) => worker.stall = time,
            Fault::Corrupt if all_sound => worker.sabotage.corrupt.store(true, Ordering::Relaxed),
            // It begins before the audit that precedes the last step, or nothing could find it.
            Fault::Lie if self.furthest < 10 => {
                worker.sabotage.lies.store(true, Ordering::Relaxed);
                self.oracle.liars.insert(id);
            }
            Fault::Poison => worker.sabotage.poison.store(true, Ordering::Relaxed),
            Fault::Spoil => worker.sabotage.spoil.store(true, Ordering::Relaxed),
            Fault::Exhaust => worker.sabotage.exhaust.store(true, Ordering::Relaxed),
            Fault::Leave => self.at(
                self.now,
                Happening::Worker(id, ToWorker::Input(device::Input::Message(DeviceMsg::Drain))),
            ),
            Fault::BreakSession => {
                self.sessions_where(|session| session.worker == id)
                    .into_iter()
                    .for_each(|session| self.break_session(session));
            }
            _ => {}
        }
    }
}
