//! Leasing windows, and taking their reports. Windows are trained beside the phases.
//!
//! # Invariants
//!
//! - A window has at most one lease, and none once it is merged. So it is merged exactly once.
//! - Only current members hold leases: one each, or two with `--overlap`.
//! - Every lease is young enough to be merged into the head.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use flockstep_core::config::{Mode, NonFinite};
use flockstep_core::message::control::Order;
use flockstep_core::window::{Dropped, Lease, WindowReport};
use flockstep_core::{Event, Round, WorkerId};

use super::member::Member;
use super::{Errand, Machine};
use crate::gate::{AgeLimit, Gate};

/// The ended leases that are remembered for each worker, to tell what a late report is.
const REMEMBERED: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Windows {
    /// By the round in which each was given.
    pub(super) leases: BTreeMap<Round, Tenure>,
    /// The leases that have been reported, in the order of arrival.
    pub(super) reported: Vec<Round>,
    /// When the open round closes with whatever it has.
    pub(super) deadline: Option<Duration>,
    /// The workers whose leases have changed since they were last told.
    untold: BTreeSet<WorkerId>,
    ended: BTreeMap<WorkerId, VecDeque<(Round, Option<u64>, Fate)>>,
    /// How often each window that is not merged has been refused.
    refusals: BTreeMap<u64, u32>,
    pub(super) aggregations: u64,
    pub(super) dropped: BTreeMap<String, u64>,
}

#[derive(Debug)]
pub(super) struct Tenure {
    pub(super) worker: WorkerId,
    /// A lease at a barrier has none.
    pub(super) window: Option<u64>,
    pub(super) report: Option<WindowReport>,
    lease: Lease,
    since: Duration,
    /// How long it took, once it is reported.
    took: Duration,
}

/// How a lease ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Merged,
    /// It has been counted as dropped, or was given up through nobody's fault.
    Dropped,
    /// Its worker was set aside before it reported.
    Evicted,
}

impl Machine {
    pub(super) fn has_windows(&self) -> bool {
        self.config.mode != Mode::Sync
    }

    pub(super) fn total_micro_batches(&self) -> u64 {
        self.model().batching.total_micro_batches(self.config.length)
    }

    fn total_windows(&self) -> u64 {
        self.total_micro_batches().div_ceil(self.config.windows.steps.into())
    }

    /// The merges still to come, if the workers stay as they are. It is 0 only at the end.
    pub(super) fn merges_left(&self) -> u64 {
        let (ledger, total) = (self.head.windows, self.total_windows());
        let in_reach = ledger.open().take_while(|&window| window < total.min(ledger.cursor()));
        let left = in_reach.count() as u64 + total.saturating_sub(ledger.cursor());
        let together = match self.config.mode {
            Mode::Local | Mode::Diloco => self.config.windows.quorum.unwrap_or(u32::MAX),
            _ => 1,
        };
        left.div_ceil(together.min(self.members.len()).max(1).into())
    }

    fn age_limit(&self) -> AgeLimit {
        let usual = || (2 * u64::from(self.members.len())).max(4);
        match self.config.mode {
            Mode::Async => AgeLimit::Staleness(self.config.windows.staleness.unwrap_or_else(usual)),
            Mode::Gossip => AgeLimit::None,
            _ => AgeLimit::Round(self.config.windows.overlap.into()),
        }
    }

    /// Gives the first open windows to the workers that have room. Those that were merged most
    /// recently come first, so a window that a slow worker has lost goes to a quick one.
    pub(super) fn lease_windows(&mut self) {
        let (mut held, mut taken) = (BTreeMap::<_, Vec<bool>>::new(), BTreeSet::new());
        for tenure in self.windows.leases.values() {
            held.entry(tenure.worker).or_default().push(tenure.report.is_some());
            taken.extend(tenure.window);
        }
        let has_room = |id| match held.get(&id).map(Vec::as_slice) {
            None => true,
            Some([true]) => self.config.windows.overlap,
            Some(_) => false,
        };
        let mut free = self.members.prompt(Member::is_current);
        let pace = free.len() as u32;
        free.retain(|&id| has_room(id) && !self.gossip.holds_up(id));
        free.sort_by_key(|&id| self.members[id].steps_unleased);

        let (steps, total) = (u64::from(self.config.windows.steps), self.total_micro_batches());
        let open = self.head.windows.open().filter(|window| !taken.contains(window));
        for (worker, window) in
            free.into_iter().zip(open.take_while(|window| window * steps < total))
        {
            // The windows that are trained side by side share their stretch of the schedule.
            let progress = (window - window % u64::from(pace)) * steps;
            let micro_batches = window * steps..total.min((window + 1) * steps);
            let mut lease = Lease::new(self.next_round(), micro_batches);
            (lease.progress, lease.pace) = (progress, pace);
            self.grant(worker, Some(window), lease);
            self.gossip.averaged = false;
        }
    }

    pub(super) fn grant(&mut self, worker: WorkerId, window: Option<u64>, lease: Lease) {
        let (since, took) = (self.now, Duration::ZERO);
        let tenure = Tenure { worker, window, report: None, lease, since, took };
        self.windows.leases.insert(tenure.lease.round, tenure);
        self.windows.untold.insert(worker);
    }

    /// Tells each worker whose leases have changed what they now are.
    pub(super) fn send_leases(&mut self) {
        let untold = std::mem::take(&mut self.windows.untold).into_iter();
        let mut untold: BTreeMap<_, Vec<Lease>> = untold.map(|id| (id, Vec::new())).collect();
        if untold.is_empty() {
            return;
        }
        for tenure in self.windows.leases.values() {
            untold.entry(tenure.worker).and_modify(|own| own.push(tenure.lease.clone()));
        }
        untold.retain(|&worker, _| self.members.get(worker).is_some());
        untold.into_iter().for_each(|(worker, own)| _ = self.order(worker, Order::Windows(own)));
    }

    pub(super) fn end_lease(&mut self, lease: Round, fate: Fate) -> Option<Tenure> {
        let tenure = self.windows.leases.remove(&lease)?;
        self.windows.reported.retain(|reported| *reported != lease);
        if self.windows.reported.is_empty() {
            self.windows.deadline = None;
        }
        let ended = self.windows.ended.entry(tenure.worker).or_default();
        ended.truncate(REMEMBERED - 1);
        ended.push_front((lease, tenure.window, fate));
        if let (Fate::Merged, Some(window)) = (fate, tenure.window) {
            self.windows.refusals.remove(&window);
        }
        self.windows.untold.insert(tenure.worker);
        self.stirred = true;
        Some(tenure)
    }

    /// Takes back the leases of a worker that is no longer current.
    pub(super) fn revoke_leases(&mut self, worker: WorkerId) {
        let own = self.windows.leases.iter().filter(|(_, tenure)| tenure.worker == worker);
        for (lease, reported) in
            Vec::from_iter(own.map(|(&id, tenure)| (id, tenure.report.is_some())))
        {
            match reported {
                true => self.drop_lease(lease, &Dropped::Evicted),
                false => _ = self.end_lease(lease, Fate::Evicted),
            }
        }
        self.cancel_mixes_of(worker);
    }

    pub(super) fn forget_leases_of(&mut self, worker: WorkerId) {
        self.windows.ended.remove(&worker);
    }

    /// Drops the windows that have fallen too far behind the head, at once, so that nobody trains on
    /// in vain.
    pub(super) fn drop_old_leases(&mut self) {
        let (limit, head) = (self.age_limit(), self.head.step);
        let old = self.windows.leases.iter().filter_map(|(&lease, tenure)| {
            let base = tenure.report.as_ref().map_or(lease.step, |report| report.base);
            Some((lease, tenure.worker, tenure.report.is_none(), limit.check(head - base).err()?))
        });
        for (lease, worker, training, why) in Vec::from_iter(old) {
            self.drop_lease(lease, &why);
            // Its compute may hang. If not, it says that it is idle within a micro-batch. It stays a
            // donor: a slow one loses a window in every round, and no transfer would ever end.
            if training {
                let member = &mut self.members[worker];
                (member.late, member.progress.idle) = (true, false);
            }
        }
    }

    /// Takes the window and the exchange from a worker whose compute is stuck while another is
    /// idle. An open round has a deadline for that.
    pub(super) fn relieve_stuck_workers(&mut self) {
        let can_help =
            |member: &Member| member.is_current() && !member.late && member.progress.idle;
        if self.windows.deadline.is_some() || !self.members.iter().any(can_help) {
            return;
        }
        let is_stuck = |member: &Member| {
            let usual = 4 * member.progress.pace.unwrap_or_default();
            member.is_stuck(usual.max(self.config.heartbeat_timeout), self.now)
        };
        for worker in self.members.ids(is_stuck) {
            let lease = self.windows.leases.iter().find(|(_, tenure)| tenure.worker == worker);
            let lease = lease.map(|(&lease, _)| lease);
            if lease.is_some() || self.gossip.awaits(worker) {
                lease.into_iter().for_each(|lease| self.drop_lease(lease, &Dropped::TooLate));
                self.cancel_mixes_of(worker);
                self.members[worker].times_stuck += 1;
                self.mark_late(worker);
            }
        }
    }

    pub(super) fn drop_lease(&mut self, lease: Round, why: &Dropped) {
        if let Some(Tenure { worker, window, .. }) = self.end_lease(lease, Fate::Dropped) {
            self.count_dropped(worker, window, why);
        }
    }

    fn count_dropped(&mut self, worker: WorkerId, window: Option<u64>, why: &Dropped) {
        *self.windows.dropped.entry(why.kind().into()).or_default() += 1;
        let (step, kind, reason) = (self.head.step, why.kind().into(), why.to_string());
        self.emit(Event::UpdateDropped { step, worker, window, kind, reason });
    }

    pub(super) fn trained(&mut self, from: Errand, mut report: WindowReport) {
        let Errand { worker, round: lease } = from;
        let tenure = self.windows.leases.get(&lease).filter(|tenure| tenure.worker == worker);
        let ended =
            self.windows.ended.get(&worker).into_iter().flatten().find(|old| old.0 == lease);
        let (window, seen, in_good_standing) = match (tenure, ended) {
            (Some(tenure), _) => (tenure.window, tenure.report.is_some(), true),
            (None, Some(&(_, window, Fate::Merged))) => (window, true, true),
            (None, Some(&(_, window, Fate::Evicted))) => (window, false, false),
            _ => return,
        };
        let (head, elements, limit) =
            (self.head.step, self.model().outline.elements, self.age_limit());
        match (Gate { head, elements, limit, in_good_standing, seen }).admit(&report) {
            Ok(()) => {}
            Err(why @ (Dropped::Duplicate | Dropped::Evicted)) => {
                return self.count_dropped(worker, window, &why);
            }
            Err(why @ (Dropped::TooLate | Dropped::TooStale { .. })) => {
                return self.drop_lease(lease, &why);
            }
            Err(why) if self.gives_up_on(worker, window, &why) => {
                // It is merged with no weight, so that the run goes on without it.
                report = WindowReport::default();
                report.base = head;
            }
            Err(why) => return self.drop_lease(lease, &why),
        }

        let Some(tenure) = self.windows.leases.get_mut(&lease) else { return };
        (tenure.report, tenure.took) = (Some(report), self.now - tenure.since);
        self.windows.reported.push(lease);
        self.open_round();
        self.stirred = true;
    }

    /// Starts the wait for the other workers, if one has reported and it has not started.
    pub(super) fn open_round(&mut self) {
        let Some(first) = self.windows.reported.first() else { return };
        let usual = (2 * self.windows.leases[first].took).max(self.config.heartbeat_timeout);
        let patience = self.config.windows.round_timeout.unwrap_or(usual);
        self.windows.deadline.get_or_insert(self.now + patience);
    }

    /// Whether the run's `micro_batch` is in a window that has yet to be merged.
    pub(super) fn is_unmerged(&self, micro_batch: u64) -> bool {
        let window = micro_batch / u64::from(self.config.windows.steps);
        self.has_windows() && !self.head.windows.contains(window)
    }

    /// Notes a bad report, and says whether its window is to be skipped. One that is bad wherever
    /// it goes ends the run otherwise.
    fn gives_up_on(&mut self, worker: WorkerId, window: Option<u64>, why: &Dropped) -> bool {
        let Some(window) = window else { return false };
        let refusals = self.windows.refusals.entry(window).or_default();
        *refusals += 1;
        if *refusals <= self.config.max_restarts {
            return false;
        }
        let reason =
            format!("window {window} was refused {refusals} times, last from {worker}: {why}");
        let skips = *why == Dropped::NotFinite && self.config.on_non_finite == NonFinite::Skip;
        if skips {
            self.count_dropped(worker, Some(window), why);
            self.emit(Event::StepSkipped { step: self.head.step + 1, reason });
        } else {
            self.doom.get_or_insert(format!("{reason} (--max-restarts, --on-non-finite)"));
            self.draining = true;
        }
        skips
    }
}
