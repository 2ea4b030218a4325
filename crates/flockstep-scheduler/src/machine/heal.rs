//! Bringing workers to the run's state while training goes on.

use std::collections::BTreeMap;

use flockstep_core::message::control::{Ending, Order};
use flockstep_core::{Event, Round, WorkerId};

use super::member::{Member, Standing};
use super::{Errand, Machine};

/// The peers that share one transfer.
const DONORS: usize = 4;
/// A worker that cannot be healed in this many tries never will be.
const MOST_HEALS: u32 = 5;
/// A follower keeps the gradient of each commit that it has yet to apply. The run waits for it
/// rather than let those exceed this many bytes, within the bounds below.
const BACKLOG_BYTES: u64 = 256 << 20;
const BACKLOG_STEPS: (u64, u64) = (2, 64);

impl Machine {
    /// Makes followers of the stale members that have the run's history after all, and says
    /// whether there were any.
    pub(super) fn follow_those_on_head(&mut self) -> bool {
        let mut any = false;
        // A late one may have been set aside just now, for being too far behind.
        for member in self.members.iter_mut().filter(|member| !member.late) {
            if matches!(member.standing, Standing::Stale { head: Some(head) } if head.same_history(&self.head))
            {
                member.standing = Standing::Unchecked;
                any = true;
            }
        }
        any
    }

    /// Starts a transfer to each stale member that is free to take one, and says whether there
    /// were any. The donors are the current members that have the fewest transfers in hand.
    pub(super) fn start_transfers(&mut self) -> bool {
        let joiners = self.members.ids(Member::awaits_transfer);
        if joiners.is_empty() {
            return false;
        }
        let mut donors = self.of_one_kind(self.members.prompt(Member::is_current));
        let mut load = BTreeMap::<WorkerId, u32>::new();
        for member in self.members.iter() {
            if let Standing::Fetching { donors, .. } = &member.standing {
                donors.iter().for_each(|&donor| *load.entry(donor).or_default() += 1);
            }
        }
        for joiner in joiners {
            donors.sort_by_key(|donor| load.get(donor).copied());
            let chosen = donors[..donors.len().min(self.alike(DONORS))].to_vec();
            chosen.iter().for_each(|&donor| *load.entry(donor).or_default() += 1);
            self.start_transfer(joiner, chosen);
        }
        true
    }

    /// How many of the `wanted` workers can each give a part of one state. With windows, no two have
    /// the same optimizer state.
    pub(super) fn alike(&self, wanted: usize) -> usize {
        if self.has_windows() { 1 } else { wanted }
    }

    fn start_transfer(&mut self, joiner: WorkerId, donors: Vec<WorkerId>) {
        self.emit(Event::TransferStarted {
            worker: joiner,
            step: self.head.step,
            donors: donors.clone(),
        });
        let peers = donors.iter().map(|&donor| self.members[donor].peer).collect();
        let fetch = self.order(joiner, Order::Fetch { head: self.head, donors: peers }).round;
        let (to, parts) = (self.members[joiner].peer, donors.len() as u32);
        for (part, &donor) in (0..).zip(&donors) {
            self.send(donor, fetch, Order::Donate { fetch, to, part, parts });
        }
        let member = &mut self.members[joiner];
        member.standing = Standing::Fetching { round: fetch, donors };
        member.progress.applied = self.head.step;
    }

    /// The worker whose transfer has `round`, if that is still under way.
    pub(super) fn fetcher(&self, round: Round) -> Option<WorkerId> {
        let fetches = |member: &&Member| matches!(member.standing, Standing::Fetching { round: its, .. } if its == round);
        self.members.iter().find(fetches).map(Member::id)
    }

    pub(super) fn fetched(&mut self, from: Errand) {
        if self.fetcher(from.round) == Some(from.worker) {
            self.members[from.worker].standing = Standing::Unchecked;
            self.stirred = true;
        }
    }

    pub(super) fn transfer_failed(&mut self, from: Errand, cause: &str) {
        match self.fetcher(from.round) {
            Some(joiner) => self.heal_failed(joiner, cause),
            None => self.probe_failed(from),
        }
    }

    /// A worker lacks the run's state, and gets another transfer unless it has had too many.
    pub(super) fn heal_failed(&mut self, worker: WorkerId, cause: &str) {
        self.set_aside(worker, Standing::Stale { head: None });
        self.members[worker].failed_heals += 1;
        if self.members[worker].failed_heals > MOST_HEALS {
            let cause = format!("it could not be healed in {MOST_HEALS} tries: {cause}");
            self.order(worker, Order::Dismiss(Ending::Failed(cause.clone())));
            self.worker_failed(worker, cause, None);
        }
    }

    /// Gives up the transfers that rely on `donor`. They start again from the others.
    pub(super) fn abort_fetches_from(&mut self, donor: WorkerId) {
        let relies = |member: &Member| matches!(&member.standing, Standing::Fetching { donors, .. } if donors.contains(&donor));
        for joiner in self.members.ids(relies) {
            self.set_aside(joiner, Standing::Stale { head: None });
        }
    }

    pub(super) fn revoke_donations(&mut self, joiner: WorkerId) {
        if let Standing::Fetching { round, donors } = self.members[joiner].standing.clone() {
            for donor in donors {
                self.order(donor, Order::Revoke { fetch: round });
            }
        }
    }

    /// Bounds the commits that a follower may be behind, and says whether the run must wait.
    ///
    /// The run pauses for one that is at the bound, until it has caught up entirely. But one whose
    /// compute thread is stuck stops following, and is healed when it is free.
    pub(super) fn wait_for_laggards(&mut self) -> bool {
        let gradient = (self.model().outline.elements * size_of::<f32>()).max(1) as u64;
        let limit = (BACKLOG_BYTES / gradient).clamp(BACKLOG_STEPS.0, BACKLOG_STEPS.1);
        let behind = |member: &Member| {
            member.follows() && (member.awaited || member.lag(&self.head) >= limit)
        };
        for worker in self.members.ids(behind) {
            let others_can_lead = self
                .members
                .iter()
                .any(|other| other.is_current() && !other.late && other.id() != worker);
            let member = &mut self.members[worker];
            let stuck = member.is_stuck(self.config.heartbeat_timeout, self.now);
            member.awaited = member.follows();
            if member.awaited && others_can_lead && (member.late || stuck) {
                member.times_stuck += u32::from(stuck);
                let head = member.history(self.head);
                self.set_aside(worker, Standing::Stale { head });
                self.mark_late(worker);
            }
        }
        for member in self.members.iter_mut() {
            member.awaited &= member.follows() && member.lag(&self.head) > 0;
        }
        let laggard = self.members.iter().find(|member| member.awaited).map(Member::id);
        laggard
            .inspect(|worker| {
                self.wait_for(format!("{worker} to catch up with step {}", self.head.step))
            })
            .is_some()
    }
}
