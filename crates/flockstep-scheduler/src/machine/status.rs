//! Users' requests, and the run as `status` shows it.

use flockstep_core::Port;
use flockstep_core::message::admin::{Request, Status};

use super::{Action, Machine, Phase};

impl Machine {
    pub(super) fn serve(&mut self, request: Request) {
        match request {
            Request::Status(reply) => self.reply(reply, self.status()),
            Request::Save(reply) => self.request_save(reply),
            Request::Patch { settings, after, reply } => self.request_patch(settings, after, reply),
            other => tracing::warn!(?other, "the scheduler ignores a request"),
        }
    }

    pub(super) fn reply<T: Send + 'static>(&mut self, port: Port<T>, answer: T) {
        self.actions.push(Action::reply(port, answer));
    }

    fn status(&self) -> Status {
        let mut status = Status::default();
        status.state = match (&self.phase, &self.waiting_for) {
            (Phase::Boundary | Phase::Gathering(_), Some(reason)) => {
                format!("waiting for {reason}")
            }
            (Phase::Gathering(_), None) => "starting".into(),
            (Phase::Restoring(_), _) => "restoring".into(),
            (Phase::Checking(_), _) => "checking replicas".into(),
            (Phase::Evaluating(_), _) => "evaluating".into(),
            (Phase::Stepping(_), _) => "training".into(),
            (Phase::Boundary, None) if !self.windows.leases.is_empty() => "training".into(),
            (Phase::Boundary, None) => "saving".into(),
            (Phase::Finishing(_), _) => "finishing".into(),
            (Phase::Ended(_) | Phase::Stopped, _) => "ended".into(),
        };
        if let Some((who, why)) = self.stalled() {
            status.state = format!("waiting for {who} {why}");
        }
        status.term = self.round.term;
        status.step = self.head.step;
        status.total_steps = self.model.as_ref().map(|_| self.total_steps());
        status.epoch = self.head.position.epoch;
        status.loss = self.head.loss;
        status.aggregations = self.windows.aggregations;
        status.dropped_updates = self.windows.dropped.clone();
        status.workers = self.members.iter().map(|member| member.status(self.now)).collect();
        status.checkpoint = self.saves.latest.filter(|&step| step > 0);
        status.save = self.saves.status(self.config.store_location());
        status.patches = self.patches.clone();
        status
    }
}
