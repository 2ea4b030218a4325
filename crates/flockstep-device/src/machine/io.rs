//! All that goes into the device's machine, and all that comes out.

use std::sync::Arc;

use flockstep_core::config::Best;
use flockstep_core::message::checkpoint::{
    BestCheckpoint, Capture, CheckpointError, Destination, Receipt, Restored, Share,
};
use flockstep_core::message::comm::{CommError, CommMsg, Peer, Tag, Task};
use flockstep_core::message::control::{DeviceMsg, Ending, Report};
use flockstep_core::message::group::{GroupMsg, News};
use flockstep_core::patch::Patches;
use flockstep_core::workload::Selection;
use flockstep_core::{Buffer, Prefix, Round, RunId, SessionId, Tensors, WorkloadError};

use crate::executor::{Done, Instruction};
use crate::strategy::windows::Gathered;

/// Who a device is.
#[derive(Debug, Clone)]
pub struct Identity {
    /// The run that it joins.
    pub run: RunId,
    /// Its id and address.
    pub peer: Peer,
    /// Its process.
    pub pid: u32,
    /// Its host, and which of its GPUs the process may see, in words.
    pub place: String,
    /// Whether it can write the run directory.
    pub has_run_dir: bool,
    /// Whether its links to other hosts are encrypted.
    pub has_tls: bool,
    /// Its sessions count up from here, so this must be far from any other worker's.
    pub first_session: u64,
}

/// Something that happened.
#[derive(Debug)]
pub enum Input {
    /// A message from the scheduler or the supervisor.
    Message(DeviceMsg),
    /// The instruction in hand has brought the start of its subtree to host memory.
    Exported(Prefix),
    /// The instruction in hand has ended.
    Done(Result<Done, WorkloadError>),
    /// A communication task has ended.
    Communicated(Tag, Result<Arc<Buffer>, CommError>),
    /// The workload has news of the group of a round.
    Group(Round, News),
    /// A slice of the merge of a round is merged.
    Merged(Round, usize, Result<Arc<Buffer>, WorkloadError>),
    /// The store has answered the request of a round.
    Stored(Round, StoreReply),
    /// Time has passed.
    Tick,
}

/// Something to do.
#[derive(Debug)]
pub enum Action {
    /// Open a session with the scheduler.
    Connect(SessionId),
    /// Send a report.
    Report(SessionId, Report),
    /// Close a session.
    Disconnect(SessionId),
    /// Run an instruction, under the patches that hold for it. There is no other until it is [done](Input::Done).
    Run(Instruction, Patches),
    /// Merge a slice, beside any instruction.
    Merge(Round, usize, Gathered),
    /// Start a communication task.
    Submit(Task),
    /// Tell the communication actor something that has no answer.
    Comm(CommMsg),
    /// Tell the workload something about its group, beside any instruction.
    Group(GroupMsg),
    /// Ask the store, for the order of a round.
    Store(Round, StoreRequest),
    /// Stop. This is the last action.
    End(Ending),
}

/// A [`CheckpointMsg`](flockstep_core::message::checkpoint::CheckpointMsg) without its reply port.
#[derive(Debug)]
#[expect(missing_docs, reason = "each mirrors a message")]
pub enum StoreRequest {
    Write(Capture, Share, Destination),
    Restore,
    RestorePart(Selection, u64),
    RestoreBest(Best, Selection),
    Export(Tensors),
}

/// The answer to a [`StoreRequest`].
#[derive(Debug)]
#[expect(missing_docs, reason = "each mirrors a message")]
pub enum StoreReply {
    Written(Result<Receipt, CheckpointError>),
    Restored(Box<Result<Option<Restored>, CheckpointError>>),
    Best(Result<Option<BestCheckpoint>, CheckpointError>),
    Exported(Result<(), CheckpointError>),
}

/// The device's channels, far from those that a program would pick for tasks of its own.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Channel {
    Gradient,
    Probe,
    /// One for each part of a state transfer and for each handover, as a worker receives them all at once.
    State(u32),
    Gossip,
    /// One for each slice `from` each contribution to its owner, and one for its way back.
    Merge {
        slice: u32,
        from: Option<u32>,
    },
}

impl Channel {
    pub(crate) fn tag(self, round: Round) -> Tag {
        let offset = match self {
            Self::Gradient => 0,
            Self::Probe => 1,
            Self::Gossip => 2,
            Self::State(part) => 3 + part,
            Self::Merge { slice, from } => (1 + slice) << 20 | from.map_or(0, |from| 1 + from),
        };
        Tag { channel: 0xF10C_0000 + offset, term: round.term, sequence: round.attempt }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_two_legs_of_a_merge_of_thousands_share_a_tag() {
        let legs = |slice| {
            (0..5000).map(Some).chain([None]).map(move |from| Channel::Merge { slice, from })
        };
        let tags = (0..9).flat_map(legs).map(|channel| channel.tag(Round::default()));
        assert_eq!(BTreeSet::from_iter(tags).len(), 9 * 5001);
    }
}
