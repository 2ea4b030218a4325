//! Who trains which window, and what has been reported.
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
use flockstep_core::window::{Contribution, Dropped, Lease, WindowReport};
use flockstep_core::{Event, Round, WorkerId};

use super::gate::{AgeLimit, Gate};
use crate::cluster::OrderId;
use crate::training::replica::Cluster;
use crate::training::run::Run;

/// The number of ended leases that are remembered for each worker, to tell what a late report is.
const REMEMBERED: usize = 4;

/// A lease is named by the round in which it was given.
#[derive(Debug, Default)]
pub(super) struct Leases {
    granted: BTreeMap<Round, Granted>,
    /// The leases that have been reported, in the order of arrival.
    reported: Vec<Round>,
    /// When the open round closes with whatever it has.
    round_deadline: Option<Duration>,
    /// The workers whose leases have changed since they were last told.
    untold: BTreeSet<WorkerId>,
    /// Each worker's latest leases that have ended, with their windows.
    ended: BTreeMap<WorkerId, VecDeque<(Round, Option<u64>, End)>>,
    /// How often each window that is not merged has been refused.
    refusals: BTreeMap<u64, u32>,
    /// The number of dropped updates of each kind.
    dropped: BTreeMap<String, u64>,
}

#[derive(Debug)]
struct Granted {
    lease: Lease,
    worker: WorkerId,
    /// A lease at a barrier has no window.
    window: Option<u64>,
    report: Option<WindowReport>,
    since: Duration,
    /// How long it took, once it is reported.
    took: Duration,
}

/// How a lease ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum End {
    Merged,
    /// It has been counted as dropped, or was given up through nobody's fault.
    Dropped,
    /// Its worker was set aside before it reported.
    Evicted,
}

pub(super) fn total_micro_batches(run: &Run) -> u64 {
    run.history.model().batching.total_micro_batches(run.config().length)
}

fn age_limit(run: &Run) -> AgeLimit {
    let (windows, usual) =
        (&run.config().windows, (2 * u64::from(run.cluster.members.len())).max(4));
    match run.config().mode {
        Mode::Async => AgeLimit::Staleness(windows.staleness.unwrap_or(usual)),
        Mode::Gossip => AgeLimit::None,
        Mode::Sync | Mode::Local | Mode::Diloco => AgeLimit::Round(windows.overlap.into()),
    }
}

impl Leases {
    pub(super) fn is_empty(&self) -> bool {
        self.granted.is_empty()
    }

    pub(super) fn are_for_barrier(&self) -> bool {
        self.granted.values().next().is_some_and(|granted| granted.window.is_none())
    }

    pub(super) fn round_deadline(&self) -> Option<Duration> {
        self.round_deadline
    }

    pub(super) fn dropped(&self) -> &BTreeMap<String, u64> {
        &self.dropped
    }

    /// Every lease, with its worker.
    pub(super) fn all(&self) -> Vec<(Round, WorkerId)> {
        self.granted.iter().map(|(&lease, granted)| (lease, granted.worker)).collect()
    }

    pub(super) fn first_of(&self, worker: WorkerId) -> Option<Round> {
        self.granted.values().find(|granted| granted.worker == worker).map(|it| it.lease.round)
    }

    /// The number of workers that hold a lease.
    pub(super) fn holders(&self) -> usize {
        BTreeSet::from_iter(self.granted.values().map(|granted| granted.worker)).len()
    }

    /// The workers that have yet to report a lease.
    pub(super) fn training(&self) -> Vec<WorkerId> {
        let unreported = self.granted.values().filter(|granted| granted.report.is_none());
        BTreeSet::from_iter(unreported.map(|granted| granted.worker)).into_iter().collect()
    }

    /// Each worker's first reported lease, in the order of arrival.
    pub(super) fn first_reports(&self) -> Vec<Round> {
        let (mut workers, reported) = (BTreeSet::new(), self.reported.iter().copied());
        reported.filter(|lease| workers.insert(self.granted[lease].worker)).collect()
    }

    /// What a reported lease contributes to a merge that follows `step`.
    pub(super) fn contribution(&self, lease: Round, step: u64) -> Contribution {
        let Granted { worker, window, report, .. } = &self.granted[&lease];
        let WindowReport { base, measure, norm, validation_loss, .. } =
            report.clone().unwrap_or_default();
        let (weight, loss) = (if window.is_some() { measure.count } else { 1 }, measure.loss);
        let mut contribution = Contribution::new(*worker, lease, *window, weight);
        (contribution.age, contribution.norm) = (step - base, norm);
        contribution.metrics = measure.with_metric("loss", loss).mean_metrics();
        let quality = validation_loss.filter(|loss| loss.is_finite());
        contribution
            .metrics
            .extend(quality.map(|loss| (Contribution::VALIDATION_LOSS.into(), loss)));
        contribution
    }

    /// Gives the first open windows to the workers that have room and are `free`, and says whether
    /// there were any. Workers that were merged most recently come first, so a window that a slow
    /// worker has lost goes to a quick one.
    pub(super) fn grant_windows(&mut self, run: &mut Run, free: impl Fn(WorkerId) -> bool) -> bool {
        let (mut held, mut taken) = (BTreeMap::<_, Vec<bool>>::new(), BTreeSet::new());
        for granted in self.granted.values() {
            held.entry(granted.worker).or_default().push(granted.report.is_some());
            taken.extend(granted.window);
        }
        let has_room = |id| match held.get(&id).map(Vec::as_slice) {
            None => true,
            Some([true]) => run.config().windows.overlap,
            Some(_) => false,
        };
        let mut workers = run.cluster.members.able();
        let (pace, before) = (workers.len() as u32, self.granted.len());
        workers.retain(|&id| has_room(id) && free(id));
        workers.sort_by_key(|&id| run.cluster.members[id].steps_unleased);

        let (steps, total) = (u64::from(run.config().windows.steps), total_micro_batches(run));
        let open = run.history.head().windows.open().filter(|window| !taken.contains(window));
        for (worker, window) in workers.into_iter().zip(open.take_while(|it| it * steps < total)) {
            let micro_batches = window * steps..total.min((window + 1) * steps);
            let mut lease = Lease::new(run.cluster.next_round(), micro_batches);
            // The windows that are trained side by side share their stretch of the schedule.
            (lease.progress, lease.pace) = ((window - window % u64::from(pace)) * steps, pace);
            self.grant(worker, Some(window), lease, run.now());
        }
        self.granted.len() > before
    }

    pub(super) fn grant(
        &mut self,
        worker: WorkerId,
        window: Option<u64>,
        lease: Lease,
        since: Duration,
    ) {
        let granted = Granted { lease, worker, window, report: None, since, took: Duration::ZERO };
        self.granted.insert(granted.lease.round, granted);
        self.untold.insert(worker);
    }

    /// Tells each worker whose leases have changed what they now are.
    pub(super) fn send(&mut self, cluster: &mut Cluster) {
        let untold = std::mem::take(&mut self.untold).into_iter();
        let mut untold = BTreeMap::from_iter(untold.map(|id| (id, Vec::new())));
        if untold.is_empty() {
            return;
        }
        for granted in self.granted.values() {
            untold.entry(granted.worker).and_modify(|own| own.push(granted.lease.clone()));
        }
        untold.retain(|&worker, _| cluster.members.get(worker).is_some());
        untold.into_iter().for_each(|(worker, own)| _ = cluster.order(worker, Order::Windows(own)));
    }

    /// Takes a worker's report, and says whether its lease has changed by that.
    pub(super) fn take_report(
        &mut self,
        run: &mut Run,
        from: OrderId,
        mut report: WindowReport,
    ) -> bool {
        let OrderId { worker, round: lease } = from;
        let granted = self.granted.get(&lease).filter(|granted| granted.worker == worker);
        let ended = self.ended.get(&worker).into_iter().flatten().find(|old| old.0 == lease);
        let (window, seen, in_good_standing) = match (granted, ended) {
            (Some(granted), _) => (granted.window, granted.report.is_some(), true),
            (None, Some(&(_, window, End::Merged))) => (window, true, true),
            (None, Some(&(_, window, End::Evicted))) => (window, false, false),
            (None, Some((_, _, End::Dropped)) | None) => return false,
        };
        let (head, elements) = (run.history.step(), run.history.model().outline.elements);
        let gate = Gate { head, elements, limit: age_limit(run), in_good_standing, seen };
        if let Err(why) = gate.admit(&report) {
            let is_skipped = match why {
                Dropped::Duplicate | Dropped::Evicted => {
                    self.count_dropped(run, worker, window, &why);
                    return false;
                }
                Dropped::TooLate | Dropped::TooStale { .. } => false,
                Dropped::FutureStep { .. } | Dropped::WrongShape { .. } | Dropped::NotFinite => {
                    window.is_some_and(|window| self.gives_up_on(run, worker, window, &why))
                }
            };
            if !is_skipped {
                self.discard(run, lease, &why);
                return true;
            }
            // It is merged with no weight, so that the run goes on without it.
            report = WindowReport::default();
            report.base = head;
        }
        let Some(granted) = self.granted.get_mut(&lease) else { return false };
        (granted.report, granted.took) = (Some(report), run.now() - granted.since);
        self.reported.push(lease);
        self.open_round(run);
        true
    }

    /// Notes a bad report, and says whether its window is to be skipped. One that is bad wherever
    /// it goes ends the run otherwise.
    fn gives_up_on(&mut self, run: &mut Run, worker: WorkerId, window: u64, why: &Dropped) -> bool {
        let refusals = self.refusals.entry(window).or_default();
        *refusals += 1;
        if *refusals <= run.config().max_restarts {
            return false;
        }
        let reason =
            format!("window {window} was refused {refusals} times, last from {worker}: {why}");
        let skips = *why == Dropped::NotFinite && run.config().on_non_finite == NonFinite::Skip;
        if skips {
            self.count_dropped(run, worker, Some(window), why);
            run.cluster.emit(Event::StepSkipped { step: run.history.step() + 1, reason });
        } else {
            run.shutdown.drain_and_fail(format!("{reason} (--max-restarts, --on-non-finite)"));
        }
        skips
    }

    /// Starts the wait for the other workers, if one has reported and the wait has not started.
    fn open_round(&mut self, run: &Run) {
        let Some(first) = self.reported.first() else { return };
        let usual = (2 * self.granted[first].took).max(run.config().heartbeat_timeout);
        let patience = run.config().windows.round_timeout.unwrap_or(usual);
        self.round_deadline.get_or_insert(run.now() + patience);
    }

    /// Ends a lease whose window is merged, and returns its report.
    pub(super) fn merged(&mut self, lease: Round) -> WindowReport {
        let Some(granted) = self.end(lease, End::Merged) else { return WindowReport::default() };
        granted.window.inspect(|window| _ = self.refusals.remove(window));
        granted.report.unwrap_or_default()
    }

    /// Drops the windows that have fallen too far behind the new head, so that nobody trains on in
    /// vain, and opens the next round.
    pub(super) fn after_merge(&mut self, run: &mut Run) {
        let (limit, head) = (age_limit(run), run.history.step());
        for (lease, worker) in self.all() {
            let base = self.granted[&lease].report.as_ref().map(|report| report.base);
            let Err(why) = limit.check(head - base.unwrap_or(lease.step)) else { continue };
            self.discard(run, lease, &why);
            // Its compute may hang. If not, it says that it is idle within a micro-batch. It stays a
            // donor: a slow one loses a window in every round, and no transfer would ever end.
            if base.is_none() {
                run.cluster.members[worker].set_late();
            }
        }
        self.round_deadline = None;
        self.open_round(run);
    }

    pub(super) fn revoke(&mut self, run: &mut Run, worker: WorkerId) {
        while let Some(lease) = self.first_of(worker) {
            match self.granted[&lease].report {
                Some(_) => self.discard(run, lease, &Dropped::Evicted),
                None => _ = self.end(lease, End::Evicted),
            }
        }
    }

    pub(super) fn forget(&mut self, worker: WorkerId) {
        self.ended.remove(&worker);
    }

    /// Ends a lease through nobody's fault.
    pub(super) fn withdraw(&mut self, lease: Round) {
        self.end(lease, End::Dropped);
    }

    /// Ends a lease, and counts its update as dropped.
    pub(super) fn discard(&mut self, run: &mut Run, lease: Round, why: &Dropped) {
        if let Some(Granted { worker, window, .. }) = self.end(lease, End::Dropped) {
            self.count_dropped(run, worker, window, why);
        }
    }

    fn count_dropped(
        &mut self,
        run: &mut Run,
        worker: WorkerId,
        window: Option<u64>,
        why: &Dropped,
    ) {
        *self.dropped.entry(why.kind().into()).or_default() += 1;
        let (step, kind, reason) = (run.history.step(), why.kind().into(), why.to_string());
        run.cluster.emit(Event::UpdateDropped { step, worker, window, kind, reason });
    }

    fn end(&mut self, lease: Round, end: End) -> Option<Granted> {
        let granted = self.granted.remove(&lease)?;
        self.reported.retain(|reported| *reported != lease);
        if self.reported.is_empty() {
            self.round_deadline = None;
        }
        let ended = self.ended.entry(granted.worker).or_default();
        ended.truncate(REMEMBERED - 1);
        ended.push_front((lease, granted.window, end));
        self.untold.insert(granted.worker);
        Some(granted)
    }
}
