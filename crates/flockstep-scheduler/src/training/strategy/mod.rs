//! The ways to make a commit. `--mode` picks one here, and no other part of the scheduler asks.
//!
//! - `sync`: all workers compute one gradient together, and each commit is one optimizer step.
//! - `windows`: each worker trains alone for a while, and each commit merges what they changed.

mod sync;
mod windows;

use std::fmt::Debug;
use std::time::Duration;

use flockstep_core::config::Mode;
use flockstep_core::message::admin::Status;
use flockstep_core::message::group::News;
use flockstep_core::tree::Node;
use flockstep_core::window::WindowReport;
use flockstep_core::{Tally, WorkerId};

use super::attempt::Attempt;
use super::phase::Phase;
use super::run::Run;
use crate::cluster::OrderId;

pub(super) fn for_mode(mode: Mode) -> Box<dyn Strategy> {
    match mode {
        Mode::Sync => Box::<sync::Synchronous>::default(),
        Mode::Local | Mode::Diloco | Mode::Async | Mode::Gossip => {
            Box::<windows::Windows>::default()
        }
    }
}

/// A method that returns `Option<Phase>` returns `None` to stay in the phase. One that takes a
/// worker's answer says whether the run may be able to move on.
pub(super) trait Strategy: Debug + Send {
    /// Whether all current workers hold the same optimizer state, as well as the same model.
    fn has_equal_replicas(&self) -> bool;

    fn can_switch_workload(&self) -> bool;

    /// The step at which the run will end, if the workers stay as they are.
    fn total_steps(&self, run: &Run) -> u64;

    /// Starts work on the next commit. It is called at a boundary at which nothing else is due.
    fn start(&mut self, run: &mut Run) -> Option<Phase>;

    /// Looks at the attempt in flight after something has changed.
    fn review(&mut self, run: &mut Run, attempt: &mut Attempt) -> Option<Phase>;

    /// Commits an attempt whose update every follower holds.
    fn commit(&mut self, run: &mut Run, attempt: &Attempt) -> Phase;

    /// Takes back what it has asked of a worker that is no longer current.
    fn set_aside(&mut self, run: &mut Run, worker: WorkerId);

    // The next five are for a strategy whose workers compute within an attempt.

    fn computed(
        &mut self,
        _run: &mut Run,
        _attempt: &Attempt,
        _worker: WorkerId,
        _node: Node,
        _tally: Tally,
        _pace: Duration,
    ) -> bool {
        false
    }

    fn published(&mut self, _run: &mut Run, _worker: WorkerId, _notes: String) {}

    fn group_news(&mut self, _run: &mut Run, _from: OrderId, _news: News) -> bool {
        false
    }

    /// The workers that have yet to compute their part of the attempt.
    fn computing(&self) -> Vec<WorkerId> {
        Vec::new()
    }

    /// When the attempt needs a review, though nothing has changed.
    fn attempt_deadline(&self, _run: &Run) -> Option<Duration> {
        None
    }

    // The rest are for a strategy whose workers train through all phases.

    fn trained(&mut self, _run: &mut Run, _from: OrderId, _report: WindowReport) -> bool {
        false
    }

    fn mixed(&mut self, _from: OrderId) -> bool {
        false
    }

    /// The workers that have yet to finish a lease, or `None` if there are no leases.
    fn training_at_boundary(&self) -> Option<Vec<WorkerId>> {
        None
    }

    /// When the boundary needs a review, though nothing has changed.
    fn boundary_deadline(&self, _now: Duration) -> Option<Duration> {
        None
    }

    /// Tells the workers of any change to their leases.
    fn send_leases(&mut self, _run: &mut Run) {}

    /// Takes the work from workers whose compute is stuck, and says whether there were any.
    fn relieve_stuck_workers(&mut self, _run: &mut Run) -> bool {
        false
    }

    /// Whether the workers must first average their models, at a barrier. That can be so if the
    /// head's state is `wanted`, as it is for a save or an evaluation.
    fn needs_barrier(&mut self, _run: &Run, _wanted: bool) -> bool {
        false
    }

    fn work_towards_barrier(&mut self, _run: &mut Run) -> Option<Phase> {
        None
    }

    /// The run goes on from a head that this strategy did not commit.
    fn adopted(&mut self, _run: &Run) {}

    /// A worker is no longer a member.
    fn forget(&mut self, _worker: WorkerId) {}

    fn describe(&self, _status: &mut Status) {}
}
