//! Going back for good, as a user or an audit asks: the steps after some point are abandoned.
//!
//! That is first recorded as a patch, so no scheduler will follow a worker that has those steps.
//! Then the store sets their checkpoints aside, and the run starts again from what is left.

use flockstep_core::message::checkpoint::{CheckpointError, Destination};
use flockstep_core::message::control::Order;
use flockstep_core::rewind::{Rewind, SetAside};
use flockstep_core::{Event, Port, Round};

use super::Machine;
use super::phase::Phase;
use super::rendezvous::Rendezvous;
use super::replica::Standing;
use super::run::Run;
use crate::io::{Action, StoreRequest};

type Reply = Port<Result<SetAside, String>>;

/// The request that the store has yet to answer. Until then the run adopts no history.
#[derive(Debug)]
pub(super) struct SettingAside {
    id: Round,
    /// The user who has asked, with the step that the run had reached.
    user: Option<(Reply, Rewind, u64)>,
}

impl Run {
    /// Any scheduler of a run that has gone back starts with this, as the last may have died before.
    pub(super) fn set_checkpoints_aside(&mut self, user: Option<(Reply, Rewind, u64)>) {
        let (id, patches) = (self.cluster.next_round(), self.history.patches().clone());
        self.cluster.act(Action::Store(Destination::Store, StoreRequest::SetAside { id, patches }));
        self.setting_aside = Some(SettingAside { id, user });
    }
}

impl Machine {
    /// Takes a user's request, and says whether the run goes back.
    pub(super) fn rewind(&mut self, rewind: Rewind, reply: Reply) -> bool {
        let run = &mut self.run;
        let is_between = matches!(
            self.phase,
            Phase::Rendezvous(_) | Phase::Restoring(_) | Phase::RestoringShares(_)
        );
        let is_ending = matches!(self.phase, Phase::Finishing(_)) || self.phase.has_ended();
        let verdict = match () {
            () if !run.equal_replicas => Err("only a run under --mode sync can be rewound".into()),
            () if is_between || is_ending || run.shutdown.is_draining() => {
                Err("the run is starting or ending; try again".into())
            }
            () => rewind
                .check(run.history.step(), self.strategy.total_steps(run))
                .and_then(|()| run.history.has_room_for_a_patch()),
        };
        match verdict {
            Ok(()) => self.phase = self.go_back(rewind, Some(reply)),
            Err(reason) => run.cluster.reply(reply, Err(reason)),
        }
        self.run.setting_aside.is_some()
    }

    pub(super) fn go_back(&mut self, rewind: Rewind, user: Option<Reply>) -> Phase {
        let (from, run) = (self.run.history.step(), &mut self.run);
        let patch = rewind.patch(run.cluster.next_round());
        run.record(patch);
        run.saves.go_back(&mut run.cluster);
        self.discard_states();
        self.run.history.forget_steps();
        self.run.set_checkpoints_aside(user.map(|reply| (reply, rewind, from)));
        Phase::Rendezvous(Rendezvous::after_loss(None))
    }

    /// Has every worker give up its state.
    pub(super) fn discard_states(&mut self) {
        for worker in self.run.cluster.members.ids(|_| true) {
            self.run.cluster.order(worker, Order::Discard);
            self.set_aside(worker, Standing::Stale { head: None });
            self.run.cluster.members[worker].held.clear();
        }
    }

    pub(super) fn checkpoints_set_aside(
        &mut self,
        id: Round,
        result: Result<SetAside, CheckpointError>,
    ) {
        let run = &mut self.run;
        let Some(SettingAside { user, .. }) = run.setting_aside.take_if(|it| it.id == id) else {
            return;
        };
        let result =
            result.map_err(|error| format!("abandoned checkpoints cannot be set aside: {error}"));
        match &result {
            Ok(done) => run.saves.go_back_to(done.latest),
            Err(_) if self.phase.has_ended() => {}
            Err(cause) => self.phase = Phase::Ended(run.fail(cause.clone())),
        }
        if let Some((reply, Rewind { to, skip }, from)) = user {
            let kept = result.as_ref().map(|done| done.kept.clone()).unwrap_or_default();
            run.cluster.emit(Event::Rewound { from, to, skip: skip.map(|it| (it.0, it.1)), kept });
            run.cluster.reply(reply, result);
        }
    }
}
