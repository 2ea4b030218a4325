//! Adds up the micro-batches of one subtree, and waits for the device only after the last.

use flockstep_core::WorkloadError;
use flockstep_core::workload::{Layout, Outbox, Pass, Sum, Summed, Touched};

use crate::error::RunError;
use crate::forward::Report;
use crate::integers;
use crate::inventory::{Inventory, Role};
use crate::model::{Buffers, Values};
use crate::readings::{Asked, Readings};
use crate::slots::{self, Entries};

/// What one micro-batch has left, all of it still on the device.
pub(crate) struct Yield {
    pub(crate) report: Report,
    pub(crate) gradients: Entries,
    /// The buffers after its forward pass. It has none if it does not count.
    pub(crate) buffers: Buffers,
}

/// A whole sum, as a step needs it.
pub(crate) struct Total {
    pub(crate) entries: Entries,
    /// The sum of the squares of the parameters' entries.
    pub(crate) squares: f64,
    /// The values of the buffers' entries, end to end.
    pub(crate) buffers: Vec<f32>,
}

impl Total {
    pub(crate) fn is_finite(&self) -> bool {
        self.squares.is_finite() && self.buffers.iter().all(|value| value.is_finite())
    }
}

#[derive(Default)]
pub(crate) struct Subtree {
    stack: Vec<Entries>,
    reports: Vec<Report>,
    touched: Touched,
    readings: Readings,
    /// Buffers by their index, as micro-batches have left them.
    left: Vec<(usize, Asked)>,
}

impl Subtree {
    /// Takes the yield of `pass`, and makes the additions that follow it.
    pub(crate) fn push(&mut self, pass: &Pass, new: Yield, inventory: &Inventory) {
        let Yield { report, gradients: mut entries, buffers } = new;
        let given = entries.iter().enumerate().filter(|(_, entry)| entry.is_some());
        self.touched.extend(given.map(|(index, _)| index));
        let is_first_to_count = self.left.is_empty();
        for (index, buffer) in buffers {
            let is_averaged = inventory.items()[index].role == Role::FloatBuffer;
            if is_averaged {
                entries[index] = buffer.flat();
            }
            if is_averaged || is_first_to_count {
                self.left.push((index, buffer.ask(&mut self.readings)));
            }
        }
        for _ in 0..pass.merges + usize::from(pass.chained) {
            if let Some(below) = self.stack.pop() {
                entries = slots::add(below, entries);
            }
        }
        self.stack.push(entries);
        self.reports.push(report);
    }

    /// Reads the results. The sum goes to the `outbox` if there is one, and is otherwise returned.
    pub(crate) fn conclude(
        self,
        (layout, inventory): (&Layout, &Inventory),
        committed: &Buffers,
        outbox: Option<Outbox<'_>>,
    ) -> Result<(Summed, Option<Total>), WorkloadError> {
        let Self { mut stack, reports, mut touched, mut readings, left } = self;
        let mut entries = stack.pop().ok_or(RunError::NoSum)?;
        let reports = Vec::from_iter(reports.into_iter().map(|report| report.ask(&mut readings)));
        let squares = slots::squares(&entries, layout).map(|tensor| readings.ask(tensor));
        let averaged = entries[layout.parameters().len()..].iter().flatten();
        let averaged = Vec::from_iter(averaged.map(|sum| readings.ask(sum.clone())));
        let before = committed.iter().map(|(&index, buffer)| (index, buffer.ask(&mut readings)));
        let before = std::collections::BTreeMap::from_iter(before);
        let export = |outbox| slots::export(std::mem::take(&mut entries), layout, outbox);
        let exported = outbox.map(export).transpose()?;

        let answers = readings.read()?;
        let mut integer_buffers = Values::new();
        for (index, asked) in left {
            if answers[asked].as_bytes() == answers[before[&index]].as_bytes() {
                continue;
            }
            match inventory.items()[index].role {
                Role::FloatBuffer => touched.insert(index),
                _ => drop(integer_buffers.insert(index, answers[asked].clone())),
            }
        }
        let total = Total {
            entries,
            squares: squares.map_or(0.0, |asked| answers.number(asked)),
            buffers: averaged.into_iter().flat_map(|asked| answers[asked].iter::<f32>()).collect(),
        };
        let measures = reports.into_iter().map(|report| report.measure(&answers));
        let kept = exported.is_none();
        let summed = Summed {
            measures: measures.collect::<Result<_, _>>()?,
            touched,
            integer_buffers: integers::encode(inventory, &integer_buffers),
            notes: String::new(),
            reproducible: true,
            finite: total.is_finite(),
            sum: exported.map_or(Sum::Kept, Sum::Host),
            peak_memory: None,
        };
        Ok((summed, kept.then_some(total)))
    }
}
