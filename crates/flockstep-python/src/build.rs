//! Has Python build the user's workload, and turns its description into a [`Spec`].

use flockstep_core::workload::{Dataset, Layout, Shards, Spec, Split, Unit};
use flockstep_core::{Context, Digest, Revision, WorkloadError};
use serde::Deserialize;
use serde_json::json;
use toml::Value;

use crate::interpreter::Interpreter;
use crate::protocol::{Answer, Float, Request};
use crate::settings::{Read, encode};

#[derive(Deserialize)]
pub(crate) struct Description {
    /// The file's stem and the function, such as `train:workload`.
    pub name: String,
    /// Whether the workload has an `on_event`.
    pub observes: bool,
    pub loader_workers: usize,
    code: String,
    optimizer: String,
    parameters: Vec<(String, Vec<usize>)>,
    buffers: Vec<(String, Vec<usize>)>,
    frozen: Option<Digest>,
    train: Train,
    drop_last: bool,
    validation: Vec<(String, u64)>,
    clip_norm: Option<Float>,
    takes_rate: bool,
    coupled: bool,
    reads: Option<Vec<String>>,
    units: Vec<Unit>,
    base_bytes: u64,
    pub settings: Vec<Read>,
}

#[derive(Deserialize)]
struct Train {
    len: Option<u64>,
    identity: String,
    shuffle: bool,
    shards: Option<Plan>,
    has_lanes: bool,
}

#[derive(Deserialize)]
pub(crate) struct Plan {
    sizes: Vec<u64>,
    window: u32,
    runs: Option<Vec<u32>>,
}

impl Plan {
    pub(crate) fn shards(&self) -> Shards {
        let shards = Shards::new(&self.sizes[..], self.window);
        self.runs.iter().fold(shards, |shards, runs| shards.in_lanes(&runs[..]))
    }
}

pub(crate) fn build(
    python: &mut Interpreter,
    context: &Context,
    target: &str,
) -> Result<Description, WorkloadError> {
    let settings = context.python();
    let request = Request::Build {
        target,
        device: context.device().to_string(),
        seed: context.seed(),
        threads: context.threads(),
        micro_batch_size: context.micro_batch_size(),
        precision: context.precision(),
        deterministic: settings.deterministic,
        compile: settings.compile,
        loader_workers: settings.loader_workers,
        debug: settings.debug,
        init: context.init(),
        edition: context.edition(),
        micro_batches: context.micro_batches_per_update(),
        synchronous: context.is_synchronous(),
        sharded: context.is_sharded(),
        set: encode(&Value::Table(context.settings().clone())),
    };
    python.request(&request, None)?;
    let description: Description = loop {
        match python.answer()? {
            Answer::TotalSteps { len, drop_last } => {
                let steps = context.total_steps(&dataset(len, "", drop_last));
                python.send(&json!({ "steps": steps }), None)?;
            }
            answer => break answer.done()?,
        }
    };

    context.depends_on("python", &description.name);
    context.depends_on(Revision::CODE, &description.code);
    context.depends_on("precision", context.precision());
    if settings.compile {
        context.depends_on("compile", true);
    }
    context.depends_on("optimizer", &description.optimizer);
    Ok(description)
}

impl Description {
    pub(crate) fn spec(&self) -> Spec {
        let Train { len, identity, shuffle, shards, has_lanes } = &self.train;
        let mut train = dataset(*len, identity, self.drop_last);
        train.shuffle &= shuffle;
        (train.shards, train.has_lanes) = (shards.as_ref().map(Plan::shards), *has_lanes);

        let mut spec = Spec::new(Layout::new(self.parameters.clone(), self.buffers.clone()), train);
        spec.validation =
            self.validation.iter().map(|(name, len)| Split::new(name, *len)).collect();
        spec.clip_norm = self.clip_norm.as_ref().map(|limit| limit.0 as f32);
        spec.frozen = self.frozen;
        (spec.takes_rate, spec.coupled) = (self.takes_rate, self.coupled);
        spec.reads.clone_from(&self.reads);
        (spec.units, spec.base_bytes) = (self.units.clone(), self.base_bytes);
        spec
    }
}

fn dataset(len: Option<u64>, identity: &str, drop_last: bool) -> Dataset {
    let mut dataset = len.map_or(Dataset::endless(identity), |len| Dataset::new(len, identity));
    dataset.drop_last = drop_last;
    dataset
}
