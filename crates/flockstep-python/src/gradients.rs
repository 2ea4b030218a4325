//! Subtrees and steps, as requests to Python, where the gradients stay unless a peer needs them.

use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::group::{GroupMsg, News};
use flockstep_core::workload::{
    Gradients, Means, MicroBatch, Outbox, Pass, Passed, Sum, Summed, Update,
};
use flockstep_core::{Buffer, Filler, Port, Round, WorkloadError, derive_seed};
use serde::de::DeserializeOwned;

use crate::error::BridgeError;
use crate::groups;
use crate::lending::{self, Term};
use crate::protocol::{self, Answer, Batch, Divisors, Float, Request, Stepped};
use crate::workload::PythonWorkload;

/// How long the first micro-batches may take once torch has begun to compile for them.
const COMPILE_TIMEOUT: Duration = Duration::from_hours(1);

impl Gradients for PythonWorkload {
    fn prepare(&mut self, batches: &[MicroBatch]) -> Result<(), WorkloadError> {
        let batches = Vec::from_iter(batches.iter().map(Batch::from));
        self.python.request(&Request::Prepare { batches }, None)?;
        let mut timeout = self.python.timeout();
        loop {
            match self.python.answer_within(timeout)? {
                Answer::Compiling => timeout = timeout.max(COMPILE_TIMEOUT),
                answer => return answer.done().map_err(|error| self.explain(error)),
            }
        }
    }

    fn pass(&mut self, pass: &Pass, outbox: Option<Outbox<'_>>) -> Result<Passed, WorkloadError> {
        self.hot.send(&mut self.python)?;
        // On a CPU, Python adds the subtree up in this buffer from the first pass that has one.
        let mut filler = self.filler.take().filter(|_| !pass.is_first());
        if let (None, Some(outbox)) = (&filler, outbox) {
            filler = Some(self.open(outbox)?);
        }
        let Pass { batch, slot, chained, merges, last, .. } = pass;
        let (batch, ahead) = (batch.into(), std::mem::take(&mut self.ahead));
        let (slot, chained, merges, last) = (slot.0, *chained, *merges, *last);
        self.target = pass.target.clone().or(self.target.take().filter(|_| !pass.is_first()));
        let (target, forget) =
            (pass.target.as_ref().map(|it| self.sums.name(it)), self.sums.forgotten());
        let whole = std::mem::take(&mut self.whole);
        let request =
            Request::Compute { batch, whole, ahead, slot, chained, merges, last, target, forget };
        self.python.interrupt = Some(Arc::clone(&pass.interrupt));
        let passed = self.exporting(&request, filler.as_mut(), outbox);
        self.python.interrupt = None;
        let summed = match passed? {
            protocol::Passed::Partway => {
                self.filler = filler;
                return Ok(Passed::Partway);
            }
            protocol::Passed::Again => return Ok(Passed::Again),
            protocol::Passed::Summed(summed) => summed,
        };
        metrics::histogram!("flockstep_device_data_seconds").record(summed.data_seconds);
        metrics::histogram!("flockstep_device_late_update_seconds")
            .record(summed.late_update_seconds);
        let exported = filler.map(|filler| self.close(filler)).transpose()?.map(Sum::Host);
        Ok(Passed::Summed(Summed {
            measures: summed.measures.into_iter().map(Into::into).collect(),
            touched: summed.touched.into_iter().collect(),
            integer_buffers: Vec::new(),
            notes: summed.notes,
            reproducible: summed.reproducible,
            finite: summed.finite,
            sum: exported.or(pass.target.clone().map(Sum::Device)).unwrap_or(Sum::Kept),
            peak_memory: Some(summed.peak_memory),
        }))
    }

    fn couple(&mut self, step: &[MicroBatch]) {
        self.whole = step.iter().map(Batch::from).collect();
    }

    fn unload(&mut self, sum: Sum, outbox: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError> {
        let mut filler = self.open(outbox)?;
        self.exporting::<()>(
            &Request::Unload { named: self.name(&sum) },
            Some(&mut filler),
            Some(outbox),
        )?;
        Ok(self.close(filler)?)
    }

    fn step(&mut self, sum: Sum, means: Means, update: &Update) -> Result<bool, WorkloadError> {
        self.filler = None;
        // A sum that was kept may lie where a group had wanted it.
        self.target.take_if(|_| !matches!(sum, Sum::Kept));
        let (named, forget) = (self.name(&sum), self.sums.forgotten());
        let buffer = match sum {
            Sum::Kept | Sum::Device(_) => None,
            Sum::Host(sum) => Some(self.writable(sum)?),
        };
        self.hot.send(&mut self.python)?;
        let Means { weight, micro_batches, clip_norm } = means;
        let request = Request::Step {
            named,
            forget,
            means: Divisors { weight, micro_batches, clip_norm: clip_norm.map(f64::from) },
            step: update.step,
            epoch: update.epoch,
            seed: derive_seed(self.seed, "update", &[update.step]),
            rate: update.rate,
            touched: update.touched.iter().collect(),
            notes: &update.notes,
            ends_epoch: update.ends_epoch,
            loss: Float(update.measure.loss / weight),
            metrics: update
                .measure
                .metrics
                .iter()
                .map(|(name, sum)| (name, sum / weight))
                .collect(),
        };
        let lent = buffer.as_ref().map(|buffer| (buffer, Term::Lasting));
        let Stepped { finite, remarks } =
            self.python.call(&request, lent).map_err(|error| self.explain(error))?;
        remarks.add_to(&mut self.remarks);
        Ok(finite)
    }

    fn open_groups(
        &mut self,
        news: Port<(Round, News)>,
    ) -> Result<Option<Port<GroupMsg>>, WorkloadError> {
        Ok(Some(groups::open(&mut self.python, self.sums.clone(), news)?))
    }
}

impl PythonWorkload {
    fn name(&self, sum: &Sum) -> Option<String> {
        if let Sum::Device(sum) = sum { Some(self.sums.name(sum)) } else { None }
    }

    /// A buffer for a sum. A small one fills only the start of the least that can be shared.
    fn open(&mut self, outbox: Outbox<'_>) -> Result<Filler, BridgeError> {
        self.pool = outbox.pool.clone();
        Ok(Filler::new(lending::take(&self.pool, self.sum_bytes())?))
    }

    /// Makes a `request` that may write to `filler`, and passes on each bucket that it announces.
    fn exporting<T: DeserializeOwned>(
        &mut self,
        request: &Request<'_>,
        mut filler: Option<&mut Filler>,
        outbox: Option<Outbox<'_>>,
    ) -> Result<T, WorkloadError> {
        let segment = filler.as_ref().map(|it| it.filled().segment().ok_or(BridgeError::NotShared));
        self.python.request_on(request, segment.transpose()?)?;
        let outbox = outbox.filter(|_| lending::is_exact(self.sum_bytes()));
        loop {
            match (self.python.answer()?, &mut filler) {
                (Answer::Exported(end), Some(filler)) => {
                    let more = end.checked_sub(filler.filled().len());
                    if !more.is_some_and(|more| filler.advance(more)) {
                        return Err(WorkloadError::failed("a bucket does not fit its buffer"));
                    }
                    outbox.inspect(|outbox| (outbox.announce)(filler.filled().clone()));
                }
                (answer, _) => return answer.done().map_err(|error| self.explain(error)),
            }
        }
    }

    fn close(&self, filler: Filler) -> Result<Arc<Buffer>, BridgeError> {
        let (found, bytes) = (filler.filled().len(), self.sum_bytes());
        if found != bytes {
            return Err(BridgeError::Protocol(format!("it exported {found} bytes of {bytes}")));
        }
        Ok(match lending::is_exact(bytes) {
            true => filler.finish(),
            false => Arc::new(self.pool.copy_of(filler.filled())?),
        })
    }

    /// `sum` in a buffer that Python can map, and turn into means where it lies.
    pub(crate) fn writable(&self, sum: Arc<Buffer>) -> Result<Buffer, BridgeError> {
        let (found, bytes) = (sum.len(), self.sum_bytes());
        if found != bytes {
            return Err(BridgeError::Protocol(format!("a sum has {found} bytes, not {bytes}")));
        }
        let own = if sum.segment().is_some() { Arc::try_unwrap(sum) } else { Err(sum) };
        own.or_else(|shared| {
            let mut copy = lending::take(&self.pool, bytes)?;
            copy[..bytes].copy_from_slice(&shared);
            Ok(copy)
        })
    }

    /// Adds what the user can do about a lack of memory.
    pub(crate) fn explain(&self, error: BridgeError) -> WorkloadError {
        let BridgeError::OutOfMemory(text) = error else { return error.into() };
        WorkloadError::OutOfMemory(format!(
            "the device is out of memory with --micro-batch-size {}: lower it, and raise \
             --micro-batches to match. Raising --accumulate saves memory too. A run resumes with \
             them under --allow-change. {text}",
            self.micro_batch_size
        ))
    }
}
