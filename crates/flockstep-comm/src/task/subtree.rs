//! Takes this worker's subtrees into a reduction, whole or as they leave their device.

use std::sync::Arc;

use flockstep_core::tree::Node;
use flockstep_core::{Buffer, Prefix};

use super::Job;
use crate::plan::Slot;

impl Job {
    pub(crate) fn contribute(&mut self, node: Node, data: Arc<Buffer>) -> Result<(), String> {
        let elements = self.plan.signature.elements;
        let slot = self.open_slot(node, |start| start.is_of(&data))?;
        if data.len() != elements * size_of::<f32>() {
            return Err(format!("a subtree of {} bytes is not {elements} of f32", data.len()));
        }
        *slot = Slot::Given(data);
        Ok(())
    }

    pub(crate) fn contribute_part(&mut self, node: Node, data: Prefix) -> Result<(), String> {
        let slot = self.open_slot(node, |start| data.extends(start))?;
        *slot = Slot::Partial(node, data);
        Ok(())
    }

    /// The slot of `node`, if it lacks values and the new ones follow on from those that it has.
    fn open_slot(
        &mut self,
        node: Node,
        follows: impl FnOnce(&Prefix) -> bool,
    ) -> Result<&mut Slot, String> {
        let Node { start, end } = node;
        let open = |slot: &&mut Slot| matches!(slot, Slot::Awaited(its) | Slot::Partial(its, _) if *its == node);
        match self.plan.slots.iter_mut().find(open) {
            None => Err(format!("it does not wait for the subtree {start}..{end}")),
            Some(Slot::Partial(_, so_far)) if !follows(so_far) => {
                Err(format!("the subtree {start}..{end} does not go on from its earlier part"))
            }
            Some(slot) => Ok(slot),
        }
    }
}
