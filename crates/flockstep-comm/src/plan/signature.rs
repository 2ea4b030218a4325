//! What the workers of one task must agree on.

use std::fmt;

use flockstep_core::config::Compression;
use flockstep_core::message::comm::{CommError, Operation, Pattern, Peer, ReduceOp, Task};
use flockstep_core::{DType, WorkerId};
use serde::{Deserialize, Serialize};

use super::StreamId;

/// Keeps sizes in bytes far from overflow.
const MAX_ELEMENTS: usize = 1 << 44;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    TreeReduce { leaves: u32 },
    Bytes { sender: WorkerId },
    Probe,
    Collective(Pattern),
}

impl Kind {
    /// Whether a rounding error can be made good by adding it to a later task's values.
    pub(super) fn adds(self) -> bool {
        use {Pattern::*, ReduceOp::*};
        matches!(
            self,
            Self::TreeReduce { .. }
                | Self::Collective(AllReduce(Sum | Mean) | ReduceScatter(Sum | Mean))
        )
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TreeReduce { leaves } => write!(f, "a tree over {leaves} micro-batches"),
            Self::Bytes { sender } => write!(f, "bytes sent by {sender}"),
            Self::Probe => f.write_str("a probe"),
            Self::Collective(pattern) => write!(f, "{pattern:?}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub(crate) kind: Kind,
    pub(crate) dtype: DType,
    pub(crate) elements: usize,
    /// `None` unless something is really compressed.
    pub(crate) compression: Option<Compression>,
    pub(crate) exact_tail: usize,
    /// The size of the group or the number of owners, and a hash of their ids in order.
    pub(crate) group: (usize, u32),
}

impl Signature {
    pub(super) fn of(task: &Task, me: WorkerId, compress_above: usize) -> Result<Self, String> {
        let (kind, dtype, elements, group): (_, _, _, &[Peer]) = match &task.operation {
            Operation::TreeReduce(it) => {
                (Kind::TreeReduce { leaves: it.leaves }, DType::F32, it.elements, &it.owners)
            }
            Operation::Collective(it) => {
                (Kind::Collective(it.pattern), it.dtype, it.elements, &it.group)
            }
            Operation::Send { data, .. } => {
                (Kind::Bytes { sender: me }, DType::U8, data.len(), &[])
            }
            Operation::Receive { from } => (Kind::Bytes { sender: from.id }, DType::U8, 0, &[]),
            Operation::Probe { .. } => (Kind::Probe, DType::U8, 0, &[]),
        };
        if elements.saturating_mul(group.len().max(1)) > MAX_ELEMENTS {
            return Err(format!("{elements} elements would not fit in any memory"));
        }
        let splits_tail =
            matches!(kind, Kind::TreeReduce { .. } | Kind::Collective(Pattern::AllReduce(_)));
        let compresses = task.compression != Compression::None
            && dtype == DType::F32
            && elements.saturating_sub(task.exact_tail) * dtype.size() > compress_above
            && (splits_tail || task.exact_tail == 0);
        Ok(Self {
            kind,
            dtype,
            elements,
            compression: compresses.then_some(task.compression),
            exact_tail: if compresses { task.exact_tail } else { 0 },
            group: (group.len(), hash(group.iter().map(|peer| peer.id.0.into()))),
        })
    }

    /// Whether this is a `Receive`, which takes its length from `sender`.
    pub(crate) fn receives_from(&self, sender: WorkerId) -> bool {
        self.kind == Kind::Bytes { sender }
    }

    /// The first difference between this, which is `me`'s, and `peer`'s.
    pub(crate) fn compare(&self, me: WorkerId, theirs: &Self, peer: WorkerId) -> Option<CommError> {
        type Show = fn(&Signature) -> String;
        let fields: [(_, Show); 6] = [
            ("operation", |it| it.kind.to_string()),
            ("element type", |it| it.dtype.name().into()),
            ("length", |it| format!("{} elements", it.elements)),
            ("group", |it| format!("{} members with hash {:08x}", it.group.0, it.group.1)),
            ("compression", |it| it.compression.unwrap_or(Compression::None).to_string()),
            ("exact tail", |it| format!("{} elements", it.exact_tail)),
        ];
        if self == theirs {
            return None;
        }
        fields.into_iter().find_map(|(what, show)| {
            let (one, other) = ((me, show(self)), (peer, show(theirs)));
            (one.1 != other.1).then(|| CommError::Mismatch { what: what.into(), one, other })
        })
    }
}

impl StreamId {
    /// Summed over the streams between two workers, this shows whether their plans match.
    pub(crate) fn fingerprint(self, bytes: usize) -> u32 {
        hash([self.stage.into(), self.part.into(), self.node.into(), bytes as u64])
    }
}

/// Guards against accidents only. It is part of the protocol, so it cannot be `std`'s.
fn hash(words: impl IntoIterator<Item = u64>) -> u32 {
    let mix =
        |state: u64, word: u64| (state.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (words.into_iter().fold(1, mix) >> 32) as u32
}
