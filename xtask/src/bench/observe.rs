//! What it costs to look: `digits` with its metrics, its TensorBoard file and a dashboard that is
//! read as an open page and a scraper would, beside the same run with all of them off.
//!
//! Two runs that follow each other differ by several times what is to be measured, as a shared
//! machine's speed drifts. So both live at once, and are stopped and continued in turn.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{Bar, Options, Row, burn};
use crate::shell;

pub(super) const METHOD: &str = "`digits` on 2 workers, with the dashboard's data and `/metrics` \
    read once in each second of its own time, beside `--dashboard off --tensorboard false`. The two \
    runs take turns of 250 ms, by SIGSTOP, for 6 s each. Work that goes by the clock, such as the \
    workers' readings, thus counts double. No browser runs. \
    The round shown has the median ratio.";

const ROUNDS: usize = 7;
const TURN: Duration = Duration::from_millis(250);
const TURNS_A_SECOND: u32 = 4;
const SECONDS: u32 = 6;
const UNOBSERVED: &str = "--dashboard off --tensorboard false";

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let cases = [
        ("digits with metrics and the dashboard, beside neither", "", Bar::AtLeast(0.98)),
        ("digits with `--trace` too, beside neither", "--trace", Bar::None),
    ];
    let mut rows = Vec::new();
    for (name, flags, bar) in cases.into_iter().filter(|(name, ..)| options.wants(name)) {
        let digits = burn::build(&[])?.join("digits");
        let rounds = (0..ROUNDS).map(|_| round(&digits, flags)).collect::<Result<_>>()?;
        rows.push(Row::of_middle_round(name, rounds, "steps/s", bar));
    }
    Ok(rows)
}

/// The steps a second of a run with `flags`, and of one that is not observed.
fn round(digits: &Path, flags: &str) -> Result<(f64, f64)> {
    let mut runs = [Run::start(digits, "on", flags)?, Run::start(digits, "off", UNOBSERVED)?];
    let served = runs.each_ref().map(|run| run.dashboard.is_some());
    ensure!(served == [true, false], "only the first run should name a dashboard: {served:?}");
    for turn in 1..=SECONDS * TURNS_A_SECOND {
        for run in &mut runs {
            run.take_turn(turn % TURNS_A_SECOND == 0)?;
        }
    }
    Ok((runs[0].steps_per_second()?, runs[1].steps_per_second()?))
}

/// A run that is stopped between its turns.
struct Run {
    launcher: Child,
    output: BufReader<ChildStdout>,
    dir: PathBuf,
    dashboard: Option<String>,
    /// The launcher, the scheduler and the workers.
    processes: Vec<Pid>,
    steps_before: usize,
    running: Duration,
}

impl Run {
    fn start(digits: &Path, side: &str, flags: &str) -> Result<Self> {
        let dir = shell::target_dir().join("bench-observe").join(side);
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        let mut command = Command::new(digits);
        command.args("run --workers 2 --min-workers 2 --device cpu --steps 100000000".split(' '));
        command.args(flags.split_whitespace()).arg("--run-dir").arg(&dir);
        let mut launcher = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let mut run = Self {
            output: BufReader::new(launcher.stdout.take().context("digits has no output")?),
            processes: vec![Pid::from_child(&launcher)],
            launcher,
            dir,
            dashboard: None,
            steps_before: 0,
            running: Duration::ZERO,
        };
        run.warm_up()?;
        Ok(run)
    }

    /// Lets it train for a second, and stops it.
    fn warm_up(&mut self) -> Result<()> {
        let mut line = String::new();
        while !line.starts_with("training steps") {
            line.clear();
            ensure!(self.output.read_line(&mut line)? > 0, "digits ended before it trained");
            if let Some(url) = line.strip_prefix("the dashboard is at http://") {
                self.dashboard = url.split('/').next().map(str::to_owned);
            }
        }
        std::thread::sleep(Duration::from_secs(1));
        let events = burn::events(&self.dir)?;
        let pids = events.iter().filter_map(|event| event["pid"].as_i64()?.try_into().ok());
        self.processes.extend(pids.filter_map(Pid::from_raw));
        self.signal(Signal::STOP)?;
        self.steps_before = burn::commit_times(&self.dir)?.len();
        Ok(())
    }

    fn take_turn(&mut self, look: bool) -> Result<()> {
        let start = Instant::now();
        self.signal(Signal::CONT)?;
        if let Some(address) = self.dashboard.as_ref().filter(|_| look) {
            ["data.json", "metrics"].into_iter().try_for_each(|path| fetch(address, path))?;
        }
        std::thread::sleep(TURN.saturating_sub(start.elapsed()));
        self.signal(Signal::STOP)?;
        self.running += start.elapsed();
        Ok(())
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(self.processes.iter().try_for_each(|&pid| kill_process(pid, signal))?)
    }

    fn steps_per_second(&self) -> Result<f64> {
        let steps = burn::commit_times(&self.dir)?.len() - self.steps_before;
        Ok(steps as f64 / self.running.as_secs_f64())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.signal(Signal::CONT);
        // Its scheduler and its workers die with it.
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}

fn fetch(address: &str, path: &str) -> Result<()> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    let request = format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut answer)?;
    ensure!(answer.starts_with("HTTP/1.1 200"), "/{path} answers {answer}");
    Ok(())
}
