//! One micro-batch by itself, for an audit or a replay. It takes the way of any other to the host.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flockstep_core::audit::Opinion;
use flockstep_core::tree::{Leaves, Node};
use flockstep_core::workload::{Measure, Outbox, Sum};
use flockstep_core::{Buffer, Digest, Head, Pool, Tally, WorkloadError};

use super::{Computed, LeasedMicroBatch, Replica, Subtree};

impl Replica {
    /// The tally and the sum of micro-batch `index` of the step after `head`.
    pub(super) fn by_itself(
        &mut self,
        head: Head,
        index: u32,
        pool: &Pool,
        interrupt: Arc<AtomicBool>,
    ) -> Result<(Tally, Arc<Buffer>), WorkloadError> {
        let (leaves, node) = (Leaves { chain: 1, ..self.leaves(head) }, Node::leaf(index));
        let (lease, exports, target) = (Arc::default(), true, None);
        let leased = LeasedMicroBatch { leaves, lease, node, index, exports, target, interrupt };
        let mut compute = || self.compute(head, &leased, Outbox { pool, announce: &drop });
        let computed = match compute()? {
            Computed::Again => compute()?,
            computed => computed,
        };
        match computed {
            Computed::Whole(Subtree { tally, sum: Sum::Host(sum), .. }) => Ok((tally, sum)),
            _ => Err(WorkloadError::failed("the workload gives no gradient for a micro-batch")),
        }
    }

    /// There is none if the micro-batch fails. All workers compute it at once, so that must not end
    /// them. The step that needs it will say why.
    pub(super) fn opinion(
        &mut self,
        head: Head,
        index: u32,
        pool: &Pool,
        interrupt: Arc<AtomicBool>,
    ) -> Option<Opinion> {
        let compute = AssertUnwindSafe(|| self.by_itself(head, index, pool, interrupt));
        let (Tally { outcome, micro_batches, .. }, sum) =
            panic::catch_unwind(compute).ok()?.ok()?;
        let Measure { loss, weight, count, .. } = outcome.measure;
        let numbers = [loss.to_bits(), weight.to_bits(), count].map(u64::to_le_bytes);
        let digest = Digest::of_parts([numbers.as_flattened(), &outcome.integer_buffers, &sum]);
        // One that does not count leaves no trace in a step, and says nothing of a device.
        (micro_batches > 0).then_some(Opinion { digest, reproducible: outcome.reproducible })
    }
}
