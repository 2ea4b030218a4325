//! Worker processes: the real machine and executor, a model of the store, and the launcher's part
//! in replacing them.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::{Answer, Command, DeviceMsg, Order};
use flockstep_core::patch::Patches;
use flockstep_core::{Digest, Port, Round, WorkerId};
use flockstep_device::machine::{
    Action, Done, Executor, GroupLink, Identity, Input, Instruction, Machine, Merger,
};

use super::{Happening, RUN, ToWorker, World};
use crate::oracle::{Oracle, Violation};
use crate::resident::Memory;
use crate::workload::{self, Sabotage};

pub(super) struct Worker {
    machine: Machine,
    executor: Executor,
    merger: Merger,
    alarm: Option<Duration>,
    /// The round and the digest of its latest check, until it loads another state.
    checked: Option<(Round, Digest)>,
    /// The latest step that it has applied, or whose state it was told to fetch.
    reached: u64,
    pub(super) frozen_until: Duration,
    pub(super) isolated_until: Duration,
    pub(super) slowness: u32,
    /// Added to its next instruction.
    pub(super) stall: Duration,
    stalled: bool,
    has_lied_in_an_audit: bool,
    pub(super) sabotage: Arc<Sabotage>,
    pub(super) memory: Memory,
}

impl Worker {
    /// Checks that a command asks nothing of this worker that it should not.
    fn inspect(
        &mut self,
        id: WorkerId,
        command: &Command,
        oracle: &Oracle<'_>,
    ) -> Result<(), Violation> {
        if let Some(commit) = &command.commit {
            Oracle::backlog(id, commit.head.step.saturating_sub(self.reached))?;
        }
        match (&command.order, self.checked) {
            (Order::Fetch { head, .. }, _) => self.reached = self.reached.max(head.step),
            (Order::Step(lease), Some((check, digest)))
                if command.round > check
                    && command.round.step == check.step
                    && !lease.nodes.is_empty() =>
            {
                oracle.trusted(id, check, digest)?;
            }
            // The list also repeats the leases from before the check.
            (Order::Windows(leases), Some((check, digest)))
                if leases.iter().any(|lease| lease.round > check) =>
            {
                oracle.trusted(id, check, digest)?;
            }
            _ => {}
        }
        Ok(())
    }
}

impl World<'_> {
    pub(super) fn start_worker(&mut self) {
        let id = WorkerId(self.next_worker);
        self.next_worker += 1;
        let (config, sabotage) = (&self.scenario.config, Arc::default());
        let host = [127, 0, 0, 1 + (u64::from(id.0) % (1 + self.scenario.seed / 2 % 3)) as u8];
        let peer = Peer { id, address: SocketAddr::from((host, id.0 as u16)) };
        let identity = Identity {
            run: RUN,
            peer,
            pid: id.0,
            place: format!("seat {}", id.0),
            has_run_dir: true,
            has_tls: false,
            first_session: u64::from(id.0) << 32,
        };
        // Worker 0, which some scenarios spare, is of either kind.
        let accelerated =
            self.scenario.mixed && (u64::from(id.0) + self.scenario.seed / 4) % 2 == 1;
        let (memory, link) = (Memory::default(), GroupLink::new(Port::new(drop)));
        let factory = workload::factory(self.scenario, Arc::clone(&sabotage), &memory, accelerated);
        let worker = Worker {
            machine: Machine::new(config, identity, self.now),
            merger: Merger::new(config, &factory, self.pool.clone()),
            executor: Executor::new(config.clone(), factory, self.pool.clone(), link),
            alarm: None,
            checked: None,
            reached: 0,
            frozen_until: Duration::ZERO,
            isolated_until: Duration::ZERO,
            slowness: if id == WorkerId(1) { self.scenario.straggler } else { 1 },
            stall: Duration::ZERO,
            stalled: false,
            has_lied_in_an_audit: false,
            sabotage,
            memory,
        };
        self.workers.insert(id, worker);
        self.at(self.now, Happening::Worker(id, ToWorker::Tick));
    }

    pub(super) fn kill_worker(&mut self, id: WorkerId) {
        self.sessions_where(|session| session.worker == id)
            .into_iter()
            .for_each(|session| self.break_session(session));
        self.bury(id);
    }

    fn bury(&mut self, id: WorkerId) {
        self.workers.remove(&id);
        self.leave_group(id);
        self.disturb_fabric();
        let start_up = if self.random.bool() { self.scenario.latency } else { self.scenario.bulk };
        self.after(start_up, Happening::StartWorker);
    }

    pub(super) fn wake_worker(&mut self, id: WorkerId, what: ToWorker) -> Result<(), Violation> {
        let Some(worker) = self.workers.get_mut(&id) else { return Ok(()) };
        let input = match what {
            ToWorker::Tick
                if worker.alarm.take_if(|at| *at <= self.now).is_none()
                    && worker.alarm.is_some() =>
            {
                return Ok(());
            }
            ToWorker::Tick => Input::Tick,
            ToWorker::Input(input) => input,
            ToWorker::InstructionEnds(instruction, patches) => {
                let done = self.finish_instruction(id, instruction, &patches)?;
                if !self.workers.get(&id).is_some_and(|it| it.memory.take_written()) {
                    done
                } else {
                    // A group has the last bucket before the workload knows what it has computed.
                    self.settle_group_of(id);
                    self.after(self.scenario.latency, Happening::Worker(id, ToWorker::Input(done)));
                    return Ok(());
                }
            }
            ToWorker::StoreAnswers(round, request) => {
                Input::Stored(round, self.serve_worker(request)?)
            }
        };
        let Some(worker) = self.workers.get_mut(&id) else { return Ok(()) };
        if let Input::Message(DeviceMsg::Command { command, .. }) = &input {
            worker.inspect(id, command, &self.oracle)?;
        }
        let actions = worker.machine.handle(input, self.now);
        let deadline = worker.machine.deadline();
        if worker.alarm.is_none_or(|at| at > deadline) {
            worker.alarm = Some(deadline);
            self.at(deadline, Happening::Worker(id, ToWorker::Tick));
        }
        actions.into_iter().try_for_each(|action| self.perform(id, action))
    }

    fn perform(&mut self, id: WorkerId, action: Action) -> Result<(), Violation> {
        match action {
            Action::Connect(session) => self.connect(id, session),
            Action::Report(session, report) => self.send_report(session, report),
            Action::Disconnect(session) => self.hang_up_on_scheduler(session),
            Action::Run(instruction, patches) => self.start_instruction(id, instruction, patches),
            Action::Merge(round, slice, gathered) => {
                let merged = Input::Merged(round, slice, self.workers[&id].merger.run(&gathered));
                self.after(self.scenario.latency, Happening::Worker(id, ToWorker::Input(merged)));
            }
            Action::Submit(task) => self.submit(id, task),
            Action::Comm(message) => self.tell_fabric(id, message),
            Action::Group(message) => self.tell_group(id, message),
            Action::Store(round, request) => self.after(
                self.scenario.bulk,
                Happening::Worker(id, ToWorker::StoreAnswers(round, request)),
            ),
            Action::End(ending) => {
                Oracle::worker_ended(&ending, self.workers[&id].stalled)?;
                self.bury(id);
            }
        }
        Ok(())
    }

    fn start_instruction(&mut self, id: WorkerId, instruction: Instruction, patches: Patches) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let usual = match &instruction {
            Instruction::Train { lease, .. } if !lease.micro_batches.is_empty() => {
                self.scenario.pace * worker.slowness
            }
            Instruction::Compute { .. }
            | Instruction::Audit { .. }
            | Instruction::Evaluate { .. } => self.scenario.pace * worker.slowness,
            _ => self.scenario.pace * worker.slowness / 8,
        };
        // A slow instruction alone must stay within the compute timeout, even with jitter.
        let (usual, stall) = (
            usual.min(self.scenario.config.compute_timeout / 10),
            std::mem::take(&mut worker.stall),
        );
        worker.stalled |= !stall.is_zero();
        let end = self.now + stall + self.jitter(usual);
        self.at(end, Happening::Worker(id, ToWorker::InstructionEnds(instruction, patches)));
    }

    fn finish_instruction(
        &mut self,
        id: WorkerId,
        mut instruction: Instruction,
        patches: &Patches,
    ) -> Result<Input, Violation> {
        let Some(worker) = self.workers.get_mut(&id) else { return Ok(Input::Tick) };
        match instruction {
            Instruction::Audit { .. } => {
                worker.has_lied_in_an_audit |= worker.sabotage.lies.load(Ordering::Relaxed);
            }
            Instruction::Check { .. }
                if self.scenario.liars_crash && worker.has_lied_in_an_audit =>
            {
                self.kill_worker(id);
                return Ok(Input::Tick);
            }
            _ => {}
        }
        let corrupt = &worker.sabotage.corrupt;
        let (applied, is_damaged) = match &mut instruction {
            Instruction::Apply { commit, sum } => {
                (Some(commit.head.step), sum.is_some() && corrupt.load(Ordering::Relaxed))
            }
            // The canonical model is out of the workload's reach.
            Instruction::Absorb { step, merged, .. } if corrupt.swap(false, Ordering::Relaxed) => {
                merged[0] = Arc::new(workload::damaged(&merged[0], &self.pool));
                (Some(*step), true)
            }
            Instruction::Absorb { step, .. } => (Some(*step), false),
            _ => (None, false),
        };
        if let Some(step) = applied {
            worker.reached = worker.reached.max(step);
            if id == WorkerId(0) {
                self.oracle.survivor_step = step;
            }
        }
        self.oracle.corrupt.extend(is_damaged.then_some(id));
        let announced = RefCell::new(Vec::new());
        let done =
            worker.executor.run(instruction, patches, &|start| announced.borrow_mut().push(start));
        if let Ok(Done::Answered(_, Answer::Restored { head, .. })) = &done {
            worker.reached = worker.reached.max(head.step);
        }
        match &done {
            Ok(Done::Checked(round, Answer::Checked(digest), _)) => {
                worker.checked = Some((*round, *digest))
            }
            Ok(Done::Answered(_, Answer::Fetched | Answer::Restored { .. })) => {
                worker.checked = None
            }
            _ => {}
        }
        if worker.memory.take_wiped() {
            self.rebuild_in_group(id);
        }
        for start in announced.take() {
            self.wake_worker(id, ToWorker::Input(Input::Exported(start)))?;
        }
        Ok(Input::Done(done))
    }
}
