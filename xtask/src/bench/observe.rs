//! What it costs to look: `digits` with its metrics, its TensorBoard file and a dashboard that is
//! read as an open page and a scraper would, beside the same run with all of them off.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Bar, Options, Row, burn, median};
use crate::shell;

/// Short runs in turn, so that a drift in the machine's speed falls on both sides.
const ROUNDS: usize = 7;
/// Each run is timed for this long, after its first second.
const SECONDS: u32 = 4;

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let cases = [
        ("digits, metrics and dashboard beside neither", "", Bar::AtLeast(0.98)),
        ("digits, --trace too beside neither", "--trace", Bar::None),
    ];
    let cases: Vec<_> = cases.into_iter().filter(|(name, ..)| options.wants(name)).collect();
    if cases.is_empty() {
        return Ok(Vec::new());
    }
    let digits = burn::build(&[], true)?.join("digits");
    let flags = cases.iter().map(|case| case.1).chain(["--dashboard off --tensorboard false"]);
    let mut sides = Vec::from_iter(flags.map(|flags| (flags, Vec::new())));
    for round in 0..ROUNDS {
        for side in 0..sides.len() {
            let (flags, speeds) = &mut sides[(side + round) % (cases.len() + 1)];
            speeds.push(steps_per_second(&digits, flags)?);
        }
    }
    for (flags, speeds) in &sides {
        eprintln!("steps a second with {flags:?}: {speeds:.0?}");
    }
    let speed = |side: usize| median(sides[side].1.iter().copied());
    let rows = cases.iter().enumerate();
    let row = |side, name, bar| Row::new(name, speed(side), speed(cases.len()), "steps/s", bar);
    Ok(rows.map(|(side, &(name, _, bar))| row(side, name, bar)).collect())
}

fn steps_per_second(digits: &Path, flags: &str) -> Result<f64> {
    let dir = shell::target_dir().join("bench-observe");
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    let mut run = Command::new(digits);
    run.args("run --workers 2 --device cpu --steps 100000000".split(' '));
    run.args(flags.split_whitespace()).arg("--run-dir").arg(&dir);
    let mut run = run.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let watched = watch(run.stdout.take().context("digits has no output")?);
    run.kill()?;
    run.wait()?;
    watched?;

    let commits = burn::commit_times(&dir)?;
    let first = commits.first().context("digits committed no step")?;
    let warm = &commits[commits.partition_point(|time| *time < first + 1.0)..];
    ensure!(warm.len() > 1, "digits committed only {} steps", commits.len());
    Ok((warm.len() - 1) as f64 / (warm[warm.len() - 1] - warm[0]))
}

/// Waits until the run trains, and then reads its dashboard each second if it has one.
fn watch(output: impl Read) -> Result<()> {
    let (mut lines, mut address) = (BufReader::new(output).lines(), None);
    loop {
        let line = lines.next().context("digits ended before it trained")??;
        if let Some(url) = line.strip_prefix("the dashboard is at http://") {
            address = Some(url.trim_end_matches('/').to_owned());
        } else if line.starts_with("training steps") {
            break;
        }
    }
    for _ in 0..=SECONDS {
        std::thread::sleep(Duration::from_secs(1));
        for (address, path) in address.iter().flat_map(|it| [(it, "data.json"), (it, "metrics")]) {
            let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
            stream
                .write_all(format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())?;
            stream.read_to_string(&mut answer)?;
            ensure!(answer.starts_with("HTTP/1.1 200"), "/{path} answers {answer}");
        }
    }
    Ok(())
}
