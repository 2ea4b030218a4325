//! A small convolutional network, and its steps.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use crate::data::DigitBatch;

/// Two convolutions, and two linear layers.
#[derive(Module, Debug)]
pub struct Classifier {
    convolutions: [Conv2d; 2],
    hidden: Linear,
    dropout: Dropout,
    head: Linear,
}

impl Classifier {
    /// An untrained one.
    pub fn new(device: &Device) -> Self {
        Self {
            convolutions: [[1, 8], [8, 16]]
                .map(|sizes| Conv2dConfig::new(sizes, [3, 3]).init(device)),
            hidden: LinearConfig::new(16 * 4 * 4, 64).init(device),
            dropout: DropoutConfig::new(0.2).init(),
            head: LinearConfig::new(64, 10).init(device),
        }
    }

    /// From images of `[batch, 8, 8]` to the logits of each digit.
    pub fn forward(&self, images: Tensor<3>) -> Tensor<2> {
        let convolve = |x, convolution: &Conv2d| relu(convolution.forward(x));
        let features = self.convolutions.iter().fold(images.unsqueeze_dim(1), convolve);
        self.head.forward(self.dropout.forward(relu(self.hidden.forward(features.flatten(1, 3)))))
    }

    fn classify(&self, DigitBatch { images, targets }: DigitBatch) -> ClassificationOutput {
        let logits = self.forward(images);
        let criterion = CrossEntropyLoss::new(None, &logits.device());
        ClassificationOutput::new(
            criterion.forward(logits.clone(), targets.clone()),
            logits,
            targets,
        )
    }
}

impl TrainStep for Classifier {
    type Input = DigitBatch;
    type Output = ClassificationOutput;

    fn step(&self, batch: DigitBatch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Classifier {
    type Input = DigitBatch;
    type Output = ClassificationOutput;

    fn step(&self, batch: DigitBatch) -> ClassificationOutput {
        self.classify(batch)
    }
}
