//! What Python may ask of a sharded pipeline.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::WorkloadError;
use flockstep_core::workload::MicroBatch;
use flockstep_data::{
    Cache, Column, DataError, Format, Pipeline, Plan, Record, Registration, Upstream,
};
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::{Value, json};

use super::order::{Order, Wanted};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Open(Box<Open>),
    Get {
        handle: usize,
        indices: Vec<u64>,
    },
    Announce {
        handle: usize,
        step: u64,
        index: u32,
        samples: Vec<u64>,
        nearby: Vec<u64>,
    },
    /// Answers with the handle of an order, for `Block`.
    Order(Wanted),
    Block {
        handle: usize,
        epoch: u64,
        lane: u32,
        number: u64,
    },
    /// One field of a row, as text or as a number. Python asks when it would have to fail itself.
    Field {
        handle: usize,
        index: u64,
        column: Value,
        number: bool,
    },
    /// Always fails, with the sample's file and line before `cause`.
    Reject {
        handle: usize,
        index: u64,
        cause: String,
    },
}

#[derive(Deserialize)]
struct Open {
    location: String,
    format: Option<Format>,
    registration: Option<String>,
    save: Option<PathBuf>,
    encoding: Option<String>,
    shard_size: u64,
    window: u32,
    cache: Option<(Option<PathBuf>, u64)>,
    options: BTreeMap<String, String>,
    timeout_ms: u64,
    attempts: u32,
}

type Opened = (Pipeline<Record>, Format);

#[derive(Default)]
pub(super) struct Service {
    pipelines: RwLock<Vec<Arc<Opened>>>,
    orders: RwLock<Vec<Order>>,
}

impl Service {
    /// The answer to one line. Samples go to `bytes`, unless they are text or rows of it.
    pub(super) fn answer(&self, request: &str, bytes: &mut Vec<u8>) -> Value {
        let request = serde_json::from_str(request)
            .map_err(|error| WorkloadError::usage(format_args!("a bad data option: {error}")));
        match request.and_then(|request| Ok(self.serve(request, bytes)?)) {
            Ok(value) => json!({ "value": value }),
            Err(error) => {
                let usage = matches!(error, WorkloadError::Usage(_));
                json!({ "error": error.to_string(), "usage": usage })
            }
        }
    }

    fn serve(&self, request: Request, bytes: &mut Vec<u8>) -> Result<Value, DataError> {
        let unknown = || WorkloadError::usage("this pipeline was opened by another process");
        let find = |handle: usize| self.pipelines.read().get(handle).cloned().ok_or_else(unknown);
        let record = |handle, index| Ok::<_, DataError>(find(handle)?.0.get(&[index])?.remove(0));
        match request {
            Request::Open(open) => self.open(*open),
            Request::Get { handle, indices } => {
                let (pipeline, format) = &*find(handle)?;
                encode(&pipeline.get(&indices)?, format, bytes)
            }
            Request::Announce { handle, step, index, samples, nearby } => {
                let mut batch = MicroBatch::default();
                (batch.step, batch.index, batch.samples, batch.nearby) =
                    (step, index, samples, nearby);
                find(handle)?.0.announce(&batch);
                Ok(Value::Null)
            }
            Request::Order(wanted) => {
                let mut orders = self.orders.write();
                orders.push(Order::new(wanted));
                Ok((orders.len() - 1).into())
            }
            Request::Block { handle, epoch, lane, number } => {
                let block =
                    self.orders.read().get(handle).ok_or_else(unknown)?.block(epoch, lane, number);
                Ok(json!([block.samples, block.nearby]))
            }
            Request::Field { handle, index, column, number } => {
                let (record, place) = (record(handle, index)?, column.as_u64());
                let name = || Column::Name(column.as_str().unwrap_or_default());
                let column = place.map_or_else(name, |place| Column::Index(place as usize));
                Ok(if number {
                    record.number(column)?.into()
                } else {
                    record.field(column)?.into()
                })
            }
            Request::Reject { handle, index, cause } => Err(record(handle, index)?.reject(cause)),
        }
    }

    fn open(&self, open: Open) -> Result<Value, DataError> {
        let upstream = |location: &str| {
            let timeout = Duration::from_millis(open.timeout_ms);
            let upstream = Upstream::new(location).timeout(timeout).attempts(open.attempts);
            let upstream = match open.cache.clone() {
                Some((Some(folder), cap)) => upstream.cache(Cache::new(folder, cap)),
                Some((None, cap)) => upstream.cache(Cache::for_user(cap)),
                None => upstream,
            };
            // The options are the data's, and a registration may lie elsewhere than in S3.
            let options = open.options.iter();
            let options =
                options.filter(|_| location == open.location || location.starts_with("s3:"));
            options.fold(upstream, |upstream, (name, value)| upstream.option(name, value))
        };
        let data = upstream(&open.location);
        let registration = match (open.format.clone(), &open.registration) {
            (Some(format), _) => {
                let plan = Plan::new(format).shard_size(open.shard_size);
                Registration::scan(data, open.encoding.iter().fold(plan, Plan::encoding))?
            }
            (None, Some(saved)) => Registration::load_from(upstream(saved), data)?,
            (None, None) => Registration::load(data)?,
        };
        open.save.iter().try_for_each(|path| registration.save(path))?;

        let (format, columns) = (registration.format().clone(), registration.columns().to_vec());
        let pipeline = Pipeline::sharded(registration).window(open.window);
        let mut pipelines = self.pipelines.write();
        let descriptor = pipeline.descriptor();
        let opened = json!({
            "handle": pipelines.len(),
            "format": format,
            "columns": columns,
            "upstream": descriptor.upstream,
            "identity": descriptor.dataset.identity,
            "shards": descriptor.dataset.shards.as_ref().map(|shards| &shards.sizes[..]),
            "runs": descriptor.dataset.shards.as_ref().map(|shards| &shards.runs[..]),
        });
        pipelines.push(Arc::new((pipeline, format)));
        Ok(opened)
    }
}

/// Tokens go as little-endian `i64`s, and JSON and MessagePack each as one array of their own.
fn encode(records: &[Record], format: &Format, bytes: &mut Vec<u8>) -> Result<Value, DataError> {
    match format {
        Format::Lines | Format::Paragraphs => return records.iter().map(Record::text).collect(),
        Format::Csv(_) => return records.iter().map(row).collect(),
        Format::Tokens(_) => {
            for record in records {
                bytes.extend(
                    record.tokens()?.into_iter().flat_map(|id| i64::from(id).to_le_bytes()),
                );
            }
        }
        Format::JsonLines | Format::JsonArray => {
            let texts = records.iter().map(Record::text).collect::<Result<Vec<_>, _>>()?;
            *bytes = format!("[{}]", texts.join(",")).into();
        }
        Format::Parquet(_) | Format::Arrow(_) | Format::WebDataset => {
            bytes.push(0xdd);
            bytes.extend((records.len() as u32).to_be_bytes());
            for record in records {
                bytes.extend(record.message_pack()?);
            }
        }
    }
    Ok(Value::Null)
}

fn row(record: &Record) -> Result<Value, DataError> {
    let fields: Vec<_> = record.fields()?.collect();
    let numbers = record
        .numbers()
        .map(Value::from)
        .unwrap_or_else(|_| (0..fields.len()).map(|column| record.number(column).ok()).collect());
    Ok(json!([fields, numbers]))
}
