//! How deltas are cut into slices, and the merge of one slice by its owner.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use flockstep_core::config::MergePolicy;
use flockstep_core::window::{CustomMerge, Delta, MergePlan};
use flockstep_core::{Buffer, Config, Factory, Pool, WorkloadError};

/// A delta gets one more slice for each this many values, up to a number that keeps tasks few.
const VALUES_PER_SLICE: usize = 64 << 10;
const MOST_SLICES: usize = 8;

/// A delta, or a merged one, slice by slice.
pub(crate) type Slices = Vec<Arc<Buffer>>;

/// The slices of a layout's values. Any buffers are the last, by themselves, as they are never
/// compressed. A program's own policy sees the parameters whole.
pub(crate) fn slices(parameters: usize, elements: usize, config: &Config) -> Vec<Range<usize>> {
    let most = if config.windows.merge == MergePolicy::Custom { 1 } else { MOST_SLICES };
    let count = (parameters / VALUES_PER_SLICE).clamp(1, most);
    let edge = |slice| parameters * slice / count;
    let buffers = Some(parameters..elements).filter(|buffers| !buffers.is_empty());
    (0..count).map(|slice| edge(slice)..edge(slice + 1)).chain(buffers).collect()
}

/// One slice from each contribution of a plan.
#[derive(Debug)]
pub struct Gathered {
    pub(crate) plan: Arc<MergePlan>,
    pub(crate) inputs: Vec<Arc<Buffer>>,
    pub(crate) is_buffers: bool,
}

/// Merges slices. It needs no workload, so a merge never waits on compute.
#[derive(Clone)]
pub struct Merger {
    policy: MergePolicy,
    custom: Option<CustomMerge>,
    pool: Pool,
}

impl Merger {
    /// The merger for a run's policy.
    pub fn new(config: &Config, factory: &Factory, pool: Pool) -> Self {
        let policy = config.windows.merge;
        let custom = factory.merge().filter(|_| policy == MergePolicy::Custom).cloned();
        Self { policy, custom, pool }
    }

    /// The merged slice.
    pub fn run(&self, gathered: &Gathered) -> Result<Arc<Buffer>, WorkloadError> {
        let inputs = gathered.inputs.iter().zip(&gathered.plan.contributions);
        let deltas =
            Vec::from_iter(inputs.map(|(input, (_, by))| Delta::new(input.as_slice(), by)));
        let mut buffer = self.pool.take(gathered.inputs.first().map_or(0, |input| input.len()))?;
        let merged = buffer.as_mut_slice();
        match &self.custom {
            _ if gathered.is_buffers => {
                flockstep_merge::combine_buffers(self.policy, &deltas, merged)
            }
            Some(custom) => {
                merged.fill(0.0);
                custom(&deltas, merged);
            }
            None => flockstep_merge::combine(self.policy, &deltas, merged),
        }
        if !gathered.is_buffers && !crate::executor::update::all_finite(merged) {
            return Err(WorkloadError::failed("the merged delta has NaN or infinity"));
        }
        Ok(Arc::new(buffer))
    }
}

impl fmt::Debug for Merger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merger").field("policy", &self.policy).finish_non_exhaustive()
    }
}
