//! Runs a task's steps, a chunk at a time, as their operands become ready.

use std::ops::Range;
use std::time::Instant;

use flockstep_core::Pool;

use super::residual::Residuals;
use super::{ActiveTask, CHUNK_BYTES, Fault};
use crate::kernel::{Fold, Operand, Tiles};
use crate::link::Links;
use crate::plan::{BufferId, Source, Value};

/// What all tasks compute with.
#[derive(Debug)]
pub(crate) struct Scratch {
    pub(crate) pool: Pool,
    tiles: Tiles,
    residuals: Residuals,
}

impl Scratch {
    pub(crate) fn new(pool: Pool, max_residual_bytes: usize) -> Self {
        Self { pool, tiles: Tiles::default(), residuals: Residuals::new(max_residual_bytes) }
    }
}

impl ActiveTask {
    /// The step that is furthest behind among those that can go on, and how far it can go. Keeping
    /// the steps level means that each reads what another has only just written.
    fn next_step(&self) -> Option<(usize, usize)> {
        let steps = self.plan.steps.iter().zip(&self.computed).enumerate();
        let open = steps.filter(|(_, (step, done))| **done < step.elements);
        let runnable = open.filter_map(|(index, (step, &done))| {
            // A result that replaces a subtree waits for it.
            if matches!(self.plan.slots[step.result.slot], BufferId::Awaited(_)) {
                return None;
            }
            let ready = step.operands.iter().map(|(value, _)| self.ready(value)).min()?;
            (ready > done).then_some((done, index, ready))
        });
        runnable.min().map(|(_, index, ready)| (index, ready))
    }

    pub(crate) fn can_compute(&self) -> bool {
        self.admitted && self.next_step().is_some()
    }

    /// Computes about `budget` bytes of results if it can, and takes them off the budget. Returns
    /// whether it did anything.
    pub(crate) fn compute(
        &mut self,
        budget: &mut usize,
        scratch: &mut Scratch,
        links: &Links,
    ) -> Result<bool, Fault> {
        let mut worked = false;
        while let Some((index, ready)) = self.next_step().filter(|_| *budget > 0) {
            let (step, start) = (&self.plan.steps[index], self.computed[index]);
            // Bytes that landed where they belong need no copy.
            let landed = |value| self.lender(value).is_none() && self.place(value) == step.result;
            let end = if matches!(&step.operands[..], [(only, _)] if landed(only)) {
                ready
            } else {
                let end = ready.min(start + CHUNK_BYTES / self.plan.signature.dtype.size());
                *budget = budget.saturating_sub((end - start) * self.plan.signature.dtype.size());
                self.run(index, start, end, scratch)?;
                end
            };
            self.computed[index] = end;
            if end == self.plan.steps[index].elements {
                self.return_loans(index, links)?;
            }
            worked = true;
        }
        Ok(worked)
    }

    fn run(
        &mut self,
        index: usize,
        start: usize,
        end: usize,
        scratch: &mut Scratch,
    ) -> Result<(), Fault> {
        let Scratch { pool, tiles, residuals } = scratch;
        let step = &self.plan.steps[index];
        let residual = match step.feedback {
            Some(offset) => {
                let whole = residuals.get(self.tag.channel, self.plan.signature.elements)?;
                Some(&mut whole[offset..][start..end])
            }
            None => None,
        };
        // The result's buffer steps out of the task while the operands are borrowed from it.
        let mut buffer = std::mem::take(self.plan.slots[step.result.slot].writable(pool)?);
        let operand = |&(value, merges): &(Value, u8)| {
            let span = value.format.bytes(start)..value.format.bytes(end);
            let bytes = match self.loan(&value, &span) {
                Some(bytes) => Some(bytes),
                None if self.place(&value) == step.result => None,
                None => {
                    let place = self.place(&value);
                    Some(&self.plan.slots[place.slot].bytes()[place.offset..][span])
                }
            };
            Operand { bytes, format: value.format, merges }
        };
        let span = step.format.bytes(start)..step.format.bytes(end);
        let fold = Fold {
            operands: &step.operands.iter().map(operand).collect::<Vec<_>>(),
            op: self.plan.op,
            divisor: step.divisor,
            elements: end - start,
            result: &mut buffer[step.result.offset..][span],
            format: step.format,
            residual,
        };
        let began = Instant::now();
        fold.run(tiles);
        let took = began.elapsed();
        for (value, _) in &step.operands {
            if let Some(party) = self.lender(value) {
                self.parties[party].reading += took;
            }
        }
        self.plan.slots[step.result.slot] = BufferId::Owned(buffer);
        Ok(())
    }

    /// The party in whose memory a value is, if it is lent.
    fn lender(&self, value: &Value) -> Option<usize> {
        let Source::Inflow(flow) = value.source else { return None };
        self.arrivals[flow].loan.as_ref()?;
        self.party_index(self.plan.inflows[flow].from)
    }

    /// The ready bytes `span` of a value, if it is lent.
    #[expect(unsafe_code, reason = "shared memory")]
    fn loan(&self, value: &Value, span: &Range<usize>) -> Option<&[u8]> {
        let Source::Inflow(flow) = value.source else { return None };
        let (mapping, offset) = self.arrivals[flow].loan.as_ref()?;
        // SAFETY: the owner leaves what it has lent alone until this end says `Done`. The one
        // exception, which no reader can prevent, is an owner that has given the link up. Against
        // that, the bytes are only ever numbers to compute with, never lengths or addresses, and
        // `return_loans` discards the result.
        unsafe { mapping.get(offset + span.start..offset + span.end) }
    }

    /// Checks that what a finished step read in place was still lent. This comes before its last
    /// chunk can be sent on, so no worker succeeds with bytes that their owner had taken back.
    fn return_loans(&mut self, index: usize, links: &Links) -> Result<(), Fault> {
        for (value, _) in &self.plan.steps[index].operands {
            let Source::Inflow(flow) = value.source else { continue };
            if self.arrivals[flow].loan.take().is_some() {
                let peer = self.plan.inflows[flow].from;
                let connection = links.get(&peer).and_then(|link| link.connection.as_ref());
                if connection.is_none_or(|connection| connection.hung_up()) {
                    return Err(Fault::HungUp(peer));
                }
                if let Some(party) = self.party_index(peer) {
                    self.parties[party].unread -= 1;
                }
            }
        }
        Ok(())
    }
}
