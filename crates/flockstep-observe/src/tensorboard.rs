//! TensorBoard's event file.
//!
//! Invariant: its bytes are a pure function of the journal. Each scheduler writes them all, each at
//! its own offset, so a crash leaves no gap and a reader that has the file open sees it only grow.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use flockstep_core::Event;
use prost::Message;

use crate::journal::Line;
use crate::view::is_count;

const FILE: &str = "events.out.tfevents.0.flockstep";
/// `SessionLog.START`, at which a reader forgets this step and later ones.
const START: i32 = 1;

#[derive(Message)]
struct Record {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Scalars>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Scalars {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Debug)]
pub(crate) struct TensorBoard {
    file: File,
    offset: u64,
}

impl TensorBoard {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let file = File::options().write(true).create(true).truncate(false).open(folder.join(FILE));
        let mut board = Self { file: file?, offset: 0 };
        let version = Record { file_version: Some("brain.Event:2".into()), ..Record::default() };
        board.append(&frame(version)).map(|()| board)
    }

    /// Takes the journal's next `lines`.
    pub(crate) fn write(&mut self, lines: &[Line]) -> io::Result<()> {
        self.append(&Vec::from_iter(lines.iter().filter_map(record).map(frame)).concat())
    }

    /// Cuts off what the journal, which has been read to its end, no longer has.
    pub(crate) fn trim(&self) -> io::Result<()> {
        self.file.set_len(self.offset)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(())
    }
}

fn record(&Line { time, ref event, took }: &Line) -> Option<Record> {
    let scalar = |tag: String, value: f64| Scalar { tag, value: Some(value as f32) };
    let at = |step| Record { wall_time: time, step, ..Record::default() };
    let (step, values) = match event {
        Event::TrainingStarted { step, .. } => {
            let session_log = Some(SessionLog { status: START });
            return Some(Record { session_log, ..at(step.saturating_add(1)) });
        }
        Event::StepCommitted { step, loss, samples, workers, metrics, .. } => {
            let own = [
                ("train/loss", *loss),
                ("run/samples_per_second", took.map(|seconds| *samples as f64 / seconds)),
                ("run/workers", Some((*workers).into())),
            ];
            let own = own.into_iter().filter_map(|(tag, it)| Some(scalar(tag.into(), it?)));
            let more = metrics.iter().map(|(name, &it)| scalar(format!("train/{name}"), it));
            (step, own.chain(more).collect())
        }
        Event::StepLogged { step, values } => {
            (step, values.iter().map(|(name, &it)| scalar(format!("train/{name}"), it)).collect())
        }
        Event::Evaluated { step, metrics } => {
            let metrics = metrics.iter().filter(|(name, _)| !is_count(name));
            (step, metrics.map(|(name, &it)| scalar(format!("eval/{name}"), it)).collect())
        }
        _ => return None,
    };
    Some(Record { summary: Some(Scalars { values }), ..at(*step) })
}

/// A TFRecord: the length and the bytes, each followed by its masked CRC-32C.
fn frame(record: Record) -> Vec<u8> {
    let sum =
        |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let bytes = record.encode_to_vec();
    let length = (bytes.len() as u64).to_le_bytes();
    [&length[..], &sum(&length), &bytes, &sum(&bytes)].concat()
}
