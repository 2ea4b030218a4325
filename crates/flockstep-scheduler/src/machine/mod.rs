//! The scheduler's decisions, with no I/O and no clock: `input, now -> actions`.
//!
//! A run is always in one [`Phase`]. Every other phase ends in [`Phase::Boundary`], between two
//! steps, where `boundary` picks the next. State transfers, saves and windows go on beside the
//! phases.
//!
//! # Invariants
//!
//! - **Fenced.** Every order has a new round, and an answer counts only if it names the round that
//!   is awaited from that worker. So stale and repeated answers do nothing.
//! - **All hold the gradient.** A step is committed only when every follower holds its reduced
//!   gradient, and each of them is sent the commit. So every follower's history is `head`.
//! - **Only checked replicas lead.** Leases, donations and saves go to [`Standing::Current`]
//!   members, and a member is that only if it agreed in the latest check.
//! - **Linear work.** A routine report costs O(log n), and a step O(n log n) in all.

mod admission;
mod boundary;
mod cadence;
mod check;
mod commit;
mod ending;
mod evaluate;
mod gather;
mod gossip;
mod heal;
mod io;
mod links;
mod member;
mod merge;
mod mixed;
mod patch;
mod save;
mod stall;
mod status;
mod step;
mod straggler;
mod windows;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use flockstep_core::message::control::{Answer, Command, Order, Report};
use flockstep_core::patch::Patches;
use flockstep_core::time::AwakeTime;
use flockstep_core::workload::Outline;
use flockstep_core::{Batching, Config, Event, Head, Revision, Round, RunId, SessionId, WorkerId};
pub use io::{Action, Input, Reply, Start, StoreRequest};
use member::{Members, Standing};

/// Far more changes of phase than one input can cause.
const MOST_TURNS: u32 = 10_000;

#[derive(Debug)]
enum Phase {
    /// Nobody is known to hold the latest state. Workers are heard before one history is adopted.
    Gathering(gather::Gathering),
    /// A worker loads the newest checkpoint.
    Restoring(Errand),
    /// Between steps, with nothing under way or with something to wait for.
    Boundary,
    Checking(check::Check),
    Evaluating(evaluate::Evaluation),
    Stepping(step::Attempt),
    /// A worker writes the final model.
    Finishing(Errand),
    /// The workers are dismissed, and have a moment to go.
    Ended(ending::Farewell),
    Stopped,
}

/// An order that one worker has yet to answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Errand {
    worker: WorkerId,
    round: Round,
}

/// What is being trained.
#[derive(Debug)]
struct Model {
    outline: Outline,
    batching: Batching,
}

impl Model {
    fn new(config: &Config, outline: Outline) -> Self {
        Self { batching: Batching::new(config, &outline.train), outline }
    }
}

/// The scheduler's state machine.
#[derive(Debug)]
pub struct Machine {
    /// The settings as launched, and with the patches that hold at `head`.
    launched: Config,
    config: Config,
    run: RunId,
    clock: AwakeTime,
    now: Duration,
    actions: Vec<Action>,
    /// The latest round given out.
    round: Round,
    next_beat: Duration,
    /// Set when something has changed that the phase must look at.
    stirred: bool,

    revision: Option<Revision>,
    /// The first workload, as the first worker described it, and the one at `head` if it is another.
    model: Option<Model>,
    switched: Option<Model>,
    patches: Patches,
    vetting: Option<patch::Vetting>,
    /// The step that the last scheduler had committed.
    inherited: u64,
    members: Members,
    phase: Phase,
    head: Head,
    /// What is known of the state at `head`, and what is owed to it.
    at_head: boundary::AtHead,
    cadence: cadence::Cadence,
    saves: save::Saves,
    windows: windows::Windows,
    gossip: gossip::Gossip,
    /// A save has shown that the replicas differ, and no check has settled it yet.
    replicas_in_doubt: bool,
    /// The first two kinds of device that have joined.
    kinds: Vec<String>,
    /// The links that have failed once, each with the time at which that is forgotten.
    suspect_links: BTreeMap<[WorkerId; 2], Duration>,
    /// How long the latest step took.
    usual_step: Option<Duration>,
    /// What a subtree has cost in the latest steps.
    subtree_costs: VecDeque<Duration>,
    draining: bool,
    /// Why the run fails once it has drained.
    doom: Option<String>,
    /// The furthest step ever committed, and the micro-batch, if any, of each failure since.
    furthest: u64,
    failures: Vec<Option<u64>>,
    /// The latest notices, so that each is given once.
    waiting_for: Option<String>,
    stall: stall::Stall,
    spares: u32,
}

impl Machine {
    /// A scheduler with no members.
    pub fn new(config: &Config, start: Start, now: Duration) -> Self {
        Self {
            phase: Phase::Gathering(gather::Gathering::at_start(&start)),
            launched: config.clone(),
            config: config.clone(),
            run: start.run,
            clock: AwakeTime::new(now, config.heartbeat_interval()),
            now: Duration::ZERO,
            actions: Vec::new(),
            round: Round { term: start.term, attempt: 0, step: 0 },
            next_beat: Duration::ZERO,
            stirred: false,
            revision: start.revision,
            model: None,
            switched: None,
            patches: start.patches,
            vetting: None,
            inherited: start.committed,
            members: Members::default(),
            head: Head::START,
            at_head: boundary::AtHead::default(),
            cadence: cadence::Cadence::default(),
            saves: save::Saves::after(start.checkpoint),
            windows: windows::Windows::default(),
            gossip: gossip::Gossip::default(),
            replicas_in_doubt: false,
            kinds: Vec::new(),
            suspect_links: BTreeMap::new(),
            usual_step: None,
            subtree_costs: VecDeque::new(),
            draining: false,
            furthest: 0,
            doom: None,
            failures: Vec::new(),
            waiting_for: None,
            stall: stall::Stall::default(),
            spares: 0,
        }
    }

    /// Takes one input at the clock reading `now`, and returns what to do.
    pub fn handle(&mut self, input: Input, now: Duration) -> Vec<Action> {
        self.now = self.clock.advance(now);
        match input {
            Input::Report(session, report) => self.report(session, report),
            Input::Closed(session) => {
                if let Some(worker) = self.members.of_session(session) {
                    self.remove(worker, "its connection closed".into());
                }
            }
            Input::Request(request) => self.serve(request),
            Input::Committed(id, result) => self.committed(id, result),
            Input::Drain => (self.draining, self.stirred) = (true, true),
            Input::Tick => self.tick(),
        }
        if self.stirred {
            self.advance();
        }
        std::mem::take(&mut self.actions)
    }

    /// The clock reading by which the machine wants an [`Input::Tick`].
    pub fn deadline(&self) -> Duration {
        let phase = match &self.phase {
            Phase::Gathering(gathering) => gathering.deadline,
            Phase::Checking(check) => check.deadline,
            Phase::Evaluating(evaluation) => evaluation.deadline,
            Phase::Stepping(attempt) => attempt.replan_at.or(attempt.review_at),
            Phase::Ended(farewell) => Some(farewell.deadline),
            Phase::Boundary => {
                let deadlines =
                    [self.windows.deadline, self.gossip.deadline(), self.saves.retry_at()];
                deadlines.into_iter().flatten().filter(|&deadline| deadline > self.now).min()
            }
            _ => None,
        };
        self.clock.reading_at(phase.map_or(self.next_beat, |phase| phase.min(self.next_beat)))
    }

    fn report(&mut self, session: SessionId, report: Report) {
        let Some(worker) = self.members.of_session(session) else {
            if let Report::Register(registration) = report {
                self.register(session, *registration);
            }
            return;
        };
        self.members[worker].heard = self.now;
        match report {
            Report::Heartbeat(progress) => {
                let member = &mut self.members[worker];
                member.note(progress, self.now);
                self.stirred |= matches!(self.phase, Phase::Boundary) || !member.follows();
            }
            Report::Answer { round, answer } => self.answer(Errand { worker, round }, answer),
            Report::Leaving => (self.members[worker].leaving, self.stirred) = (true, true),
            Report::Failed { cause } => self.worker_failed(worker, cause, None),
            Report::ComputeFailed { micro_batch, cause } => {
                self.worker_failed(worker, cause, Some(micro_batch))
            }
            Report::Unable { micro_batch, ending } => self.unable(worker, ending, micro_batch),
            Report::Refused { cause } => self.workload_refused(worker, cause),
            Report::MemoryPeaked(bytes) => self.emit(Event::MemoryPeaked { worker, bytes }),
            _ => {}
        }
    }

    /// Fenced: each of these checks that it awaits `from`.
    fn answer(&mut self, from: Errand, answer: Answer) {
        // These end a job that may be long, and that no step or queue shows.
        if matches!(answer, Answer::Checked(_) | Answer::Evaluated(_) | Answer::Vetted(_)) {
            self.members[from.worker].busy_since = None;
        }
        match answer {
            Answer::Computed { node, tally, pace } => self.computed(from, node, tally, pace),
            Answer::Retracted => self.retracted(from),
            Answer::Trained(report) => self.trained(from, report),
            Answer::Mixed => self.mixed(from),
            Answer::Reduced => self.reduced(from),
            Answer::Unreachable { from: near, peer, cause } => {
                self.unreachable(from, [near, peer], &cause)
            }
            Answer::Checked(digest) => self.checked(from, digest),
            Answer::Evaluated(measure) => self.evaluated(from, measure),
            Answer::Written(result) => self.written(from, result),
            Answer::Vetted(verdict) => self.vetted(from, verdict),
            Answer::Restored { head, skipped } => self.restored(from, Ok((head, skipped))),
            Answer::RestoreFailed { cause } => self.restored(from, Err(cause)),
            Answer::Fetched => self.fetched(from),
            Answer::TransferFailed { cause } => self.transfer_failed(from, &cause),
            Answer::Reached => self.reached(from),
            Answer::Finished(result) => self.finished(from, result),
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.stirred = true;
        if self.now < self.next_beat {
            return;
        }
        self.next_beat = self.now + self.config.heartbeat_interval();
        self.watch_for_stall();
        self.evict_silent();
        self.suspect_links.retain(|_, forgotten| *forgotten > self.now);
        self.beat(self.members.ids(|_| true));
    }

    /// Lets the phase react to what has changed, until it has nothing more to do.
    fn advance(&mut self) {
        let mut turns = 0;
        while std::mem::take(&mut self.stirred) {
            // A scheduler that panics is replaced. One that spins would hang the run.
            turns += 1;
            assert!(turns < MOST_TURNS, "the scheduler goes in circles: {:?}", self.phase);
            self.review_save();
            self.release_leavers();
            self.probe_cut_workers();
            match self.phase {
                Phase::Gathering(_) => self.review_gathering(),
                Phase::Restoring(_) if self.draining => self.stop(),
                Phase::Boundary => self.at_boundary(),
                Phase::Checking(_) => self.review_check(),
                Phase::Evaluating(_) => self.review_evaluation(),
                Phase::Stepping(_) if self.has_windows() => self.review_merge(),
                Phase::Stepping(_) => self.review_attempt(),
                Phase::Ended(_) => self.review_farewell(),
                Phase::Restoring(_) | Phase::Finishing(_) | Phase::Stopped => {}
            }
        }
        self.send_leases();
        self.send_commits();
    }

    /// All hold the gradient, so all get the commit, with or without an order to carry it.
    fn send_commits(&mut self) {
        self.beat(self.members.ids(|member| member.unsent_commit.is_some()));
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.stirred = true;
    }

    fn next_round(&mut self) -> Round {
        self.round =
            Round { term: self.round.term, attempt: self.round.attempt + 1, step: self.head.step };
        self.round
    }

    fn send(&mut self, worker: WorkerId, round: Round, order: Order) {
        let member = &mut self.members[worker];
        let mut command = Command::new(round, order);
        command.commit = member.unsent_commit.take();
        self.actions.push(Action::Send(member.session, Box::new(command)));
    }

    /// Gives one worker an order, in a round of its own.
    fn order(&mut self, worker: WorkerId, order: Order) -> Errand {
        let round = self.next_round();
        self.send(worker, round, order);
        Errand { worker, round }
    }

    fn beat(&mut self, workers: Vec<WorkerId>) {
        for worker in workers {
            self.order(worker, Order::Heartbeat { members: self.members.len() });
        }
    }

    fn emit(&mut self, event: Event) {
        self.actions.push(Action::Emit(event));
    }

    /// Says why the run stands still, unless that was the last thing said.
    fn wait_for(&mut self, reason: String) {
        if self.waiting_for.as_ref() != Some(&reason) {
            self.waiting_for = Some(reason.clone());
            self.emit(Event::Waiting { reason });
        }
    }

    fn model(&self) -> &Model {
        let model = self.switched.as_ref().or(self.model.as_ref());
        model.expect("the first registration sets the model, and no phase starts before")
    }

    fn current_count(&self) -> u32 {
        self.members.iter().filter(|member| member.standing == Standing::Current).count() as u32
    }

    fn record_phase(&self, phase: &'static str, started: Duration) {
        metrics::histogram!("flockstep_scheduler_phase_seconds", "phase" => phase)
            .record(self.now - started);
    }
}
