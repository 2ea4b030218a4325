//! The digits: the 1,797 that are built in, or those in `--set train=FILE --set test=FILE`.

use flockstep::{Context, WorkloadError};
use flockstep_burn::data::{Csv, DataError, Pipeline, Record};

/// 64 pixel counts, and the digit that they show.
pub(crate) type Digit = (Vec<f32>, i32);

/// The training set and the test set. Without a file to test on, every fifth digit is held out.
pub(crate) fn load(context: &Context) -> Result<[Vec<Digit>; 2], WorkloadError> {
    let read = |location: String| Pipeline::scan(location, Csv::new())?.map(parse).all();
    let digits = context.operational("train")?.map_or_else(|| Ok(built_in()), read)?;
    let (train, test) = match context.operational("test")? {
        Some(location) => (digits, read(location)?),
        None => {
            let rest = digits.chunks(5).flat_map(|five| five[1..].to_vec()).collect();
            (rest, digits.into_iter().step_by(5).collect())
        }
    };
    Ok([train, test])
}

fn built_in() -> Vec<Digit> {
    let digits = smartcore::dataset::digits::load_dataset();
    digits.data.chunks(64).zip(digits.target).map(|(x, y)| (x.to_vec(), y as i32)).collect()
}

fn parse(row: Record) -> Result<Digit, DataError> {
    let numbers = row.numbers()?;
    let cause = match numbers.split_last() {
        Some((&label, pixels)) if pixels.len() == 64 => {
            match pixels.iter().find(|count| !(0.0..=16.0).contains(*count)) {
                Some(count) => format!("a pixel is {count}"),
                None if !(0..10).any(|digit| f64::from(digit) == label) => {
                    format!("the last column is {label}")
                }
                None => return Ok((pixels.iter().map(|&x| x as f32).collect(), label as i32)),
            }
        }
        _ => format!("it has {} columns", numbers.len()),
    };
    Err(row.reject(format!("{cause}, but a row is 64 pixels from 0 to 16, and then a digit")))
}
