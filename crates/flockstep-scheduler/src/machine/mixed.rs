//! Devices of several kinds, whose updates differ in their last bits.
//!
//! # Invariants
//!
//! 1. Current members of one kind have the same bits. A difference among them is a divergence.
//! 2. At each check the largest group of equal replicas leads, and the run stands still while the
//!    others load its state and are checked again. So what is saved, evaluated or left at the end
//!    is one state.
//! 3. A member keeps its own state until it has the leader's, in case the leaders die.

use std::collections::BTreeMap;

use flockstep_core::{Digest, Event, WorkerId};

use super::Machine;
use super::member::{Member, Standing};
use crate::vote::{self, Verdict};

impl Machine {
    /// Whether replicas may differ with nobody at fault. Once so, it stays so: a member may hold
    /// the bits of a kind that has left. With windows, a check covers only our own arithmetic.
    pub(super) fn is_mixed(&self) -> bool {
        self.kinds.len() > 1 && !self.has_windows()
    }

    pub(super) fn note_kind_of(&mut self, worker: WorkerId) {
        let kind = &self.members[worker].kind;
        if self.kinds.len() < 2 && !self.kinds.contains(kind) {
            self.kinds.push(kind.clone());
            if self.is_mixed() {
                self.emit(Event::MixedDevices { kinds: self.kinds.clone() });
            }
        }
    }

    /// Of the members whose digest is not the `run`'s, those that are at fault, each with the
    /// verdict that it goes against.
    pub(super) fn diverged(
        &self,
        digests: &BTreeMap<WorkerId, Digest>,
        run: Verdict,
    ) -> BTreeMap<WorkerId, Verdict> {
        let others = digests.iter().filter(|(_, digest)| **digest != run.digest);
        let judge = |(&worker, &digest): (&WorkerId, &Digest)| {
            let member = &self.members[worker];
            if !self.is_mixed() {
                return Some((worker, run));
            }
            let votes = digests.iter().map(|(&worker, &digest)| (&self.members[worker], digest));
            let alike = votes.filter(|(other, _)| other.is_current() && other.kind == member.kind);
            let alike = Vec::from_iter(alike.map(|(other, digest)| (other.rank, digest)));
            let verdict = vote::count(alike.iter().copied(), alike.len())?;
            (member.is_current() && verdict.digest != digest).then_some((worker, verdict))
        };
        others.filter_map(judge).collect()
    }

    /// Has `worker` load the leading state.
    pub(super) fn align(&mut self, worker: WorkerId) {
        self.members[worker].aligning = true;
        self.heal_failed(worker, "it does not have the leading state after loading it");
    }

    /// Whether the run must wait for a member to load the leading state. It goes on without one
    /// that is cut off or stuck, which is then healed as any other is.
    pub(super) fn awaits_alignment(&self) -> bool {
        let on_its_way = |member: &Member| {
            member.aligning
                && !member.late
                && !matches!(member.standing, Standing::Cut { .. })
                && !member.is_stuck(self.config.heartbeat_timeout, self.now)
        };
        self.members.iter().any(on_its_way)
    }

    /// Those of `donors` that can each give a part of one state.
    pub(super) fn of_one_kind(&self, mut donors: Vec<WorkerId>) -> Vec<WorkerId> {
        if let Some(&senior) = donors.first() {
            donors.retain(|&donor| self.members[donor].kind == self.members[senior].kind);
        }
        donors
    }
}
