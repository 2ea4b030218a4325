//! What the scheduler knows of each worker's copy of the model.

use std::time::Duration;

use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::{Ending, Progress, Registration};
use flockstep_core::message::group::Libraries;
use flockstep_core::workload::UnitSet;
use flockstep_core::{Head, Round, WorkerId};

use crate::cluster;

pub(super) type Cluster = cluster::Cluster<Replica>;
pub(super) type Member = cluster::Member<Replica>;

/// A worker is never called late for less than this, because a busy host causes as much delay.
pub(super) const LEAST_GRACE: Duration = Duration::from_millis(100);

/// The median of the times that are known.
pub(super) fn median(times: impl Iterator<Item = Option<Duration>>) -> Option<Duration> {
    let mut known: Vec<_> = times.flatten().collect();
    let middle = known.len().checked_sub(1)? / 2;
    Some(*known.select_nth_unstable(middle).1)
}

/// A member's way from registering to getting leases.
///
/// ```text
/// Stale -> Fetching -> Unchecked -> Current
/// ```
///
/// The last three are the *followers*: they take part in every reduction and get every commit.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Standing {
    /// It needs the run's state, unless the `head` that it holds turns out to be the run's.
    Stale { head: Option<Head> },
    /// It is evicted for a failed link, and probes its peers until it reaches them all.
    Partitioned { head: Option<Head>, probe: LinkProbe },
    /// It takes the state from `donors`.
    Fetching { round: Round, donors: Vec<WorkerId> },
    /// It has the run's history, but no check has confirmed its state.
    Unchecked,
    /// It agreed in the latest check.
    Current,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum LinkProbe {
    DueAt(Duration),
    Sent(Round),
}

#[derive(Debug)]
pub(super) struct Replica {
    pub(super) has_run_dir: bool,
    pub(super) has_tls: bool,
    pub(super) libraries: Libraries,
    /// Its [kind](flockstep_core::workload::Probe::kind) of device.
    pub(super) kind: String,
    /// As its [probe](flockstep_core::workload::Probe::memory) says.
    pub(super) memory: Option<u64>,
    pub(super) standing: Standing,
    /// The units whose state it has at its head, if the optimizer is shared out.
    pub(super) held: UnitSet,
    pub(super) progress: Progress,
    /// Its compute thread missed a deadline. Nothing more is asked of it until it reports idle.
    pub(super) late: bool,
    /// It fell so far behind that the run pauses for it.
    pub(super) awaited: bool,
    /// While its heartbeats show it busy at one step and getting nothing done, this has that step
    /// and the time of the first such heartbeat.
    pub(super) busy_since: Option<(u64, Duration)>,
    /// How often the run has stopped waiting for it.
    pub(super) times_stuck: u32,
    /// Why it is leaving, if that is because it cannot go on, and the micro-batch at fault.
    pub(super) unable: Option<(Ending, Option<u64>)>,
    /// The number of steps to which it has contributed, and the number since the latest of those.
    pub(super) updates: u64,
    pub(super) steps_unleased: u32,
    /// The transfers to it that have failed, or given a wrong state, since it was last current.
    pub(super) failed_heals: u32,
    /// It takes the state of another kind of device, and the run waits for that.
    pub(super) aligning: bool,
    pub(super) has_been_current: bool,
    /// Its device and host, in words.
    pub(super) device: String,
    /// Whether it has been in an audit, and no fault was found with it.
    pub(super) is_audited: bool,
    /// Whether it may have contributed to steps before it registered.
    pub(super) is_returning: bool,
}

impl Replica {
    pub(super) fn new(registration: &Registration) -> Self {
        let probe = registration.probe.as_ref();
        Self {
            has_run_dir: registration.has_run_dir,
            has_tls: registration.has_tls,
            libraries: probe.map(|probe| probe.libraries.clone()).unwrap_or_default(),
            kind: probe.map(|probe| probe.kind.clone()).unwrap_or_default(),
            memory: probe.and_then(|probe| probe.memory),
            standing: Standing::Stale { head: registration.head },
            held: registration.held.clone().unwrap_or_default(),
            progress: registration.progress,
            late: false,
            awaited: false,
            busy_since: None,
            times_stuck: 0,
            unable: None,
            updates: 0,
            steps_unleased: 0,
            failed_heals: 0,
            aligning: false,
            has_been_current: false,
            device: registration.device.clone(),
            is_audited: false,
            is_returning: registration.head.is_some_and(|head| head.step > 0),
        }
    }
}

impl Member {
    pub(super) fn is_current(&self) -> bool {
        self.standing == Standing::Current
    }

    /// Whether it is current and its compute thread can be relied on.
    pub(super) fn is_prompt(&self) -> bool {
        self.is_current() && !self.late
    }

    pub(super) fn has_worked(&self) -> bool {
        self.is_returning || self.updates > 0
    }

    pub(super) fn is_partitioned(&self) -> bool {
        matches!(self.standing, Standing::Partitioned { .. })
    }

    /// Whether it has the run's state, or will once it has applied its commits.
    pub(super) fn has_state(&self) -> bool {
        matches!(self.standing, Standing::Unchecked | Standing::Current)
    }

    pub(super) fn awaits_transfer(&self) -> bool {
        matches!(self.standing, Standing::Stale { .. }) && self.progress.idle
    }

    pub(super) fn follows(&self) -> bool {
        self.has_state() || matches!(self.standing, Standing::Fetching { .. })
    }

    /// The history that it holds, when the run's is `head`.
    pub(super) fn history(&self, head: Head) -> Option<Head> {
        match self.standing {
            Standing::Stale { head } | Standing::Partitioned { head, .. } => head,
            Standing::Fetching { .. } => None,
            Standing::Unchecked | Standing::Current => Some(head),
        }
    }

    /// The number of commits up to `step` that it is not known to have applied.
    pub(super) fn lag(&self, step: u64) -> u64 {
        step.saturating_sub(self.progress.applied)
    }

    /// Whether its compute thread has got nothing done for longer than `patience`. The patience
    /// doubles each time that it runs out, so that even the slowest work fits in the end.
    pub(super) fn is_stuck(&self, patience: Duration, now: Duration) -> bool {
        let patience = patience.saturating_mul(2_u32.saturating_pow(self.times_stuck));
        self.busy_since.is_some_and(|(_, since)| now - since > patience)
    }

    /// Stops relying on its compute thread until it reports idle.
    pub(super) fn set_late(&mut self) {
        (self.late, self.progress.idle) = (true, false);
    }

    pub(super) fn note_progress(&mut self, progress: Progress, now: Duration) {
        // A window keeps a worker at one step for long, but its queue shrinks.
        let advances = progress.queues.compute < self.progress.queues.compute;
        let same = self.busy_since.filter(|&(step, _)| step == progress.applied && !advances);
        self.busy_since = same.or(Some((progress.applied, now))).filter(|_| !progress.idle);
        self.late &= !progress.idle;
        // A fetching worker speaks of a state that it has given up.
        if !matches!(self.standing, Standing::Fetching { .. }) {
            self.progress = progress;
        }
    }
}

impl cluster::Members<Replica> {
    pub(super) fn current_count(&self) -> u32 {
        self.iter().filter(|member| member.is_current()).count() as u32
    }

    /// The members that may be given work: the current ones that are not late, or all current ones
    /// if all are late.
    pub(super) fn able(&self) -> Vec<WorkerId> {
        let prompt = self.ids(Member::is_prompt);
        if prompt.is_empty() { self.ids(Member::is_current) } else { prompt }
    }

    pub(super) fn followers(&self) -> impl Iterator<Item = Peer> {
        self.iter().filter(|member| member.follows()).map(|member| member.peer)
    }
}
