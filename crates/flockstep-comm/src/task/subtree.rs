//! Takes this worker's subtrees into a reduction, whole or as they leave their device.

use std::sync::Arc;

use flockstep_core::tree::Node;
use flockstep_core::{Buffer, Pool, Prefix};

use super::ActiveTask;
use crate::plan::BufferId;

impl ActiveTask {
    pub(crate) fn contribute(
        &mut self,
        node: Node,
        data: Arc<Buffer>,
        pool: &Pool,
    ) -> Result<(), String> {
        let elements = self.plan.signature.elements;
        let slot = self.open_slot(node, |start| start.is_of(&data))?;
        if data.len() != elements * size_of::<f32>() {
            return Err(format!("a subtree of {} bytes is not {elements} of f32", data.len()));
        }
        self.plan.slots[slot] = match self.is_written(slot) {
            true => {
                let own = Arc::try_unwrap(data).or_else(|shared| pool.copy_of(&shared[..]));
                BufferId::Owned(own.map_err(|error| error.to_string())?)
            }
            false => BufferId::Given(data),
        };
        Ok(())
    }

    pub(crate) fn contribute_part(&mut self, node: Node, data: Prefix) -> Result<(), String> {
        let slot = self.open_slot(node, |start| data.extends(start))?;
        if !self.is_written(slot) {
            self.plan.slots[slot] = BufferId::Partial(node, data);
        }
        Ok(())
    }

    /// Whether the reduction works in place, in this `slot`.
    fn is_written(&self, slot: usize) -> bool {
        self.plan.steps.iter().any(|step| step.result.slot == slot)
    }

    /// The slot of `node`, if it lacks values and the new ones follow on from those that it has.
    fn open_slot(
        &self,
        node: Node,
        follows: impl FnOnce(&Prefix) -> bool,
    ) -> Result<usize, String> {
        let Node { start, end } = node;
        let open = |(_, slot): &(usize, &BufferId)| matches!(slot, BufferId::Awaited(its) | BufferId::Partial(its, _) if *its == node);
        match self.plan.slots.iter().enumerate().find(open) {
            None => Err(format!("it does not wait for the subtree {start}..{end}")),
            Some((_, BufferId::Partial(_, so_far))) if !follows(so_far) => {
                Err(format!("the subtree {start}..{end} does not go on from its earlier part"))
            }
            Some((slot, _)) => Ok(slot),
        }
    }
}
