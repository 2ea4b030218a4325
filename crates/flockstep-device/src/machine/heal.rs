//! State transfers, at both ends, and probes of a link.
//!
//! A joiner takes part in every reduction from the moment it is told to fetch. It keeps the commits
//! that it cannot apply yet, and replays them once the state has come. Until then it keeps
//! whatever older state it has, which may turn out to be the newest that survives.

use std::sync::Arc;

use flockstep_core::message::checkpoint::{Portion, Share};
use flockstep_core::message::comm::{CommError, Operation, Peer, Priority, Tag, Task};
use flockstep_core::message::control::Answer;
use flockstep_core::{Buffer, Head, Round};

use super::io::Channel;
use super::worker::link_failure;
use super::{Action, Machine};
use crate::executor::Instruction;

#[derive(Debug, Default)]
pub(super) struct Heal {
    fetch: Option<Fetch>,
    /// The parts that this worker is encoding or sending, each with the round of its fetch.
    donations: Vec<(Round, Tag)>,
    probe: Option<Round>,
}

#[derive(Debug)]
struct Fetch {
    round: Round,
    /// The history that the backlog leads to.
    head: Head,
    parts: Vec<(Tag, Option<Arc<Buffer>>)>,
    backlog: Vec<Instruction>,
}

impl Heal {
    pub(super) fn head(&self) -> Option<Head> {
        self.fetch.as_ref().map(|fetch| fetch.head)
    }

    /// Its tasks that have not ended.
    pub(super) fn in_hand(&self) -> u32 {
        let parts =
            self.fetch.iter().flat_map(|fetch| &fetch.parts).filter(|part| part.1.is_none());
        (parts.count() + self.donations.len() + self.probe.iter().len()) as u32
    }

    /// Keeps the instruction of the commit that made `head` for later, or returns it if nothing is fetched.
    pub(super) fn defer(&mut self, head: Head, instruction: Instruction) -> Option<Instruction> {
        let Some(fetch) = &mut self.fetch else { return Some(instruction) };
        fetch.head = head;
        fetch.backlog.push(instruction);
        None
    }
}

impl Machine {
    /// Gives up the state, and all that was to be done with it.
    pub(super) fn abandon_state(&mut self) {
        self.drop_orders();
        self.worker.compute.retain(|_| false);
        self.set_head(None);
        self.worker.held.clear();
    }

    pub(super) fn fetch(&mut self, round: Round, head: Head, donors: Vec<Peer>) {
        self.drop_orders();
        self.set_head(self.worker.head);
        let mut parts = Vec::new();
        for (part, from) in (0..).zip(donors) {
            let tag = Channel::State(part).tag(round);
            self.worker.actions.push(Action::Submit(Task::new(
                tag,
                Operation::Receive { from },
                Priority::Low,
            )));
            parts.push((tag, None));
        }
        self.heal.fetch = Some(Fetch { round, head, parts, backlog: Vec::new() });
    }

    pub(super) fn donate(&mut self, fetch: Round, to: Peer, part: (Share, Portion)) {
        let tag = Channel::State(part.0.index).tag(fetch);
        self.heal.donations.push((fetch, tag));
        self.worker.compute.push(Instruction::Donate { tag, to, part });
    }

    pub(super) fn send_donation(&mut self, tag: Tag, to: Peer, data: Arc<Buffer>) {
        if self.heal.donations.iter().any(|donation| donation.1 == tag) {
            metrics::counter!("flockstep_device_donated_bytes_total").increment(data.len() as u64);
            self.worker.actions.push(Action::Submit(Task::new(
                tag,
                Operation::Send { to, data },
                Priority::Low,
            )));
        }
    }

    pub(super) fn revoke(&mut self, fetch: Round) {
        let Some(index) = self.heal.donations.iter().position(|donation| donation.0 == fetch)
        else {
            return;
        };
        let (_, revoked) = self.heal.donations.swap_remove(index);
        self.worker.compute.retain(|instruction| !matches!(instruction, Instruction::Donate { tag, .. } if *tag == revoked));
        self.worker.cancel(revoked);
    }

    pub(super) fn probe(&mut self, round: Round, peers: Arc<[Peer]>) {
        self.drop_orders();
        self.heal.probe = Some(round);
        let task =
            Task::new(Channel::Probe.tag(round), Operation::Probe { peers }, Priority::Critical);
        self.worker.actions.push(Action::Submit(task));
    }

    /// Takes the result of any task but the current reduction. A stale one matches nothing.
    pub(super) fn transferred(&mut self, tag: Tag, result: Result<Arc<Buffer>, CommError>) {
        let failure = |error| {
            link_failure(error)
                .unwrap_or_else(|error| Answer::TransferFailed { cause: error.to_string() })
        };
        if let Some(round) = self.heal.probe.take_if(|round| Channel::Probe.tag(*round) == tag) {
            self.worker.answer(round, result.map_or_else(failure, |_| Answer::Reached));
        } else if let Some(index) =
            self.heal.donations.iter().position(|donation| donation.1 == tag)
        {
            // The joiner may not see a failure at this end, so it is reported from here too.
            let (fetch, _) = self.heal.donations.swap_remove(index);
            result.err().into_iter().for_each(|error| self.worker.answer(fetch, failure(error)));
        } else if let Some(fetch) = &mut self.heal.fetch
            && let Some((_, part)) = fetch.parts.iter_mut().find(|part| part.0 == tag)
        {
            match result {
                Ok(data) => {
                    *part = Some(data);
                    self.assemble_if_whole();
                }
                // The fetch stays, and keeps commits, until the scheduler orders another.
                Err(error) => {
                    let round = fetch.round;
                    self.worker.answer(round, failure(error));
                }
            }
        }
    }

    fn assemble_if_whole(&mut self) {
        let whole = |fetch: &mut Fetch| fetch.parts.iter().all(|part| part.1.is_some());
        let Some(Fetch { round, head, parts, backlog }) = self.heal.fetch.take_if(whole) else {
            return;
        };
        let parts = parts.into_iter().filter_map(|part| part.1).collect();
        self.worker.compute.push(Instruction::Assemble { round, step: round.step, parts });
        backlog.into_iter().for_each(|instruction| self.worker.compute.push(instruction));
        // Not `set_head`: the attempt in hand is for this very head, and there are no subtrees.
        self.worker.head = Some(head);
        self.worker.held.clear();
    }

    pub(super) fn drop_transfers(&mut self) {
        let Heal { fetch, donations, probe } = std::mem::take(&mut self.heal);
        let receiving =
            fetch.into_iter().flat_map(|fetch| fetch.parts).filter(|part| part.1.is_none());
        let tags =
            receiving.map(|part| part.0).chain(donations.into_iter().map(|donation| donation.1));
        tags.chain(probe.map(|round| Channel::Probe.tag(round)))
            .for_each(|tag| self.worker.cancel(tag));
    }
}
