//! Audits: workers compute the same micro-batch, and a device that gets other bits is evicted.
//!
//! A wrong gradient goes into every replica, so no check can find it. With enough spares, a `rota`
//! audits a few workers at a time while the rest train. Otherwise the run stops, and all take part
//! at once: that takes no longer than two would, and brings the third opinion with it.
//!
//! # Invariants
//!
//! 1. A worker gets no lease before it has been in an audit, if there is one of its kind to compare.
//! 2. No step is made between a mismatch and its verdict.
//! 3. A verdict follows a check, and a replica that differs in that check has no vote.
//! 4. An eviction is durable before the run goes on, and so is the way back from the device's work.

mod audit;
mod outcome;
mod rota;
mod verdict;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub(super) use audit::Audit;
use flockstep_core::audit::Trust;
use flockstep_core::config::Interval;
use flockstep_core::message::control::Registration;
use flockstep_core::rewind::EVICTED;
use flockstep_core::{Event, WorkerId};
use rota::Rota;

use super::checks::PERIOD;
use super::history::History;
use super::phase::Phase;
use super::replica::Member;
use super::run::Run;

/// The run trains for this many times as long as it audits. That is 0.4%, and so stays within 0.5%
/// though no two audits take the same time.
const SPACING: u32 = 250;
/// The most micro-batches in an audit that finds nothing.
const MOST_TURNS: u32 = 16;
/// No audit follows the one before the last step, so that may take this long, however short the run.
const LAST_AUDIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Audits {
    due: bool,
    /// When the last one ended, and after which step if it stopped the run.
    last: Duration,
    step: Option<u64>,
    /// What a turn takes if the run stops for it.
    turn_cost: Duration,
    /// The time of training that the next audit waits to be earned back, and any delay since then.
    price: Duration,
    delay: Duration,
    rota: Option<Rota>,
    /// What the latest steps have taken that had no shift beside them.
    step_times: VecDeque<Duration>,
    /// The number of audits that must stop the run before there is a rota again.
    rest: u32,
    next_index: u32,
    /// How far the head is vouched for, if an audit has followed its commit.
    trust: Option<Trust>,
    /// For each device, the step after which it began to work, and the trust when it last passed.
    devices: BTreeMap<String, (u64, Trust)>,
    /// The trust in the history that this scheduler has inherited, and the time until which a
    /// worker that registers is taken to have worked on that.
    inherited: Option<(Trust, Duration)>,
    /// An audit that waits until that time for a third opinion.
    dispute: Option<(Box<Audit>, Duration)>,
    /// Why the workload cannot be audited, once that is known.
    hindrance: Option<&'static str>,
    /// Why the user was last told that there are no audits.
    told: Option<&'static str>,
}

const IMPURE: &str =
    "the workload is impure: it gives other bits for the same micro-batch on every worker";

impl Audits {
    /// That of the next commit's head.
    pub(super) fn trust(&self, history: &History) -> Trust {
        self.trust.unwrap_or(history.head().trust)
    }

    pub(super) fn found_impurity(&self) -> bool {
        self.hindrance == Some(IMPURE)
    }

    /// Whether a worker that registers now is likely to have been part of an earlier launch.
    pub(super) fn expects_returners(&self, now: Duration) -> bool {
        self.inherited.is_some_and(|(_, until)| now < until)
    }

    pub(super) fn is_disputed(&self) -> bool {
        self.dispute.is_some()
    }

    pub(super) fn adopt(&mut self, history: &History, now: Duration) {
        (self.due, self.step, self.trust, self.dispute, self.last) = (false, None, None, None, now);
        self.rota = None;
        // What was vouched for in a history that is lost may be made anew, by anyone.
        self.devices.retain(|_, (since, _)| *since < history.step());
        let head = history.head().trust;
        let patience =
            if history.step() > 0 { history.config().join_timeout } else { Duration::ZERO };
        let (inherited, _) = self.inherited.get_or_insert((head, now + patience));
        *inherited = if inherited.last > head.last { head } else { *inherited };
        self.devices.values_mut().filter(|it| it.1.last > head.last).for_each(|it| it.1 = head);
    }

    pub(super) fn after_commit(&mut self, history: &History, now: Duration) {
        let usual = Interval::Time(PERIOD.max(self.price * SPACING));
        self.due |=
            history.config().audit_every.unwrap_or(usual).is_due(&history.head(), now - self.last);
        self.trust = None;
        self.rota.iter_mut().for_each(Rota::drop_shift);
    }

    fn note_end(&mut self, audit: &Audit, now: Duration) {
        (self.due, self.last, self.price) = (false, now, std::mem::take(&mut self.delay));
        if audit.mismatch.is_none() {
            self.next_index = audit.index;
        }
    }
}

impl Run {
    /// The workers that an audit would have: those that can be compared with another.
    fn auditees(&self) -> Vec<WorkerId> {
        let is_free = |member: &&Member| member.is_prompt() && !member.leaving;
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for member in self.cluster.members.iter().filter(is_free) {
            kinds.entry(&member.kind).or_default().push(member.id());
        }
        kinds.into_values().filter(|alike| alike.len() > 1).flatten().collect()
    }

    fn why_unaudited(&self) -> Option<&'static str> {
        match () {
            () if !self.config().audits => Some("--audits is false"),
            () if !self.equal_replicas => Some("only --mode sync has equal replicas"),
            () => self.audits.hindrance,
        }
    }

    /// Whether the run should stop for an audit before the next step, which may be the `last`.
    pub(super) fn wants_audit(&self, last: u64) -> bool {
        let (step, members) = (self.history.step(), &self.cluster.members);
        if step >= last || !self.history.trains_next() || self.why_unaudited().is_some() {
            return false;
        }
        // Time in which the run could not train is free.
        let waits = self.lacks_workers() || self.saves.holds_up(&self.history);
        let needs_a_stop = self.audits.due && self.spares_for_a_rota().is_none();
        let is_due = self.audits.step != Some(step)
            && (needs_a_stop || self.history.trains_only_once_more(last) || waits);
        let is_wanted = |&worker: &WorkerId| is_due || !members[worker].is_audited;
        (is_due || members.iter().any(|it| !it.is_audited)) && self.auditees().iter().any(is_wanted)
    }

    pub(super) fn start_audit(&mut self, last: u64) -> Phase {
        let time = ((self.now() - self.audits.last) / SPACING).saturating_sub(self.checks.cost());
        let budget = match self.history.trains_only_once_more(last) {
            true => {
                (self.history.step().clamp(1, Trust::DEPTH.into()) as u32, time.max(LAST_AUDIT))
            }
            false => (MOST_TURNS, time),
        };
        let (mut audit, mut workers) = (Audit::new(self, budget), self.auditees());
        let is_trial = self.audits.has_suspicion();
        if let Some(Rota { audit: mut shift, .. }) = self.audits.rota.take().filter(|_| is_trial) {
            shift.workers.retain(|&worker, _| shift.votes.iter().any(|it| it.worker == worker));
            (audit.workers, audit.votes, audit.index) = (shift.workers, shift.votes, shift.index);
            audit.note_mismatch(self);
            workers = self.cluster.members.ids(Member::is_prompt);
        }
        audit.go_on_with(self, &workers);
        Phase::Auditing(Box::new(audit))
    }

    /// Before a step: says so if the run has no audits, unless that was the last thing said.
    pub(super) fn note_lack_of_audits(&mut self) {
        let replicas = self.cluster.members.iter().filter(|member| !member.leaving);
        let is_alone = replicas.map(|member| &member.kind).all({
            let mut kinds = BTreeSet::new();
            move |kind| kinds.insert(kind)
        });
        let alone = is_alone.then_some("no two workers have the same kind of device");
        let reason = self.why_unaudited().or(alone);
        if let Some(reason) = reason.filter(|_| self.audits.told != reason) {
            self.audits.told = Some(reason);
            self.cluster.emit(Event::Unaudited { reason: reason.into() });
        }
    }

    /// Why the device of `new` is kept out of the run, if it is.
    pub(super) fn objection_to_device(&self, new: &Registration) -> Option<String> {
        // A GPU that has a serial number is the same under any host's name.
        let serial = new.probe.as_ref().and_then(|probe| probe.serial.as_deref());
        let is_it = |it: &&str| *it == new.device || serial.is_some_and(|own| it.starts_with(own));
        let device = self.history.patches().evicted().find(is_it)?;
        Some(format!(
            "{device} has computed wrong numbers. Once it is mended, resume with --allow-change {EVICTED}"
        ))
    }

    /// The `audit` began after `step`.
    fn note_passed(&mut self, audit: &Audit, step: u64) {
        let before = self.audits.trust(&self.history);
        let trust = before.after(step, audit.passed.values().map(|it| it.0).min().unwrap_or(0));
        for (&worker, &(_, by)) in &audit.passed {
            self.cluster.emit(Event::Audited { step: step + 1, worker, by });
            let (device, has_worked) = audit.workers[&worker].clone();
            self.audits
                .devices
                .entry(device)
                .or_insert((if has_worked { 0 } else { step }, trust))
                .1 = trust;
            self.audits.told = None;
        }
        // The checkpoints that are kept must do for a worker that has missed this audit, too.
        let mut others =
            self.cluster.members.iter().filter(|it| !audit.passed.contains_key(&it.id()));
        if !audit.passed.is_empty() && !others.any(|it| it.is_audited && it.updates > 0) {
            self.audits.trust = Some(trust);
        }
    }
}
