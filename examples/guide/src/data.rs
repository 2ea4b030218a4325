//! The 1,797 UCI digits of 8 by 8 pixels, which stand in for MNIST as they need no download.

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;

/// One picture, and the digit that it shows.
#[derive(Debug, Clone)]
pub struct DigitItem {
    /// Counts from 0 to 16, row by row.
    pub pixels: Vec<f32>,
    /// From 0 to 9.
    pub label: i32,
}

/// Four fifths of the digits.
pub fn train() -> InMemDataset<DigitItem> {
    InMemDataset::new(all().filter(|(index, _)| index % 5 != 0).map(|(_, item)| item).collect())
}

/// The others.
pub fn test() -> InMemDataset<DigitItem> {
    InMemDataset::new(all().step_by(5).map(|(_, item)| item).collect())
}

fn all() -> impl Iterator<Item = (usize, DigitItem)> {
    let digits = smartcore::dataset::digits::load_dataset();
    let item =
        |(pixels, label): (&[f32], f32)| DigitItem { pixels: pixels.into(), label: label as i32 };
    Vec::from_iter(digits.data.chunks(64).zip(digits.target).map(item)).into_iter().enumerate()
}

/// Some digits on a device.
#[derive(Debug, Clone)]
pub struct DigitBatch {
    /// Of `[batch, 8, 8]`, from 0 to 1.
    pub images: Tensor<3>,
    /// Their labels.
    pub targets: Tensor<1, Int>,
}

/// Makes a [`DigitBatch`].
#[derive(Debug, Clone, Default)]
pub struct DigitBatcher;

impl Batcher<DigitItem, DigitBatch> for DigitBatcher {
    fn batch(&self, items: Vec<DigitItem>, device: &Device) -> DigitBatch {
        let labels = Vec::from_iter(items.iter().map(|item| item.label));
        let pixels = Vec::from_iter(items.into_iter().flat_map(|item| item.pixels));
        let images = Tensor::<3>::from_data(TensorData::new(pixels, [labels.len(), 8, 8]), device);
        DigitBatch { images: images / 16.0, targets: Tensor::from_data(labels.as_slice(), device) }
    }
}
