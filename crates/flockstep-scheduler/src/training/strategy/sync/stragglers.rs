//! Workers that are late with a lease. Leases follow speed already, so this is for surprises.

use std::time::Duration;

use flockstep_core::tree::Node;
use flockstep_core::{Event, WorkerId};

use super::leases::Lease;
use super::{Attempt, Leases, Run};
use crate::training::replica::{LEAST_GRACE, median};

#[derive(Debug, Default)]
pub(super) struct Stragglers {
    /// How long the latest step took.
    usual_step: Option<Duration>,
    /// The subtrees of this step that were taken from late workers.
    taken_over: Vec<Node>,
    /// When to look for late workers.
    review_at: Option<Duration>,
}

impl Stragglers {
    pub(super) fn start_step(&mut self) {
        self.taken_over.clear();
    }

    pub(super) fn review_at(&self) -> Option<Duration> {
        self.review_at
    }

    pub(super) fn time_step(&mut self, took: Duration) {
        self.usual_step = Some(took);
    }

    /// Until a step has been timed, the first lease to be finished is the yardstick. Says whether
    /// the one that is finished `now` has become that.
    pub(super) fn time_first_lease(&mut self, started: Duration, now: Duration) -> bool {
        let is_first = self.usual_step.is_none();
        if is_first {
            (self.usual_step, self.review_at) = (Some(now - started), Some(now));
        }
        is_first
    }

    /// Sets the first time at which a worker of a new attempt can be late.
    pub(super) fn watch(&mut self, run: &Run, attempt: &Attempt, leases: &Leases) {
        self.review_at = self.due_times(run, attempt, leases).into_iter().map(|due| due.1).min();
    }

    /// Takes the unfinished subtrees from late workers, if another worker is idle. The next attempt
    /// leases them again. A late worker stays a member, and gets leases again once it is free.
    pub(super) fn take_over(&mut self, run: &mut Run, attempt: &mut Attempt, leases: &mut Leases) {
        let now = run.now();
        if self.review_at.is_none_or(|at| at > now) {
            return;
        }
        let members = &run.cluster.members;
        let has_help = members.iter().any(|it| it.is_prompt() && leases.outstanding(it.id()) == 0);
        let due_times = self.due_times(run, attempt, leases).into_iter();
        let (late, on_time): (Vec<_>, Vec<_>) = due_times.partition(|due| has_help && due.1 <= now);
        let next_due = on_time.iter().map(|due| due.1).min();
        self.review_at = next_due.map(|due| due.max(now + self.grace() / 4));

        for (worker, _) in late {
            let nodes = leases.take_uncomputed(worker);
            let micro_batches =
                nodes.iter().map(|&it| leases.leaves().under(it).len() as u32).sum();
            self.taken_over.extend(nodes);
            attempt.retry(now);
            run.mark_late(worker);
            let step = run.history.step() + 1;
            run.cluster.emit(Event::LeaseTakenOver { step, worker, micro_batches });
        }
    }

    fn grace(&self) -> Duration {
        (self.usual_step.unwrap_or_default() / 2).max(LEAST_GRACE)
    }

    /// When each worker that is still computing will count as late. Both its own pace and the length
    /// of the last step must say that it should be done. It is then given half a step more, or as
    /// long as the others would take to do its work, because until then waiting is the better bet.
    fn due_times(
        &self,
        run: &Run,
        attempt: &Attempt,
        leases: &Leases,
    ) -> Vec<(WorkerId, Duration)> {
        let Some(usual) = self.usual_step else { return Vec::new() };
        let (members, chain) = (&run.cluster.members, leases.leaves().chain);
        let typical = median(members.iter().map(|member| member.progress.pace));
        let due = |(worker, lease): (WorkerId, &Lease)| {
            let work =
                members.get(worker)?.progress.pace.or(typical)? * chain * lease.outstanding();
            let expected = (lease.since + work).max(attempt.started() + usual);
            let helpers = (leases.len() - 1).clamp(1, lease.outstanding());
            // Under `--accumulate` they may have to compute their own subtrees again.
            let redone = work / helpers + work * u32::from(chain > 1);
            // Work that was late once may be slow anywhere, and must not bounce between workers.
            let was_late = |node: Node| {
                self.taken_over.iter().any(|taken| taken.start < node.end && node.start < taken.end)
            };
            let extra =
                run.config().heartbeat_timeout * u32::from(lease.uncomputed().any(was_late));
            Some((worker, expected + self.grace().max(redone) + extra))
        };
        leases.unfinished().filter_map(due).collect()
    }
}
