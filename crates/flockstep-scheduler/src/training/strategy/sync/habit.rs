//! Keeps each worker at its places in the step, for data that has lanes.
//!
//! A worker that is given another place must first fetch that lane's shards. So leases follow speed
//! only once the old ones have cost more time than that is likely to.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::tree::{Node, cover};

use super::plan::{self, Candidate, Work};
use crate::training::replica::median;

/// The time that the kept leases may lose.
const PATIENCE: Duration = Duration::from_secs(5);
/// The first paces are measured with cold caches. Those that are this near count as equal.
const FIRST_NOISE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Habit {
    leaves: u32,
    leases: BTreeMap<WorkerId, Vec<Node>>,
    lost: Duration,
}

impl Habit {
    /// The leases of the `able` workers for a whole step. They leave out those of one that is late.
    pub(super) fn share(
        &mut self,
        work: &Work<'_>,
        able: &[WorkerId],
        candidates: &[Candidate],
        is_member: impl Fn(WorkerId) -> bool,
    ) -> Vec<Vec<Node>> {
        let has_changed = work.leaves > self.leaves
            || able.iter().any(|worker| !self.leases.contains_key(worker))
            || self.leases.keys().any(|&worker| !is_member(worker));
        if has_changed {
            let usual = median(candidates.iter().map(|it| it.pace)).unwrap_or_default();
            let is_far = |pace: &Duration| pace.abs_diff(usual) > FIRST_NOISE;
            let even =
                |it: &Candidate| Candidate { pace: it.pace.filter(is_far).or(Some(usual)), ..*it };
            self.adopt(work, able, plan::share(work, &Vec::from_iter(candidates.iter().map(even))));
        } else if work.leaves == self.leaves && able.len() == self.leases.len() {
            let best = plan::share(work, candidates);
            let kept = Vec::from_iter(able.iter().map(|worker| self.leases[worker].clone()));
            let [then, now] = [&best, &kept].map(|leases| plan::time(work, candidates, leases));
            self.lost = (self.lost + now).saturating_sub(then.mul_f64(plan::NOISE));
            if self.lost > PATIENCE {
                self.adopt(work, able, best);
            }
        }
        // An epoch's last step may be short.
        let within = |node: &Node| {
            cover(node.start.min(work.leaves)..node.end.min(work.leaves), work.leaves)
        };
        able.iter().map(|worker| self.leases[worker].iter().flat_map(within).collect()).collect()
    }

    fn adopt(&mut self, work: &Work<'_>, able: &[WorkerId], leases: Vec<Vec<Node>>) {
        let leases = able.iter().copied().zip(leases).collect();
        *self = Self { leaves: work.leaves, leases, lost: Duration::ZERO };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The leaves of each of two workers, whose leaves take so many milliseconds.
    fn share(habit: &mut Habit, leaves: u32, paces: [u64; 2]) -> Vec<Vec<u32>> {
        let host = [127, 0, 0, 1].into();
        let candidates =
            paces.map(|ms| Candidate { pace: Some(Duration::from_millis(ms)), backlog: 0, host });
        let all = 0..leaves;
        let work = Work { gaps: std::slice::from_ref(&all), leaves, subtree_cost: Duration::ZERO };
        let leases = habit.share(&work, &[WorkerId(0), WorkerId(1)], &candidates, |_| true);
        leases.iter().map(|nodes| nodes.iter().flat_map(|it| it.start..it.end).collect()).collect()
    }

    #[test]
    fn leases_outlast_noise_and_a_short_step_but_not_a_worker_that_stays_slow() {
        let habit = &mut Habit::default();
        for paces in [[100, 200], [300, 100], [100, 900], [100, 100]] {
            assert_eq!(share(habit, 4, paces), [[0, 1], [2, 3]]);
        }
        assert_eq!(share(habit, 3, [300, 100]), [vec![0, 1], vec![2]]);
        let later = (0..30).map(|_| share(habit, 4, [300, 100])).last().unwrap();
        assert_eq!((later[0].len(), later[1].len()), (1, 3));
    }
}
