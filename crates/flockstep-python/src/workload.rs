//! The runtime's [`Workload`], as requests to Python.
//!
//! On a CPU, slot 0 lives in a buffer that both processes map. The runtime adds a subtree into that
//! slot, so exporting it is a hand-over, and the optimizer reads the reduced gradient in place.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use flockstep_buffer::host_memory;
use flockstep_core::config::Device;
use flockstep_core::workload::{
    Accelerator, EvalBatch, Hardware, Measure, MicroBatch, Outcome, PendingSnapshot, Probe, Slot,
    Spec, Update,
};
use flockstep_core::{
    Buffer, Constants, Context, Digest, Filler, Pool, Snapshot, Tensors, Workload, WorkloadError,
    derive_seed,
};

use crate::error::BridgeError;
use crate::interpreter::Interpreter;
use crate::lending::{self, Term};
use crate::protocol::{Batch, Computed, Part, Probed, Request, Sums, Survey};
use crate::settings::{self, HotSettings};
use crate::{build, state};

const SHARED_SLOT: Slot = Slot(0);
/// The folder of the run directory that `export` gets.
const EXPORT: &str = "export";
/// How long `on_event` and the exit handlers, such as a logger's upload, get at the run's end.
const OBSERVER_GRACE: Duration = Duration::from_mins(1);

pub(crate) struct PythonWorkload {
    python: Interpreter,
    name: String,
    spec: Spec,
    hot: HotSettings,
    seed: u64,
    observes: bool,
    lookahead: usize,
    ahead: Vec<Batch>,
    /// Slots are filled before the runtime names its pool, so they come from this one.
    pool: Pool,
    /// Keeps the memory of a checkpoint's copy for the next, as fresh pages cost more than the copy.
    copies: Pool,
    /// Where [`SHARED_SLOT`] lives, until it is exported.
    home: Option<Buffer>,
}

impl PythonWorkload {
    pub(crate) fn start(context: &Context) -> Result<Self, WorkloadError> {
        let target = context.python().target.as_deref().ok_or(BridgeError::NoTarget)?;
        let mut python = Interpreter::start(context)?;
        let description = build::build(&mut python, context, target)?;
        let mut spec = description.spec();
        spec.on_device = context.device() != Device::Cpu;
        Ok(Self {
            python,
            spec,
            hot: settings::declare(context, &description.settings)?,
            name: description.name,
            seed: context.seed(),
            observes: description.observes,
            lookahead: (2 * context.python().loader_workers as usize).max(1),
            ahead: Vec::new(),
            pool: Pool::new(),
            copies: Pool::new(),
            home: None,
        })
    }

    fn slot_bytes(&self) -> usize {
        self.spec.layout.elements() * size_of::<f32>()
    }

    /// Gives [`SHARED_SLOT`] a buffer if it is to live in one, and says whether it is.
    fn make_home(&mut self) -> Result<bool, BridgeError> {
        if !self.spec.on_device && self.home.is_none() {
            self.home = Some(self.slot_buffer()?);
        }
        Ok(!self.spec.on_device)
    }

    fn slot_buffer(&self) -> Result<Buffer, BridgeError> {
        lending::take(&self.pool, self.slot_bytes())
    }
}

impl Workload for PythonWorkload {
    fn spec(&self) -> Spec {
        self.spec.clone()
    }

    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        self.hot.send(&mut self.python)?;
        let shared = slot == SHARED_SLOT && self.make_home()?;
        let home = self.home.as_ref().filter(|_| shared).map(|home| (home, Term::Lasting));
        let request = Request::Compute { batch: batch.into(), ahead: &self.ahead, slot: slot.0 };
        let computed: Computed = self.python.call(&request, home)?;
        metrics::histogram!("flockstep_device_data_seconds").record(computed.data_seconds);

        let mut outcome =
            Outcome::new(computed.measure.into(), computed.touched.into_iter().collect());
        outcome.integer_buffers = computed.exact.into_bytes();
        outcome.reproducible = computed.reproducible;
        Ok(outcome)
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        Ok(self.python.call(&Request::Add { into: into.0, source: from.0 }, None)?)
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        let home = self.home.take_if(|_| slot == SHARED_SLOT);
        let buffer = home.map_or_else(|| self.slot_buffer(), Ok)?;
        self.python
            .call::<()>(&Request::Export { slot: slot.0 }, Some((&buffer, Term::Lasting)))?;
        // A small gradient fills only the start of the smallest buffer that can be shared.
        let bytes = self.slot_bytes();
        Ok(if buffer.len() == bytes { buffer } else { pool.copy_of(&buffer[..bytes])? })
    }

    fn export_part(
        &mut self,
        slot: Slot,
        entries: Range<usize>,
        into: &mut Filler,
    ) -> Result<(), WorkloadError> {
        let request = Request::ExportPart { slot: slot.0, first: entries.start, end: entries.end };
        let span = self.spec.layout.span(entries);
        let fits = match into.filled().segment() {
            Some(segment) => {
                self.python.call_on(&request, segment)?;
                into.advance(span.len() * size_of::<f32>())
            }
            None => {
                let shared = self.slot_buffer()?;
                self.python.call::<()>(&request, Some((&shared, Term::Lasting)))?;
                into.append(&shared.as_slice::<f32>()[span])
            }
        };
        fits.then_some(()).ok_or_else(|| WorkloadError::failed("a bucket does not fit its buffer"))
    }

    fn apply(&mut self, values: &Buffer, update: &Update) -> Result<(), WorkloadError> {
        let bytes = self.slot_bytes();
        if values.len() != bytes {
            let found = values.len();
            let cause = format_args!("an update has {found} bytes, but the layout has {bytes}");
            return Err(WorkloadError::failed(cause));
        }
        let mut copy = None;
        if values.segment().is_none() {
            copy.insert(self.slot_buffer()?)[..bytes].copy_from_slice(values);
        }
        self.hot.send(&mut self.python)?;
        let request = Request::Apply {
            step: update.step,
            epoch: update.epoch,
            seed: derive_seed(self.seed, "update", &[update.step]),
            rate: update.rate,
            touched: update.touched.iter().collect(),
            exact: str::from_utf8(&update.integer_buffers).map_err(WorkloadError::failed)?,
        };
        Ok(self.python.call(&request, Some((copy.as_ref().unwrap_or(values), Term::Lasting)))?)
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        Ok(state::snapshot(&mut self.python, Part::State)?)
    }

    fn begin_snapshot(&mut self) -> Result<PendingSnapshot, WorkloadError> {
        Ok(state::begin_snapshot(&mut self.python, &self.copies)?)
    }

    fn constants(&mut self) -> Result<Constants, WorkloadError> {
        let Snapshot { model, values, .. } = state::snapshot(&mut self.python, Part::Constants)?;
        let mut constants = Constants::default();
        (constants.frozen, constants.aliases) = (model, values);
        Ok(constants)
    }

    fn load_frozen(&mut self, frozen: Tensors) -> Result<(), WorkloadError> {
        self.spec.frozen = state::load_frozen(&mut self.python, frozen)?;
        Ok(())
    }

    fn digest(&mut self) -> Result<Digest, WorkloadError> {
        let usual = self.slot_bytes();
        Ok(state::digest(&mut self.python, &self.pool, usual)?)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        Ok(state::load(&mut self.python, snapshot)?)
    }

    fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        self.hot.send(&mut self.python)?;
        let EvalBatch { split, seed, samples, .. } = batch;
        let request = Request::Evaluate { split: *split, seed: *seed, samples };
        Ok(self.python.call::<Sums>(&request, None)?.into())
    }

    fn lookahead(&self) -> usize {
        self.lookahead
    }

    fn prefetch(&mut self, upcoming: &[MicroBatch]) -> Result<(), WorkloadError> {
        // They travel with the micro-batch that is about to be computed.
        self.ahead = upcoming.iter().map(Batch::from).collect();
        Ok(())
    }

    fn probe(&mut self, batch: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        self.make_home()?;
        let home = self.home.as_ref().map(|home| (home, Term::Lasting));
        let probed: Probed = self.python.call(&Request::Probe { batch: batch.into() }, home)?;
        // The first digest is read through this buffer, and would otherwise take a second one.
        self.home = None;
        let time = probed.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let mut probe = Probe::new(probed.device, &self.name, time);
        (probe.kind, probe.memory) = (probed.kind, probed.memory.or_else(host_memory));
        Ok(Some(probe))
    }

    fn hardware(context: &Context) -> Result<Hardware, WorkloadError> {
        let Survey { backend, gpus, note } =
            Interpreter::start(context)?.call(&Request::Hardware, None)?;
        let mut hardware = Hardware::default();
        hardware.notes.extend(note);
        for (index, (name, memory)) in (0..).zip(gpus) {
            let mut gpu = Accelerator::new(Device::Cuda(Some(index)), name, &backend);
            gpu.memory = Some(memory);
            hardware.accelerators.push(gpu);
        }
        Ok(hardware)
    }

    fn weights(&mut self) -> Result<Tensors, WorkloadError> {
        Ok(state::snapshot(&mut self.python, Part::Weights)?.model)
    }

    fn finish(&mut self, run_dir: &Path) -> Result<Option<String>, WorkloadError> {
        self.hot.send(&mut self.python)?;
        let (folder, seed) = (&run_dir.join(EXPORT), derive_seed(self.seed, "finish", &[]));
        let exported: bool = self.python.call(&Request::Finish { folder, seed }, None)?;
        Ok(exported.then(|| format!("exported to {}", folder.display())))
    }

    fn observe(&mut self, journal: &Path, start: u64) -> Result<bool, WorkloadError> {
        if self.observes {
            self.python.call::<()>(&Request::Observe { journal, start }, None)?;
            self.python.grace = OBSERVER_GRACE;
        }
        Ok(self.observes)
    }
}
