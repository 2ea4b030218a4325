use super::*;

/// A policy under a clock that only the test moves. Actions are spelled as text.
struct Script {
    restarts: Restarts,
    now: Instant,
}

impl Script {
    fn new(workers: u32, min_workers: u32, max_restarts: u32) -> Self {
        let mut config = Config::default();
        (config.workers, config.min_workers, config.max_restarts) =
            (workers, min_workers, max_restarts);
        let mut script = Self { restarts: Restarts::new(&config), now: Instant::now() };
        assert_eq!(script.actions(), Vec::from_iter((0..workers).map(|id| format!("start {id}"))));
        script
    }

    fn actions(&mut self) -> Vec<String> {
        let spell = |action| match action {
            Action::Start(id) => format!("start {}", id.0),
            Action::Warn(_) => "warn".into(),
            Action::Drain => "drain".into(),
            Action::Fail(cause) => cause.to_string(),
        };
        std::iter::from_fn(|| self.restarts.poll(self.now)).map(spell).collect()
    }

    fn exit(&mut self, id: u32, exit: Exit) -> Vec<String> {
        self.restarts.worker_exited(WorkerId(id), exit, self.now);
        self.actions()
    }

    /// Kills a worker that has taken part in a step, though not in a new one.
    fn kill(&mut self, id: u32) -> Vec<String> {
        self.ready(id);
        self.commit(0);
        self.exit(id, Exit::Killed("boom".into()))
    }

    fn ready(&mut self, id: u32) {
        self.restarts.observe(&Event::WorkerReady { worker: WorkerId(id), step: 0 });
    }

    fn commit(&mut self, step: u64) {
        let (epoch, count, samples, workers, metrics) = Default::default();
        let event =
            Event::StepCommitted { step, epoch, loss: None, count, samples, workers, metrics };
        self.restarts.observe(&event);
    }
}

fn spent(id: u32, most: u32) -> String {
    format!("worker {id} failed, with no restart left (--max-restarts {most}): boom")
}

#[test]
fn a_dead_worker_is_replaced_at_once_under_a_new_id_until_its_restarts_are_spent() {
    let mut script = Script::new(1, 1, 2);
    assert_eq!(script.kill(0), ["start 1"]);
    assert_eq!(script.kill(1), ["start 2"]);
    assert_eq!(script.kill(2), [spent(2, 2)]);
}

#[test]
fn only_a_commit_beyond_the_highest_step_ends_a_budget() {
    let mut script = Script::new(1, 1, 1);
    script.kill(0);
    script.commit(5);
    assert_eq!(script.kill(1), ["start 2"]);
    (3..=5).for_each(|step| script.commit(step));
    assert_eq!(script.kill(2), [spent(2, 1)]);
}

#[test]
fn steps_that_follow_a_rewind_are_progress() {
    let mut script = Script::new(1, 1, 1);
    script.commit(50);
    script.kill(0);
    script.restarts.observe(&Event::Rewound { from: 50, to: 10, skip: None, kept: Vec::new() });
    script.commit(11);
    assert_eq!(script.kill(1), ["start 2"]);
}

#[test]
fn each_seat_and_the_scheduler_count_for_themselves() {
    let mut script = Script::new(2, 1, 1);
    assert_eq!([script.kill(0), script.kill(1)], [["start 2"], ["start 3"]]);
    assert!(script.restarts.scheduler_exited("boom").is_ok());
    assert_eq!(script.kill(2), ["warn", "warn"]);
    assert_eq!(script.restarts.expected_workers(), 1);
    assert!(script.restarts.scheduler_exited("boom").is_err());
    script.commit(1);
    assert!(script.restarts.scheduler_exited("boom").is_ok());
}

#[test]
fn a_drained_worker_is_not_replaced_and_the_last_one_drains_the_run() {
    let mut script = Script::new(2, 2, 3);
    assert!(script.exit(0, Exit::Drained).is_empty());
    assert_eq!(script.exit(1, Exit::Drained), ["drain"]);
}

#[test]
fn a_refused_worker_is_not_tried_again() {
    let mut script = Script::new(1, 1, 3);
    assert_eq!(script.exit(0, Exit::Refused("no".into())), ["worker 0 was refused: no"]);
}

#[test]
fn the_run_does_not_wait_for_a_worker_that_was_given_up() {
    assert_eq!(Script::new(2, 2, 0).kill(0), [spent(0, 0)]);
}

#[test]
fn an_outside_worker_keeps_the_run_going_until_it_leaves() {
    let (mut script, worker) = (Script::new(1, 1, 0), WorkerId(FIRST_OUTSIDE_ID));
    script.restarts.observe(&Event::WorkerJoined { worker, pid: 1, rank: 1 });
    assert_eq!(script.kill(0), ["warn"]);
    script.restarts.observe(&Event::WorkerLeft { worker, reason: String::new() });
    assert_eq!(script.actions(), [spent(0, 0)]);
}

#[test]
fn nothing_is_replaced_or_missed_once_the_run_ends() {
    let mut script = Script::new(1, 1, 3);
    script.restarts.observe(&Event::RunStopped { step: 0, checkpoint: None });
    assert!(script.kill(0).is_empty());
}

#[test]
fn a_seat_whose_workers_never_see_a_commit_slows_down() {
    let mut script = Script::new(2, 1, 1);
    let (failed, killed) = (Exit::Failed("boom".into()), Exit::Killed("boom".into()));
    assert_eq!(script.exit(1, failed.clone()), ["warn", "start 2"]);
    for (id, exit, pause) in [(2, &failed, 1), (3, &killed, 2), (4, &failed, 4)] {
        let (pause, gets_ready) = (FIRST_PAUSE * pause, id == 4);
        script.commit(id.into());
        if gets_ready {
            script.ready(id);
        }
        assert_eq!(script.exit(id, exit.clone()).len(), usize::from(!gets_ready));
        script.now += pause;
        assert_eq!(script.restarts.deadline(), Some(script.now));
        assert_eq!(script.actions(), [format!("start {}", id + 1)]);
    }
    script.commit(9);
    assert_eq!(script.kill(5), ["start 6"]);
}
