//! Loads the `model.safetensors` of a folder with Burn alone, and reads the test digits with it.

use std::error::Error;
use std::path::PathBuf;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use guide::data::{self, DigitBatcher};
use guide::model::Classifier;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: infer FOLDER")?);
    let (device, digits) = (Device::flex(), data::test());
    let mut model = Classifier::new(&device);
    model.load_from(&mut SafetensorsStore::from_file(folder.join("model.safetensors")))?;

    let batch = DigitBatcher.batch(digits.get_many((0..digits.len()).collect())?, &device);
    let guesses = model.forward(batch.images).argmax(1).flatten(0, 1);
    let right: i32 = guesses.equal(batch.targets).int().sum().into_scalar();
    println!("{right} of {} are right", digits.len());
    Ok(())
}
