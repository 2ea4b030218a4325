//! How the toy learns when to be slow, to wait, or to go wrong.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use flockstep::{Context, WorkloadError};
use serde::{Deserialize, Serialize};

/// A call that a worker is about to run. It waits for the director's [`Verdict`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The worker's process.
    pub pid: u32,
    /// What was called.
    pub point: Point,
}

/// A method of the workload.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are named after the methods and their arguments")]
pub enum Point {
    Compute { step: u64, index: u32, samples: Vec<u64> },
    Apply { step: u64 },
    Snapshot,
    Load,
    TakeOver,
}

impl Call {
    /// The step and the index of the micro-batch, if one is computed.
    pub fn micro_batch(&self) -> Option<(u64, u32)> {
        match self.point {
            Point::Compute { step, index, .. } => Some((step, index)),
            _ => None,
        }
    }

    /// Whether this computes a micro-batch of `step`.
    pub fn computes(&self, step: u64) -> bool {
        self.micro_batch().is_some_and(|(of, _)| of == step)
    }
}

/// What becomes of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// It runs as usual.
    Go,
    /// It returns an error.
    Fail,
    /// It panics.
    Panic,
    /// It never returns.
    Hang,
    /// A micro-batch has a loss of NaN, and a finite gradient.
    NanLoss,
    /// A micro-batch has a NaN in its gradient, and a finite loss.
    NanGradient,
    /// A micro-batch silently has one other bit in its gradient: the one of this number.
    Flip(u8),
    /// An update silently changes the last bit of the unused parameter, which only a digest shows.
    Corrupt,
}

pub(super) struct Script {
    compute_time: Duration,
    fault: Option<(u64, Verdict)>,
    director: Option<PathBuf>,
    line: Option<BufReader<UnixStream>>,
}

impl Script {
    pub(super) fn new(context: &Context) -> Result<Self, WorkloadError> {
        let milliseconds = context.operational("compute-ms")?.unwrap_or(0.0);
        let step = context.operational("fault-step")?.unwrap_or(1);
        Ok(Self {
            compute_time: Duration::try_from_secs_f64(milliseconds / 1e3)
                .map_err(|error| WorkloadError::usage(format!("--set compute-ms: {error}")))?,
            fault: context.operational("fault")?.map(|verdict| (step, verdict)),
            director: context.path("director")?,
            line: None,
        })
    }

    /// Carries out the verdict on `point`, or returns it if that is for the model to do.
    pub(super) fn ask(&mut self, point: Point) -> Result<Verdict, WorkloadError> {
        let call = Call { pid: std::process::id(), point };
        let verdict = match (self.fault, self.director.clone()) {
            (Some((step, verdict)), _) if call.micro_batch() == Some((step, 0)) => verdict,
            (_, Some(director)) => self.ask_director(&director, &call)?,
            _ => Verdict::Go,
        };
        if call.micro_batch().is_some() {
            std::thread::sleep(self.compute_time);
        }
        match verdict {
            Verdict::Fail => Err(WorkloadError::failed("the toy was told to fail")),
            Verdict::Panic => panic!("the toy was told to panic"),
            Verdict::Hang => loop {
                std::thread::park();
            },
            _ => Ok(verdict),
        }
    }

    fn ask_director(&mut self, director: &Path, call: &Call) -> io::Result<Verdict> {
        let line = match &mut self.line {
            Some(line) => line,
            none => none.insert(BufReader::new(UnixStream::connect(director)?)),
        };
        line.get_mut().write_all((serde_json::to_string(call)? + "\n").as_bytes())?;
        let mut answer = String::new();
        line.read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer)?)
    }
}
