//! Tensors on their way from the device. All of them come with one wait.

use std::ops::Index;

use burn::tensor::{Tensor, TensorData, Transaction, kind};

use crate::error::RunError;
use crate::host::portable;

#[derive(Default)]
pub(crate) struct Readings {
    transaction: Transaction,
    count: usize,
}

/// Names one tensor among the [`Answers`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asked(usize);

pub(crate) struct Answers(Vec<TensorData>);

impl Readings {
    pub(crate) fn ask<const D: usize, K: kind::Transaction + kind::Autodiff>(
        &mut self,
        tensor: Tensor<D, K>,
    ) -> Asked {
        // A transaction cannot mix tensors with and without autodiff.
        self.transaction =
            std::mem::take(&mut self.transaction).register(tensor.without_autodiff());
        self.count += 1;
        Asked(self.count - 1)
    }

    pub(crate) fn read(self) -> Result<Answers, RunError> {
        if self.count == 0 {
            return Ok(Answers(Vec::new()));
        }
        let all = self.transaction.try_execute();
        let all = all.map_err(|error| RunError::Device(error.to_string()))?;
        Ok(Answers(all.into_iter().map(portable).collect()))
    }
}

impl Answers {
    /// The sum of a tensor's elements, of which it usually has one.
    pub(crate) fn number(&self, asked: Asked) -> f64 {
        self[asked].iter::<f64>().sum()
    }

    /// All of them, in the order in which they were asked for.
    pub(crate) fn into_vec(self) -> Vec<TensorData> {
        self.0
    }
}

impl Index<Asked> for Answers {
    type Output = TensorData;

    fn index(&self, asked: Asked) -> &TensorData {
        &self.0[asked.0]
    }
}
