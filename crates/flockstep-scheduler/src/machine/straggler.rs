//! Workers that are late with a lease. Leases follow speed already, so this is for surprises.

use std::time::Duration;

use flockstep_core::tree::Node;
use flockstep_core::{Event, WorkerId};

use super::step::Attempt;
use super::{Machine, Phase};
use crate::plan;

/// No lateness below this is worth a new attempt, as a busy host causes as much.
pub(super) const LEAST_GRACE: Duration = Duration::from_millis(100);

impl Machine {
    fn grace(&self) -> Duration {
        (self.usual_step.unwrap_or_default() / 2).max(LEAST_GRACE)
    }

    /// When each worker that is still computing will count as late. Both its own pace and the length
    /// of the last step must say that it should be done, and it must have been given half a step more,
    /// or as long as the others would take to do its work: until then, waiting is the better bet.
    pub(super) fn due_times(&self, attempt: &Attempt) -> Vec<(WorkerId, Duration)> {
        let Some(usual) = self.usual_step else { return Vec::new() };
        let typical = plan::median(self.members.iter().map(|member| member.progress.pace));
        let computing = attempt.leases.iter().filter(|(_, lease)| lease.outstanding() > 0);
        computing
            .filter_map(|(&worker, lease)| {
                let pace = self.members.get(worker)?.progress.pace.or(typical)?;
                let work = pace * attempt.leaves.chain * lease.outstanding();
                let expected = (lease.since + work).max(attempt.started + usual);
                let helpers = (attempt.leases.len() as u32 - 1).clamp(1, lease.outstanding());
                // Under `--accumulate` they may have to compute their own subtrees again.
                let redone = work / helpers + work * u32::from(attempt.leaves.chain > 1);
                // Work that was late once may be slow anywhere, and must not bounce between workers.
                let overlaps = |node: &Node| {
                    attempt
                        .taken_over
                        .iter()
                        .any(|taken| taken.start < node.end && node.start < taken.end)
                };
                let again =
                    lease.nodes.iter().any(|(node, tally)| tally.is_none() && overlaps(node));
                let extra = if again { self.config.heartbeat_timeout } else { Duration::ZERO };
                Some((worker, expected + self.grace().max(redone) + extra))
            })
            .collect()
    }

    /// Takes the unfinished subtrees from late workers, if another worker is idle. The next attempt
    /// leases them again. A late worker stays a member, and gets leases again once it is free.
    pub(super) fn take_over_late_leases(&mut self) {
        let Phase::Stepping(attempt) = &self.phase else { return };
        if attempt.review_at.is_none_or(|at| at > self.now) {
            return;
        }
        let is_free =
            |worker| attempt.leases.get(&worker).is_none_or(|lease| lease.outstanding() == 0);
        let help_is_at_hand = self
            .members
            .iter()
            .any(|member| member.is_current() && !member.late && is_free(member.id()));
        let (late, on_time): (Vec<_>, Vec<_>) = self
            .due_times(attempt)
            .into_iter()
            .partition(|&(_, due)| help_is_at_hand && due <= self.now);
        let next_review =
            on_time.iter().map(|due| due.1).min().map(|due| due.max(self.now + self.grace() / 4));

        for (worker, _) in late {
            let Phase::Stepping(attempt) = &mut self.phase else { return };
            let Some(lease) = attempt.leases.get_mut(&worker) else { continue };
            let mut micro_batches = 0;
            for (node, _) in lease.nodes.extract_if(.., |_, tally| tally.is_none()) {
                micro_batches += attempt.leaves.under(node).len() as u32;
                attempt.taken_over.push(node);
            }
            attempt.replan_at = Some(self.now);
            self.mark_late(worker);
            self.emit(Event::LeaseTakenOver { step: self.head.step + 1, worker, micro_batches });
        }
        if let Phase::Stepping(attempt) = &mut self.phase {
            attempt.review_at = next_review;
        }
    }

    /// Stops relying on a worker's compute thread until it reports idle.
    pub(super) fn mark_late(&mut self, worker: WorkerId) {
        let member = &mut self.members[worker];
        (member.late, member.progress.idle) = (true, false);
        self.abort_fetches_from(worker);
        self.relieve_writer(worker, true);
    }
}
