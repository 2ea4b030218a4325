//! Deciding which history is the run's: at a start, after a scheduler's death, or when every
//! replica is lost. The workers that hold the newest state may be the last to register, so this
//! is mostly about how long to wait for them.

use std::time::Duration;

use flockstep_core::Head;
use flockstep_core::message::control::Registration;

use super::replica::Member;
use super::run::Run;
use crate::io::Start;

/// Long enough for any live worker to try its scheduler twice.
const SURVIVOR_GRACE: Duration = Duration::from_millis(500);
/// Added when the time is up. A scheduler that was stalled has registrations to read first.
const LAST_CALL: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub(super) struct Rendezvous {
    /// The number of workers that a launcher is starting.
    launched: u32,
    /// The most members that any worker's last scheduler had.
    remembered: u32,
    may_have_survivors: bool,
    /// The step that the run is known to have reached, if a missing worker may still hold it.
    reached: u64,
    /// The history that is known to be the latest.
    latest: Option<Head>,
    started: Option<Duration>,
    last_call: Option<Duration>,
    deadline: Option<Duration>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is acted on at once")]
pub(super) enum Decision {
    Wait,
    /// Wait, and tell the user that there are no workers.
    AskForWorkers,
    /// Go on from this history, which a member holds.
    Adopt(Head),
    /// Go on from the newest checkpoint, or from the start if there is none.
    Restore,
    Stop,
}

impl Rendezvous {
    pub(super) fn at_start(start: &Start) -> Self {
        let (launched, reached) = (start.expected_workers, start.committed);
        Self { launched, may_have_survivors: start.term > 1, reached, ..Self::default() }
    }

    /// For a run that has lost the holders of its `latest` history, if it had adopted one.
    pub(super) fn after_loss(latest: Option<Head>) -> Self {
        let reached = latest.map_or(0, |head| head.step);
        Self { may_have_survivors: true, latest, reached, ..Self::default() }
    }

    pub(super) fn heard_from(&mut self, registration: &Registration) {
        self.remembered = self.remembered.max(registration.members);
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub(super) fn decide(&mut self, run: &Run) -> Decision {
        let (members, now) = (&run.cluster.members, run.now());
        let best = self.best_history(run);
        let saved = run.saves.latest().unwrap_or(0);
        // A checkpoint beyond the step that the run had reached is a damaged one, left behind.
        let outranks = |head: &Head| (1..saved).contains(&self.reached) && self.is_recent(head);
        let usable = best.filter(|head| head.step >= saved || outranks(head));

        if run.shutdown.is_draining() {
            // Unsaved steps are worth a moment, as their holders may be about to reconnect.
            let recent = usable.is_some_and(|head| self.is_recent(&head));
            let at_risk = self.reached > saved && !recent && !run.shutdown.is_failing();
            if at_risk && self.waits(2 * SURVIVOR_GRACE, now) {
                return Decision::Wait;
            }
            return usable.filter(|head| head.step > 0).map_or(Decision::Stop, Decision::Adopt);
        }
        let timeout = run.config().heartbeat_timeout;
        if members.len() == 0 {
            (self.started, self.last_call, self.deadline) = (None, None, None);
            // Workers that are being started are no news, unless they take long.
            let is_news = self.launched == 0 || now > timeout;
            return if is_news { Decision::AskForWorkers } else { Decision::Wait };
        }
        if self.waits(self.grace(members.len(), usable, timeout), now) {
            return Decision::Wait;
        }
        usable.map_or(Decision::Restore, Decision::Adopt)
    }

    /// The latest of those whose members have all of its state.
    fn best_history(&self, run: &Run) -> Option<Head> {
        let history = |member: &Member| member.history(run.history.head());
        let mut all = Vec::from_iter(run.cluster.members.iter().filter_map(history));
        all.sort_by_key(|head| (head.term, head.step, !head.is_open));
        // To readmit an evicted holder would only lead to its next eviction.
        let counts = |member: &Member| self.latest.is_none() || !member.is_partitioned();
        all.into_iter().rfind(|head| {
            run.is_covered_by(|it| {
                counts(it) && history(it).is_some_and(|it| it.same_history(head))
            })
        })
    }

    /// The step that the run had reached, if this scheduler has lost its holders.
    pub(super) fn lost(&self) -> Option<u64> {
        self.latest.map(|head| head.step)
    }

    /// Whether the run is being launched, and has every worker that it was asked to start with.
    pub(super) fn is_full_launch(&self, run: &Run) -> bool {
        let able = run.cluster.members.iter().filter(|it| !it.leaving && !it.is_partitioned());
        let wanted = self.launched.max(run.config().workers).max(run.config().min_workers);
        self.launched > 0 && self.remembered == 0 && able.count() >= wanted as usize
    }

    /// Whether `head` lacks at most the step that was in flight.
    fn is_recent(&self, head: &Head) -> bool {
        head.step > 0 && head.step + 1 >= self.reached
    }

    /// How long to wait for more workers, when there are `members` and the best history is `usable`.
    fn grace(&self, members: u32, usable: Option<Head>, timeout: Duration) -> Duration {
        let all_here = members >= self.launched.max(self.remembered);
        let recent = usable.is_some_and(|head| self.is_recent(&head));
        if let Some(latest) = self.latest {
            // The others were evicted or died, so only a broken connection is worth waiting for.
            let is_here = usable.is_some_and(|head| head.same_history(&latest));
            if is_here { Duration::ZERO } else { SURVIVOR_GRACE }
        } else if all_here && (!self.may_have_survivors || (recent && self.remembered > 0)) {
            Duration::ZERO
        } else if recent || (all_here && (self.launched > 0 || self.reached == 0)) {
            SURVIVOR_GRACE
        } else {
            // Those who are missing may be starting up, or may hold the only recent state.
            timeout
        }
    }

    /// Whether `grace` is still running. If so, the machine must be woken at its end.
    fn waits(&mut self, grace: Duration, now: Duration) -> bool {
        let mut deadline = *self.started.get_or_insert(now) + grace;
        if !grace.is_zero() && now >= deadline {
            deadline = *self.last_call.get_or_insert(now + LAST_CALL);
        }
        self.deadline = Some(deadline).filter(|&deadline| now < deadline);
        self.deadline.is_some()
    }
}
