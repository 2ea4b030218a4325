//! The step that replaces the workload, after a patch has asked for another. It trains on nothing.

use flockstep_core::message::control::Commit;
use flockstep_core::patch::WORKLOAD;
use flockstep_core::workload::Measure;
use flockstep_core::{Event, Position};

use super::Run;

pub(super) fn commit(run: &mut Run) {
    run.send_commits();
    // The new workload's data is read from its start.
    let mut head = run.next_head(Position::START, None);
    head.loss = None;
    run.commit(head, |_| false);
    run.announce_commit(0, 0, &Measure::default());
    let (step, total_steps) = (head.step, run.history.steps_by_data());
    let workload = run.history.patches().in_force(step).settings.remove(WORKLOAD);
    run.cluster.emit(Event::WorkloadSwitched { step, workload: workload.unwrap_or_default() });
    run.cluster.emit(Event::TrainingStarted { step, total_steps });
    run.publish(Commit::new(head), run.now(), |_| false);
    // The check waits for every worker to build the new workload, and shows that they agree.
    run.checks.want();
}
