//! Builds workloads, and checks what it built.

use std::cell::RefCell;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Context, Hardware, Live, Spec, Workload, WorkloadError};
use crate::config::{Length, MergePolicy, Placement, Precision};
use crate::message::checkpoint::FORMAT;
use crate::window::{CustomMerge, Delta};
use crate::{Batching, Config, Revision};

type Build = dyn Fn(&Context) -> Result<Box<dyn Workload>, WorkloadError> + Send + Sync;

thread_local! {
    static BUILDING_FOR: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// The run directory of the workload that this thread is building, in which pipelines leave their
/// indexes for the other hosts.
#[doc(hidden)]
pub fn building_for() -> Option<PathBuf> {
    BUILDING_FOR.with_borrow(Clone::clone)
}

/// Runs `work` on this thread as a part of the building of a workload for `run_dir`.
#[doc(hidden)]
pub fn build_for<T>(run_dir: Option<PathBuf>, work: impl FnOnce() -> T) -> T {
    let outer = BUILDING_FOR.replace(run_dir);
    let result = work();
    BUILDING_FOR.set(outer);
    result
}

/// A function that builds a workload, with the workload's name and default settings. It may hold
/// [further workloads](Self::or).
///
/// Any `fn(&Context) -> Result<impl Workload, WorkloadError>` converts into one.
#[derive(Clone)]
pub struct Factory {
    name: String,
    defaults: String,
    build: Arc<Build>,
    survey: fn(&Context) -> Result<Hardware, WorkloadError>,
    others: Vec<Factory>,
    merge: Option<CustomMerge>,
}

/// A workload that is ready to train.
#[non_exhaustive]
pub struct Built {
    /// The workload.
    pub workload: Box<dyn Workload>,
    /// Its checked spec.
    pub spec: Spec,
    /// What its result depends on.
    pub revision: Revision,
    /// The settings that a patch may change.
    pub live: Live,
}

impl Factory {
    /// A factory for the workload called `name`. The name is part of a run's revision.
    pub fn new<W: Workload + 'static>(
        name: impl Into<String>,
        build: impl Fn(&Context) -> Result<W, WorkloadError> + Send + Sync + 'static,
    ) -> Self {
        let build = Arc::new(move |context: &Context| Ok(Box::new(build(context)?) as _));
        let (name, defaults, survey) = (name.into(), String::new(), W::hardware as _);
        Self { name, defaults, build, survey, others: Vec::new(), merge: None }
    }

    /// Sets the workload's default settings, written as a `--config` file would be.
    #[must_use]
    pub fn with_defaults(mut self, toml: impl Into<String>) -> Self {
        self.defaults = toml.into();
        self
    }

    /// Sets the policy of `--merge custom`. It gets the whole deltas of one merge in the order of
    /// their arrival, and writes what is added to the model's parameters. It runs on one worker.
    #[must_use]
    pub fn with_merge(
        mut self,
        merge: impl Fn(&[Delta<'_>], &mut [f32]) + Send + Sync + 'static,
    ) -> Self {
        self.merge = Some(Arc::new(merge));
        self
    }

    /// The policy of `--merge custom`.
    pub fn merge(&self) -> Option<&CustomMerge> {
        self.merge.as_ref()
    }

    /// Adds a workload that `--workload` can choose, and that a live run can switch to.
    #[must_use]
    pub fn or(mut self, mut other: Self) -> Self {
        let further = std::mem::take(&mut other.others);
        self.others.push(other);
        self.others.extend(further);
        self
    }

    /// Runs `then` on each workload that is built, before its spec is read.
    #[must_use]
    pub fn and_then(
        mut self,
        then: fn(&mut dyn Workload, &Context) -> Result<(), WorkloadError>,
    ) -> Self {
        let build = self.build;
        self.build = Arc::new(move |context| {
            let mut workload = build(context)?;
            then(workload.as_mut(), context).map(|()| workload)
        });
        self.others = self.others.into_iter().map(|other| other.and_then(then)).collect();
        self
    }

    /// The first workload's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The first workload's default settings, as TOML.
    pub fn defaults(&self) -> &str {
        &self.defaults
    }

    /// The table `[set]` of those defaults.
    pub fn default_settings(&self) -> Result<toml::Table, WorkloadError> {
        let mut defaults: toml::Table = self.defaults.parse().map_err(|error| {
            WorkloadError::usage(format_args!(
                "the defaults of {} are not TOML: {error}",
                self.name
            ))
        })?;
        Ok(defaults.remove("set").and_then(|set| set.try_into().ok()).unwrap_or_default())
    }

    /// The workload called `name`, or the first.
    pub fn select(&self, name: Option<&str>) -> Result<&Self, WorkloadError> {
        let Some(name) = name else { return Ok(self) };
        let all = || std::iter::once(self).chain(&self.others);
        let mut named = all().filter(|factory| factory.name == name);
        match (named.next(), named.next()) {
            (Some(factory), None) => Ok(factory),
            (Some(_), Some(_)) => Err(WorkloadError::usage(format_args!(
                "this program has two workloads called {name}"
            ))),
            (None, _) => Err(WorkloadError::usage(format_args!(
                "this program has no workload called {name} (it has {})",
                Vec::from_iter(all().map(Self::name)).join(", ")
            ))),
        }
    }

    /// The accelerators of this host that the workload which `config` names can use.
    pub fn hardware(&self, config: &Config) -> Result<Hardware, WorkloadError> {
        (self.select(config.workload.as_deref())?.survey)(&Context::new(config))
    }

    /// Replaces `--device auto` with each GPU found here, or else the CPU. The default of one
    /// worker becomes one for each device.
    pub fn place(&self, config: &mut Config) -> Result<(), WorkloadError> {
        if config.device == Placement::Auto {
            config.device = self.hardware(config)?.placement();
        }
        if let (Placement::On(devices), 1) = (&config.device, config.workers) {
            config.workers = devices.len().max(1) as u32;
        }
        Ok(())
    }

    /// Builds the workload that `config` names on this thread and on its first device, and checks
    /// that it can train.
    pub fn build(&self, config: &Config) -> Result<Built, WorkloadError> {
        let Self { name, build, .. } = self.select(config.workload.as_deref())?;
        if config.windows.merge == MergePolicy::Custom && self.merge.is_none() {
            return Err(WorkloadError::usage(
                "--merge custom: this program has no policy of its own (Factory::with_merge)",
            ));
        }
        let mut placed = config.clone();
        self.place(&mut placed)?;
        let context = Context::new(&placed);
        let workload = build_for(Some(config.run_dir.clone()), || build(&context))?;
        let mut spec = workload.spec();
        let shards = spec.train.shards.as_ref().filter(|_| spec.train.shuffle);
        spec.train.has_lanes |= shards.is_some_and(|shards| shards.lanes(config) > 1);
        let mut revision = Revision::of_config(config);
        let live = context.close(&mut revision)?;
        check(&spec, config).map_err(WorkloadError::Usage)?;

        let train = &spec.train;
        let len = train.len.map_or("endless".into(), |len| len.to_string());
        revision.record("workload", name);
        revision.record("checkpoint-format", FORMAT);
        revision.record("model", format_args!("{:.16}", spec.layout.digest()));
        revision.record("train-data", format_args!("{len} samples of {:?}", train.identity));
        match train.shards.as_ref().filter(|_| train.shuffle) {
            Some(shards) => revision.record("shuffle", shards.describe(config)),
            None => revision.record("shuffle", train.shuffle),
        }
        revision.record("drop-last", train.drop_last);
        spec.frozen.inspect(|frozen| revision.record("frozen", format_args!("{frozen:.16}")));
        spec.clip_norm.inspect(|limit| revision.record("clip-norm", limit));
        if let (Some(_), Some(every)) = (&spec.reads, config.eval_every) {
            revision.record("eval-every", every);
        }
        Ok(Built { workload, spec, revision, live })
    }
}

fn check(spec: &Spec, config: &Config) -> Result<(), String> {
    if spec.layout.parameters().is_empty() {
        return Err("the model has no trainable parameters".into());
    }
    if config.is_sharded() && spec.units.is_empty() {
        return Err("--shard optimizer needs a PyTorch workload".into());
    }
    if config.precision == Precision::Bf16Weights && spec.units.is_empty() {
        return Err("--precision bf16-weights needs a PyTorch workload".into());
    }
    if let Some(limit) = spec.clip_norm.filter(|limit| limit.is_nan() || *limit <= 0.0) {
        return Err(format!("the clipping norm is {limit}, but must be above 0"));
    }
    if matches!(config.windows.merge, MergePolicy::QualityEma(_)) && spec.validation.is_empty() {
        return Err("--merge quality-ema needs validation data, and the workload has none".into());
    }
    if config.keep_best.is_some() && spec.validation.is_empty() {
        return Err("--keep-best needs validation data, and the workload has none".into());
    }
    if spec.reads.is_some() && (spec.validation.is_empty() || !config.evaluates_at_fixed_steps()) {
        return Err("the workload acts on evaluations, so it needs validation data, and \
             --eval-every STEPS or --eval-every epoch, under --mode sync"
            .into());
    }
    if let Some(shards) = &spec.train.shards {
        shards.check(spec.train.len)?;
    }
    match (spec.train.len, config.length) {
        (Some(0), _) => Err("the training data is empty".into()),
        (None, Length::Epochs(_)) => Err("the training data has no epochs: give --steps".into()),
        (Some(len), _) if Batching::new(config, &spec.train).steps_in_epoch(0) == 0 => {
            Err(format!(
                "drop_last leaves no step, as the training data has only {len} samples: \
             lower --micro-batches or --micro-batch-size"
            ))
        }
        _ => Ok(()),
    }
}

impl<W, F> From<F> for Factory
where
    W: Workload + 'static,
    F: Fn(&Context) -> Result<W, WorkloadError> + Send + Sync + 'static,
{
    fn from(build: F) -> Self {
        Self::new("default", build)
    }
}

impl fmt::Debug for Factory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Factory").field("name", &self.name).finish_non_exhaustive()
    }
}
