//! Getting a run that has no known replica back to training, from a survivor or a checkpoint.

use flockstep_core::message::control::Order;
use flockstep_core::{Event, Head};

use super::phase::Phase;
use super::rendezvous::{Decision, Rendezvous};
use super::replica::{Member, Standing};
use super::{Machine, links};
use crate::cluster::OrderId;

impl Machine {
    /// Every follower is lost, so the run starts over from what the members and the store hold.
    pub(super) fn start_over(&mut self) -> Phase {
        let head = self.run.history.head();
        // After a broken transfer, only the worker knows which state it has.
        for worker in self.run.cluster.members.ids(|member| member.history(head).is_none()) {
            self.remove(worker, "it must register again, as its donors are gone".into());
        }
        Phase::Rendezvous(Rendezvous::after_loss(Some(head)))
    }

    pub(super) fn review_rendezvous(&mut self) -> Option<Phase> {
        let (Phase::Rendezvous(rendezvous), run) = (&mut self.phase, &mut self.run) else {
            return None;
        };
        // Its writers are gone, so it is being committed. Then it is the checkpoint to go back to.
        if run.saves.is_under_way() {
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

    /// Takes the head that a worker has restored, with the reasons why it skipped newer checkpoints.
    pub(super) fn restored(
        &mut self,
        from: OrderId,
        result: Result<(Head, Vec<String>), String>,
    ) -> bool {
        if !matches!(self.phase, Phase::Restoring(order) if order == from) {
            return false;
        }
        let run = &mut self.run;
        self.phase = match (result, run.saves.latest()) {
            (Err(cause), _) => Phase::Ended(run.fail(cause)),
            (Ok((head, _)), Some(step)) if head.step == 0 => Phase::Ended(run.fail(format!(
                "{} finds no checkpoint, but there was one of step {step}",
                from.worker
            ))),
            (Ok((head, skipped)), _) => {
                if head.step > 0 {
                    run.saves.note_restored(head.step);
                    run.cluster.emit(Event::CheckpointRestored { step: head.step, skipped });
                }
                let reader = &mut run.cluster.members[from.worker];
                reader.standing = Standing::Stale { head: Some(head) };
                reader.progress.applied = head.step;
                self.adopt(head)
            }
        };
        true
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
        run.adopt(head);
        self.strategy.adopted(run);
        let total_steps = self.strategy.total_steps(run);
        run.cluster.emit(Event::TrainingStarted { step: head.step, total_steps });
        Phase::Boundary
    }
}
