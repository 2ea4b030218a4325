//! The runtime's [`Workload`], as requests to Python. Its [`Gradients`] are in `gradients.rs`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use flockstep_buffer::host_memory;
use flockstep_core::config::Device;
use flockstep_core::workload::{
    Accelerator, DeviceSum, EvalBatch, Gradients, Hardware, Hooks, Measure, MicroBatch,
    PendingSnapshot, Prefetch, Probe, Remarks, Selection, Sharing, Spec, Storage,
};
use flockstep_core::{
    Constants, Context, Digest, Filler, Pool, Snapshot, Tensors, Workload, WorkloadError,
    derive_seed,
};

use crate::error::BridgeError;
use crate::groups;
use crate::interpreter::Interpreter;
use crate::protocol::{Batch, Floats, Part, Probed, Remarked, Request, Sums, Survey};
use crate::settings::{self, HotSettings};
use crate::{build, state};

/// The folder of the run directory that `export` gets.
const EXPORT: &str = "export";
/// How long `on_event` and the exit handlers, such as a logger's upload, get at the run's end.
const OBSERVER_GRACE: Duration = Duration::from_mins(1);
/// A host has one of these if torch can have a GPU there: NVIDIA's driver, on Tegra and under WSL
/// too, or AMD's.
const GPU_DRIVERS: [&str; 4] = ["/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd"];

pub(crate) struct PythonWorkload {
    pub(crate) python: Interpreter,
    name: String,
    spec: Spec,
    pub(crate) hot: HotSettings,
    pub(crate) seed: u64,
    pub(crate) micro_batch_size: u32,
    observes: bool,
    lookahead: usize,
    pub(crate) ahead: Vec<Batch>,
    pub(crate) whole: Vec<Batch>,
    pub(crate) remarks: Remarks,
    /// The runtime's own, once a sum has been exported to it.
    pub(crate) pool: Pool,
    pub(crate) copies: state::Copies,
    /// Whether it has been told which units to hold.
    pub(crate) is_holder: bool,
    /// Where the subtree in progress will be exported to.
    pub(crate) filler: Option<Filler>,
    /// Where on the device it is being added up, even if the group that wanted it there has ended.
    pub(crate) target: Option<DeviceSum>,
    pub(crate) sums: groups::Sums,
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
            micro_batch_size: context.micro_batch_size(),
            observes: description.observes,
            lookahead: (2 * description.loader_workers).max(1),
            ahead: Vec::new(),
            whole: Vec::new(),
            remarks: Remarks::default(),
            pool: Pool::new(),
            copies: state::Copies::default(),
            is_holder: false,
            filler: None,
            target: None,
            sums: groups::Sums::default(),
        })
    }

    pub(crate) fn sum_bytes(&self) -> usize {
        self.spec.layout.elements() * size_of::<f32>()
    }
}

impl Workload for PythonWorkload {
    fn spec(&self) -> Spec {
        self.spec.clone()
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        Ok(state::snapshot(&mut self.python, Part::State, &Selection::default())?)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        state::load(&mut self.python, snapshot)?.add_to(&mut self.remarks);
        Ok(())
    }

    fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        self.hot.send(&mut self.python)?;
        let EvalBatch { split, seed, samples, .. } = batch;
        let request = Request::Evaluate { split: *split, seed: *seed, samples };
        self.python.call::<Sums>(&request, None).map(Into::into).map_err(|it| self.explain(it))
    }

    fn probe(&mut self, batch: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        let probed: Probed = self.python.call(&Request::Probe { batch: batch.into() }, None)?;
        let time = probed.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let mut probe = Probe::new(probed.device, &self.name, time);
        (probe.kind, probe.memory) = (probed.kind, probed.memory.or_else(host_memory));
        (probe.serial, probe.libraries) = (probed.serial, probed.libraries);
        Ok(Some(probe))
    }

    fn hardware(context: &Context) -> Result<Hardware, WorkloadError> {
        // Asking torch takes seconds, which a run that has not asked for a GPU should not pay.
        if !context.has_placement() && !GPU_DRIVERS.iter().any(|path| Path::new(path).exists()) {
            return Ok(Hardware::default());
        }
        let Survey { backend, gpus, note } =
            Interpreter::start(context)?.call(&Request::Hardware, None)?;
        let mut hardware = Hardware::default();
        hardware.notes.extend(note);
        for (index, (name, memory)) in (0..).zip(gpus) {
            let mut gpu = Accelerator::new(Device::Cuda(Some(index)), name, &backend);
            (gpu.memory, gpu.repeatable) = (Some(memory), true);
            hardware.accelerators.push(gpu);
        }
        Ok(hardware)
    }

    fn gradients(&mut self) -> Option<&mut dyn Gradients> {
        Some(self)
    }

    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        Some(self)
    }

    fn storage(&mut self) -> Option<&mut dyn Storage> {
        Some(self)
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        Some(self)
    }

    fn hooks(&mut self) -> Option<&mut dyn Hooks> {
        Some(self)
    }
}

impl Prefetch for PythonWorkload {
    fn lookahead(&self) -> usize {
        self.lookahead
    }

    fn prefetch(&mut self, upcoming: &[MicroBatch]) -> Result<(), WorkloadError> {
        // They travel with the micro-batch that is about to be computed.
        self.ahead = upcoming.iter().map(Batch::from).collect();
        Ok(())
    }
}

impl Storage for PythonWorkload {
    fn begin_snapshot(&mut self) -> Result<PendingSnapshot, WorkloadError> {
        let all = Selection::default();
        let pending = state::begin_snapshot(&mut self.python, &mut self.copies, &all, false)?;
        Ok(Box::new(|| pending().map(|(snapshot, _)| snapshot)))
    }

    fn constants(&mut self) -> Result<Constants, WorkloadError> {
        self.part_of_constants(&Selection::default())
    }

    fn load_frozen(&mut self, frozen: Tensors) -> Result<(), WorkloadError> {
        self.spec.frozen = state::load_frozen(&mut self.python, frozen)?;
        Ok(())
    }

    fn digest(&mut self) -> Result<Digest, WorkloadError> {
        Ok(self.hash(&Selection::default())?.digest())
    }

    fn weights(&mut self) -> Result<Tensors, WorkloadError> {
        Ok(state::snapshot(&mut self.python, Part::Weights, &Selection::default())?.model)
    }
}

impl Hooks for PythonWorkload {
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

    fn remarks(&mut self) -> Remarks {
        let remarks = std::mem::take(&mut self.remarks);
        self.remarks.stop.clone_from(&remarks.stop);
        remarks
    }

    fn gather(
        &mut self,
        predictions: &str,
        first: bool,
        last: bool,
    ) -> Result<BTreeMap<String, f64>, WorkloadError> {
        let seed = derive_seed(self.seed, "gather", &[]);
        let request = Request::Gather { predictions, seed, first, last };
        Ok(self.python.call::<Floats>(&request, None)?.into())
    }

    fn evaluated(&mut self, metrics: &BTreeMap<String, f64>) -> Result<(), WorkloadError> {
        self.hot.send(&mut self.python)?;
        let metrics = metrics.iter().map(|(name, &value)| (name, value)).collect();
        let seed = derive_seed(self.seed, "evaluated", &[]);
        let remarks: Remarked = self.python.call(&Request::Evaluated { metrics, seed }, None)?;
        remarks.add_to(&mut self.remarks);
        Ok(())
    }
}
