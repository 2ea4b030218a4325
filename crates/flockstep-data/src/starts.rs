//! A row of runs, by where each starts.

use std::ops::Range;
use std::sync::Arc;

/// Where each run starts, and then where the last one ends.
#[derive(Debug, Clone)]
pub(crate) struct Starts(Arc<[u64]>);

impl Starts {
    pub(crate) fn new(sizes: impl IntoIterator<Item = u64>) -> Self {
        let mut end: u64 = 0;
        let ends = sizes.into_iter().map(|size| {
            end = end.saturating_add(size);
            end
        });
        Self([0].into_iter().chain(ends).collect())
    }

    pub(crate) fn runs(&self) -> usize {
        self.0.len() - 1
    }

    pub(crate) fn start(&self, run: usize) -> u64 {
        self.0[run]
    }

    pub(crate) fn range(&self, run: usize) -> Range<u64> {
        self.0[run]..self.0[run + 1]
    }

    pub(crate) fn size(&self, run: usize) -> u64 {
        self.0[run + 1] - self.0[run]
    }

    pub(crate) fn total(&self) -> u64 {
        self.0[self.runs()]
    }

    /// The run that holds `index`, and the place of `index` in it.
    pub(crate) fn locate(&self, index: u64) -> Option<(usize, u64)> {
        let run = self.0.partition_point(|&start| start <= index) - 1;
        (run < self.runs()).then(|| (run, index - self.0[run]))
    }
}
