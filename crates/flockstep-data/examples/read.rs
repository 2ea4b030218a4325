//! Shows how files are read, and may save their registration.
//!
//! `cargo run -p flockstep-data --example read -- FORMAT LOCATION [REGISTRATION]`

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use flockstep_data::{Columns, Csv, Format, Pipeline, Record, Registration, TokenType, Tokens};

const USAGE: &str = "usage: read lines|paragraphs|jsonl|json|csv|numbers|u16|parquet|arrow|tar LOCATION [REGISTRATION]";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    read(&arguments).map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn read(arguments: &[String]) -> Result<(), Box<dyn Error>> {
    let [kind, location, rest @ ..] = arguments else { return Err(USAGE.into()) };
    let format = match kind.as_str() {
        "lines" => Format::Lines,
        "paragraphs" => Format::Paragraphs,
        "jsonl" => Format::JsonLines,
        "json" => Format::JsonArray,
        "parquet" => Format::Parquet(Columns::all()),
        "arrow" => Format::Arrow(Columns::all()),
        "tar" => Format::WebDataset,
        "csv" | "numbers" => Csv::new().into(),
        "u16" => Tokens::new(16).raw(TokenType::U16).into(),
        _ => return Err(USAGE.into()),
    };
    let registration = Registration::scan(location.as_str(), format)?;
    if let Some(path) = rest.first() {
        return Ok(registration.save(path)?);
    }
    let kind = kind.clone();
    let samples = Pipeline::sharded(registration).map(move |record: Record| match kind.as_str() {
        "numbers" => Ok(format!("{:?}", record.numbers()?)),
        "jsonl" | "json" => Ok(record.json::<serde_json::Value>()?.to_string()),
        _ => Ok(format!("{record:?}")),
    });
    let mut output = std::io::stdout().lock();
    for index in 0..samples.descriptor().dataset.len.unwrap_or_default() {
        writeln!(output, "{}", samples.get(&[index])?[0])?;
    }
    Ok(())
}
