//! Getting a run that has no known replica back to training, from a survivor or a checkpoint.

use flockstep_core::message::control::Order;
use flockstep_core::{Event, Head, WorkerId};

use super::phase::Phase;
use super::rendezvous::{Decision, Rendezvous};
use super::replica::{Member, Standing};
use super::shares::Restore;
use super::{Machine, links};
use crate::cluster::OrderId;

impl Machine {
    /// All who held some part of the state are lost, so the run starts over from what the members and the store hold.
    pub(super) fn start_over(&mut self) -> Phase {
        let head = self.run.history.head();
        // After a broken transfer, only the worker knows which state it has.
        for worker in self.run.cluster.members.ids(|member| member.history(head).is_none()) {
            self.remove(worker, "it must register again, as its donors are gone".into());
        }
        let holders = self.run.cluster.members.ids(Member::has_state);
        holders.into_iter().for_each(|it| self.set_aside(it, Standing::Stale { head: Some(head) }));
        Phase::Rendezvous(Rendezvous::after_loss(Some(head)))
    }

    pub(super) fn review_rendezvous(&mut self) -> Option<Phase> {
        let (Phase::Rendezvous(rendezvous), run) = (&mut self.phase, &mut self.run) else {
            return None;
        };
        // Its writers are gone, so it is being committed. Then it is the checkpoint to go back to.
        if run.saves.is_under_way() || run.setting_aside.is_some() {
            return None;
        }
        run.saves.disappoint_waiters(&mut run.cluster, "every worker that held the state was lost");
        match rendezvous.decide(run) {
            Decision::Wait => None,
            Decision::AskForWorkers => {
                run.wait_for_workers();
                None
            }
            Decision::Adopt(head) => Some(self.adopt(head)),
            Decision::Restore if run.config().is_sharded() => {
                // After a divergence the members have no state, and the user has been told why.
                let has_some = run.cluster.members.iter().any(|member| !member.held.is_empty());
                let lost = rendezvous.lost().filter(|&step| step > 0 && has_some);
                let next = self.restore_shares(u64::MAX)?;
                if let Some(step) = lost {
                    let reason = "every holder of some of its state is gone".into();
                    self.run.cluster.emit(Event::WentBack { step, reason });
                }
                Some(next)
            }
            Decision::Restore => self.order_restore().or_else(|| {
                // All the members are leaving, so the run decides again without them.
                self.release_all_leavers();
                self.review_rendezvous()
            }),
            Decision::Stop => Some(Phase::Ended(run.stop())),
        }
    }

    fn order_restore(&mut self) -> Option<Phase> {
        let cluster = &mut self.run.cluster;
        let staying = cluster.members.iter().filter(|member| !member.leaving);
        let reader = staying.max_by_key(|member| (member.progress.idle, member.has_run_dir))?.id();
        links::readmit(cluster, reader);
        cluster.members[reader].standing = Standing::Stale { head: None };
        Some(Phase::Restoring(cluster.order(reader, Order::Restore)))
    }

    /// Returns `None` if the run must wait for more workers.
    fn restore_shares(&mut self, latest: u64) -> Option<Phase> {
        let is_hopeless =
            matches!(&self.phase, Phase::Rendezvous(it) if it.is_full_launch(&self.run));
        match Restore::start(&mut self.run, latest) {
            Some(Ok(restore)) => return Some(Phase::RestoringShares(restore)),
            Some(Err(shortage)) if is_hopeless => {
                self.run.shutdown.refuse(&format!("--shard optimizer needs {shortage}"));
                return Some(Phase::Ended(self.run.stop()));
            }
            Some(Err(shortage)) => self.run.wait_for(shortage),
            None => {}
        }
        self.release_all_leavers();
        None
    }

    pub(super) fn review_shares_restored(&mut self) -> Option<Phase> {
        let Phase::RestoringShares(restore) = &self.phase else { return None };
        let (heads, mut skipped) = (restore.heads()?.clone(), restore.skipped.clone());
        let again = || Phase::Rendezvous(Rendezvous::after_loss(None));
        let Some(&oldest) = heads.values().min_by_key(|head| head.step) else {
            return Some(again());
        };
        if heads.values().all(|head| head.same_history(&oldest)) {
            return Some(self.adopt_restored(
                heads.into_keys(),
                oldest,
                skipped.into_iter().collect(),
            ));
        }
        let mut next = self.restore_shares(oldest.step).unwrap_or_else(again);
        if let Phase::RestoringShares(restore) = &mut next {
            restore.skipped.append(&mut skipped);
        }
        Some(next)
    }

    /// Takes the head that a worker has restored, with the reasons why it skipped newer checkpoints.
    pub(super) fn restored(
        &mut self,
        from: OrderId,
        result: Result<(Head, Vec<String>), String>,
    ) -> bool {
        let is_awaited = match &self.phase {
            Phase::Restoring(order) => *order == from,
            Phase::RestoringShares(restore) => restore.awaits(from),
            _ => false,
        };
        match (result, &mut self.phase, self.run.saves.latest()) {
            _ if !is_awaited => return false,
            (Err(cause), ..) => self.phase = Phase::Ended(self.run.fail(cause)),
            (Ok((head, _)), _, Some(step)) if head.step == 0 => {
                let worker = from.worker;
                let cause =
                    format!("{worker} finds no checkpoint, but there was one of step {step}");
                self.phase = Phase::Ended(self.run.fail(cause));
            }
            (Ok((head, skipped)), Phase::RestoringShares(restore), _) => {
                restore.restored(from.worker, head);
                restore.skipped.extend(skipped);
            }
            (Ok((head, skipped)), ..) => {
                self.phase = self.adopt_restored([from.worker], head, skipped)
            }
        }
        true
    }

    fn adopt_restored(
        &mut self,
        readers: impl IntoIterator<Item = WorkerId>,
        head: Head,
        skipped: Vec<String>,
    ) -> Phase {
        let run = &mut self.run;
        if head.step > 0 {
            run.saves.note_restored(head.step);
            run.cluster.emit(Event::CheckpointRestored { step: head.step, skipped });
        }
        for reader in readers {
            let reader = &mut run.cluster.members[reader];
            reader.standing = Standing::Stale { head: Some(head) };
            reader.progress.applied = head.step;
        }
        self.adopt(head)
    }

    /// Makes `head` the run's history. Its holders are checked, and all others healed from them.
    fn adopt(&mut self, head: Head) -> Phase {
        let (old, run) = (self.run.history.head(), &mut self.run);
        let holds =
            |member: &Member| member.history(old).is_some_and(|its| its.same_history(&head));
        for worker in run.cluster.members.ids(holds) {
            links::readmit(&mut run.cluster, worker);
            run.cluster.members[worker].standing = Standing::Unchecked;
        }
        // Those who are here at a resume are likely to be those who worked before it.
        if head.term < run.cluster.term() && head.step > 0 {
            run.cluster.members.iter_mut().for_each(|member| member.is_returning = true);
        }
        run.adopt(head);
        self.strategy.adopted(run);
        let total_steps = self.strategy.total_steps(run);
        run.cluster.emit(Event::TrainingStarted { step: head.step, total_steps });
        Phase::Boundary
    }
}
