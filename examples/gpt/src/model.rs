//! A GPT with no biases and no dropout, whose head is its token embedding.

use burn::module::ParamGroup;
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::{Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::gelu;
use burn::tensor::module::{attention, linear};
use burn::tensor::ops::AttentionModuleOptions;
use flockstep_burn::{Fuse, burn};

/// The size of a [`Gpt`].
#[derive(Debug, Clone, Copy)]
pub struct Size {
    /// The transformer blocks.
    pub layers: usize,
    /// The attention heads in a block. They divide the width.
    pub heads: usize,
    /// The length of a token's vector.
    pub width: usize,
    /// The most tokens that the model sees at once.
    pub context: usize,
}

impl Default for Size {
    /// nanoGPT's size for a CPU: 0.8 M parameters.
    fn default() -> Self {
        Self { layers: 4, heads: 4, width: 128, context: 64 }
    }
}

/// The transformer.
#[derive(Module, Debug)]
pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    mix: Linear,
    mlp_norm: LayerNorm,
    expand: Linear,
    contract: Linear,
    heads: usize,
}

impl Gpt {
    /// A model of `size` over an alphabet of `symbols`, initialised as GPT-2 is.
    pub fn new(size: Size, symbols: usize, device: &Device) -> Self {
        let Size { layers, heads, width, context } = size;
        let normal = |std| Initializer::Normal { mean: 0.0, std };
        let norm = || LayerNormConfig::new(width).with_bias(false).init(device);
        let embedding =
            |rows| EmbeddingConfig::new(rows, width).with_initializer(normal(0.02)).init(device);
        let linear = |from, to, std| {
            LinearConfig::new(from, to).with_bias(false).with_initializer(normal(std)).init(device)
        };
        // Each block adds to the residual stream twice, and the sum should not grow with depth.
        let residual = 0.02 / (2.0 * layers as f64).sqrt();
        let block = |_| Block {
            attention_norm: norm(),
            query: linear(width, width, 0.02),
            key: linear(width, width, 0.02),
            value: linear(width, width, 0.02),
            mix: linear(width, width, residual),
            mlp_norm: norm(),
            expand: linear(width, 4 * width, 0.02),
            contract: linear(4 * width, width, residual),
            heads,
        };
        Self {
            tokens: embedding(symbols),
            positions: embedding(context),
            blocks: (0..layers).map(block).collect(),
            norm: norm(),
        }
    }

    /// From tokens of `[batch, length]` to the next tokens' logits, of `[batch, length, symbols]`.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let [_, length] = tokens.dims();
        let positions = self.positions.weight.val().narrow(0, 0, length).unsqueeze();
        let x = self.tokens.forward(tokens) + positions;
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x));
        linear(self.norm.forward(x), self.tokens.weight.val().transpose(), None)
    }

    /// The mean cross-entropy of each token of `windows` but the first, given those before it.
    pub fn loss(&self, windows: Tensor<2, Int>) -> Tensor<1> {
        let logits = self.forward(windows.clone().slice(s![.., ..-1])).flatten(0, 1);
        let targets = windows.slice(s![.., 1..]).flatten(0, 1);
        CrossEntropyLoss::new(None, &logits.device()).forward(logits, targets)
    }

    /// Continues `tokens`, which are not empty, by `more` tokens drawn at `temperature`.
    pub fn sample(&self, mut tokens: Vec<i32>, more: usize, temperature: f32) -> Vec<i32> {
        let ([context, _], device) = (self.positions.weight.dims(), self.norm.gamma.device());
        for _ in 0..more {
            let seen = &tokens[tokens.len().saturating_sub(context)..];
            let logits = self.forward(Tensor::<1, Int>::from_data(seen, &device).unsqueeze());
            let logits = logits.slice(s![.., -1..]) / temperature;
            // The greatest logit after Gumbel noise is a draw from their softmax.
            let noise = logits.random_like(Distribution::Default).log().neg().log().neg();
            tokens.push((logits + noise).argmax(2).into_scalar());
        }
        tokens
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [batch, length, width] = x.dims();
        let normed = self.attention_norm.forward(x.clone());
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|projection| {
            let heads = [batch, length, self.heads, width / self.heads];
            projection.forward(normed.clone()).reshape(heads).swap_dims(1, 2)
        });
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let attended = attention(query, key, value, None, None, causal);
        let x = x + self.mix.forward(attended.swap_dims(1, 2).reshape([batch, length, width]));
        x.clone() + self.contract.forward(gelu(self.expand.forward(self.mlp_norm.forward(x))))
    }
}

/// Windows of one length as a tensor of `[batch, length]`.
pub fn batch(windows: Vec<Vec<i32>>, device: &Device) -> Tensor<2, Int> {
    let shape = [windows.len(), windows.first().map_or(0, Vec::len)];
    Tensor::from_data(TensorData::new(windows.concat(), shape), device)
}

/// AdamW that decays the matrices, and not the norms' gains.
pub fn optimizer() -> ModuleOptimizer {
    let adamw =
        |decay| AdamWConfig::new().with_beta_2(0.99).with_epsilon(1e-8).with_weight_decay(decay);
    let gains = ParamGroup::from_predicate("gamma");
    adamw(0.1).init_fused().with_group(gains, adamw(0.0).build_fused(), None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prediction_does_not_see_later_tokens() {
        for device in [Device::flex(), Device::flex().autodiff()] {
            let gpt = Gpt::new(Size { layers: 2, heads: 2, width: 8, context: 4 }, 5, &device);
            let logits = gpt.forward(batch(vec![vec![1, 2, 3, 4], vec![1, 2, 0, 0]], &device));
            let gap = (logits.clone().slice(s![0]) - logits.slice(s![1])).abs().max_dim(2);
            let gap: Vec<f32> = gap.into_data().iter().collect();
            assert!(gap[0] < 1e-6 && gap[1] < 1e-6 && gap[2] > 1e-4, "{gap:?}");
        }
    }
}
