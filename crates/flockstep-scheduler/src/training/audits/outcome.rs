//! What the run does when an audit is over: it goes on, evicts a device, or seeks a third opinion.

use std::collections::BTreeMap;

use flockstep_core::message::control::{Ending, Order};
use flockstep_core::patch::Patch;
use flockstep_core::rewind::{EVICTED, Rewind};
use flockstep_core::{Event, WorkerId};

use super::verdict::{self, Verdict};
use super::{Audit, IMPURE};
use crate::training::Machine;
use crate::training::phase::Phase;
use crate::training::replica::{Member, Standing};
use crate::training::run::Run;

impl Machine {
    /// Acts on an audit that is over.
    pub(in crate::training) fn conclude_audit(&mut self, audit: Box<Audit>) -> Phase {
        let (now, run) = (self.run.now(), &mut self.run);
        run.cluster.record_time("audit", audit.started);
        let (step, audits) = (run.history.step(), &mut run.audits);
        if audit.mismatch.is_none() {
            audits.turn_cost = (now - audit.started) / audit.turns.max(1);
        }
        audits.delay += audits.turn_cost + run.checks.cost();
        (audits.step, audits.rest) = (Some(step), audits.rest.saturating_sub(1));
        audits.note_end(&audit, now);
        match verdict::of(&audit.votes) {
            _ if !audit.is_reproducible => {
                run.audits.hindrance =
                    Some("the workload's kernels or data do not repeat their bits")
            }
            Verdict::Agreed => run.note_passed(&audit, step),
            Verdict::Impure => run.audits.hindrance = Some(IMPURE),
            Verdict::Wrong(wrong) => return self.evict(&audit, &wrong),
            Verdict::Disputed(_) => {
                run.audits.dispute = Some((audit, now + run.config().join_timeout));
                return Phase::Boundary;
            }
        }
        for &worker in audit.workers.keys().filter(|worker| !audit.absent.contains(worker)) {
            run.cluster.members[worker].is_audited = true;
        }
        Phase::Boundary
    }

    fn evict(&mut self, audit: &Audit, wrong: &BTreeMap<WorkerId, bool>) -> Phase {
        let step = self.run.history.step();
        // One that has not stayed for the trial may be right most of the time.
        let sound = Vec::from_iter(wrong.iter().map(|(&it, &always)| {
            (it, self.run.sound_until(audit, it, always && !audit.absent.contains(&it)))
        }));
        let to = sound.iter().map(|&(_, until)| until).min().unwrap_or(step);
        // First of all, so that no crash leaves the wrong steps standing with their device gone.
        let next = (to < step).then(|| self.go_back(Rewind { to, skip: None }, None));
        for (worker, sound_until) in sound {
            let (mut device, run) = (audit.workers[&worker].0.clone(), &mut self.run);
            let mut right = audit.workers.iter().filter(|(other, _)| !wrong.contains_key(other));
            if right.any(|(_, other)| other.0 == device) {
                // Workers that are right have the same device, as a host's CPU workers do.
                device = format!("one process of {device}");
            } else if !run.history.patches().evicted().any(|known| known == device) {
                let settings = [(EVICTED.into(), device.clone())].into();
                run.record(Patch::new(run.history.step_in_flight(), settings, None));
            }
            let cause = format!("{device} computes wrong numbers");
            run.cluster.emit(Event::DeviceEvicted { step: step + 1, worker, device, sound_until });
            if run.cluster.members.get(worker).is_some() {
                run.cluster.order(worker, Order::Dismiss(Ending::Refused(cause.clone())));
                self.remove(worker, cause);
            }
        }
        if next.is_some() {
            let reason = format!("a wrong device has worked on the steps after {to}");
            self.run.cluster.emit(Event::WentBack { step, reason });
        }
        next.unwrap_or(Phase::Boundary)
    }

    /// Between two steps, while workers dispute a micro-batch: asks any worker that has come or come back,
    /// or ends the run once none will.
    pub(in crate::training) fn seek_third_opinion(&mut self) -> Option<Phase> {
        let run = &mut self.run;
        let (mut audit, deadline) = run.audits.dispute.take()?;
        let Verdict::Disputed(workers) = verdict::of(&audit.votes) else { return None };
        let prompt = run.cluster.members.ids(Member::is_prompt);
        if prompt.iter().any(|&worker| audit.lacks(worker)) {
            audit.go_on_with(run, &prompt);
            return Some(Phase::Auditing(audit));
        }
        let step = run.history.step();
        let sound = Vec::from_iter(workers.iter().map(|&it| run.sound_until(&audit, it, false)));
        let (to, all_have_worked) =
            (sound.iter().copied().fold(step, u64::min), !sound.contains(&step));
        // If all have worked, some steps are wrong for sure. Only going back makes that durable.
        let is_coming = |it: &Member| audit.lacks(it.id()) && !it.is_partitioned();
        let is_loading = |it: &Member| matches!(it.standing, Standing::Fetching { .. });
        let members = &run.cluster.members;
        let hopes = run.now() < deadline && (!all_have_worked || members.iter().any(is_coming));
        if !run.must_wind_down() && (hopes || members.iter().any(is_loading)) {
            run.audits.dispute = Some((audit, deadline));
            run.wait_for("another worker, to say which is wrong (--join-timeout)".into());
            return None;
        }
        let names = workers.iter().map(|worker| format!("{worker} ({})", audit.workers[worker].0));
        let names = Vec::from_iter(names).join(" and ");
        let advice = match to {
            _ if all_have_worked => format!(". The run will resume from step {to} or before"),
            _ if to < step => format!(". Unless it is a newcomer, first run `rewind --to {to}`"),
            _ => String::new(),
        };
        let workers = Vec::from_iter(workers);
        run.cluster.emit(Event::AuditUndecided { step: step + 1, workers, sound_until: to });
        run.shutdown.refuse(&format!(
            "{names} get different bits for the same micro-batch of step {}, and no third worker \
             can say which is wrong. Resume with a third, or without the wrong one{advice}. \
             If the workload's result depends on its process, mend that or give --audits false",
            step + 1
        ));
        Some(if all_have_worked {
            self.go_back(Rewind { to, skip: None }, None)
        } else {
            Phase::Boundary
        })
    }
}

impl Run {
    /// The step up to which the work of one of an audit's workers is sound, if it has done any.
    fn sound_until(&self, audit: &Audit, worker: WorkerId, is_always_wrong: bool) -> u64 {
        let (device, has_worked) = &audit.workers[&worker];
        let is_shared = audit.workers.values().filter(|other| other.0 == *device).count() > 1;
        match self.audits.devices.get(device).filter(|_| *has_worked || !is_shared) {
            Some(&(since, trust)) => trust.sound_until(is_always_wrong).max(since),
            None if *has_worked => {
                self.audits.inherited.map_or(0, |it| it.0.sound_until(is_always_wrong))
            }
            None => self.history.step(),
        }
    }
}
