//! Parquet and Arrow files, unpacked to their rows.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{DataType, Schema};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length};

use super::pieces::Reader;
use super::{CHUNK, Chunk, FREE_GROWTH, Packing, Pieces, Unpacker, values};

/// The most columns for which a piece is kept in memory.
const COLUMNS_HELD: usize = 16;
/// The most rows that are decoded at once.
const ROWS: u64 = 256;
/// What ends an Arrow stream.
const END: [u8; 4] = [0; 4];

/// Each batch, with the entry that leads to it, if one does.
type Batch = io::Result<Option<(RecordBatch, Option<u64>)>>;

/// An entry is the number of a row group.
pub(super) fn parquet(pieces: &Arc<Pieces>, names: &[String], entry: u64) -> io::Result<Unpacker> {
    let file = File(pieces.clone());
    pieces.hold(1);
    let footer = ArrowReaderMetadata::load(&file, Default::default()).map_err(|error| {
        io::Error::other(format!("it is of another kind, or was cut short ({error})"))
    })?;
    let mask = ProjectionMask::roots(footer.parquet_schema(), chosen(footer.schema(), names)?);
    let leaves = 0..footer.parquet_schema().num_columns();
    let leaves = Vec::from_iter(leaves.filter(|&leaf| mask.leaf_included(leaf)));
    pieces.hold(leaves.len().min(COLUMNS_HELD));

    let mut groups = entry as usize..footer.metadata().num_row_groups();
    let mut open = None::<parquet::arrow::arrow_reader::ParquetRecordBatchReader>;
    Ok(rows(move || {
        let mut entry = None;
        loop {
            if let Some(batch) = open.as_mut().and_then(Iterator::next) {
                return Ok(Some((batch.map_err(io::Error::other)?, entry)));
            }
            let Some(group) = groups.next() else { return Ok(None) };
            let size = batch_size(footer.metadata().row_group(group), &leaves)?;
            let builder =
                ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), footer.clone());
            let builder = builder.with_projection(mask.clone()).with_row_groups(vec![group]);
            (open, entry) = (Some(builder.with_batch_size(size).build()?), Some(group as u64));
        }
    }))
}

/// The rows of `group` that make about a chunk.
fn batch_size(group: &RowGroupMetaData, leaves: &[usize]) -> io::Result<usize> {
    let (mut packed, mut unpacked) = (0_u64, 0_u64);
    for column in leaves.iter().map(|&leaf| group.column(leaf)) {
        packed = packed.saturating_add(column.compressed_size() as u64);
        unpacked = unpacked.saturating_add(column.uncompressed_size() as u64);
    }
    let growth = Packing::Parquet.most_growth();
    if unpacked.saturating_sub(FREE_GROWTH) / growth > packed {
        let cause = format!("it unpacks to more than {growth} times its size, which is the limit");
        return Err(io::Error::other(cause));
    }
    Ok((CHUNK.saturating_mul(group.num_rows() as u64) / unpacked.max(1)).clamp(1, ROWS) as usize)
}

/// An entry is the number of a batch in Arrow's file format, and its offset in the stream format.
pub(super) fn arrow(pieces: &Arc<Pieces>, names: &[String], entry: u64) -> io::Result<Unpacker> {
    let mut magic = [0; 6];
    pieces.reader(0).read_exact(&mut magic)?;
    if &magic != b"ARROW1" {
        return stream(pieces, names, entry);
    }
    let mut file = FileReader::try_new(pieces.reader(0), None)
        .map_err(|error| io::Error::other(format!("it is damaged, or was cut short ({error})")))?;
    let columns = chosen(&file.schema(), names)?;
    if entry > 0 {
        file.set_index(entry as usize).map_err(io::Error::other)?;
    }
    let mut batches = file.zip(entry..);
    Ok(rows(move || {
        let Some((batch, number)) = batches.next() else { return Ok(None) };
        let batch = batch.and_then(|batch| batch.project(&columns)).map_err(io::Error::other)?;
        Ok(Some((batch, Some(number))))
    }))
}

fn stream(pieces: &Arc<Pieces>, names: &[String], entry: u64) -> io::Result<Unpacker> {
    let head = StreamReader::try_new(pieces.reader(0), None).map_err(|error| {
        io::Error::other(format!("it is of another kind, or is damaged ({error})"))
    })?;
    let (schema, start) = (head.schema(), head.get_ref().position);
    let columns = chosen(&schema, names)?;
    // A dictionary is sent once, ahead of all the batches that use it.
    let is_dictionary = |kind: &DataType| matches!(kind, DataType::Dictionary(..));
    let can_enter = !schema.flattened_fields().iter().any(|it| is_dictionary(it.data_type()));
    let joined = pieces.reader(0).take(start).chain(pieces.reader(entry.max(start)));
    let mut batches = StreamReader::try_new(joined, None).map_err(io::Error::other)?;
    let pieces = pieces.clone();
    Ok(rows(move || {
        let position =
            |batches: &StreamReader<io::Chain<_, Reader>>| batches.get_ref().get_ref().1.position;
        let entry = position(&batches);
        let Some(batch) = batches.next() else {
            let mut last = Vec::new();
            pieces.reader(entry).take(9).read_to_end(&mut last)?;
            return match last.len() {
                4 | 8 if last.ends_with(&END) => Ok(None),
                9 => Err(io::Error::other("more follows its end, as if two were joined")),
                _ => Err(io::Error::new(ErrorKind::UnexpectedEof, "its end is missing")),
            };
        };
        let batch = batch.and_then(|batch| batch.project(&columns)).map_err(io::Error::other)?;
        Ok(Some((batch, can_enter.then_some(entry))))
    }))
}

/// The places of the columns with these `names`, in the file's order. No names stand for all.
fn chosen(schema: &Schema, names: &[String]) -> io::Result<Vec<usize>> {
    let own = Vec::from_iter(schema.fields().iter().map(|field| field.name()));
    if let Some(name) = names.iter().find(|name| !own.contains(name)) {
        return Err(io::Error::other(format!(
            "no column is named {name:?}; the names are {own:?}"
        )));
    }
    // pandas stores the labels of its rows as such a column.
    let is_wanted = |name: &String| match names {
        [] => !name.starts_with("__index_level_"),
        _ => names.contains(name),
    };
    Ok((0..own.len()).filter(|&at| is_wanted(own[at])).collect())
}

fn rows(mut next: impl FnMut() -> Batch + Send + 'static) -> Unpacker {
    let (mut batch, mut row) = (RecordBatch::new_empty(Schema::empty().into()), 0);
    Box::new(move || {
        let mut chunk = Chunk::default();
        if row == batch.num_rows() {
            let Some(found) = next()? else { return Ok(None) };
            ((batch, chunk.entry), row) = (found, 0);
        }
        while row < batch.num_rows() && chunk.bytes.len() < CHUNK as usize {
            values::write_row(&mut chunk.bytes, &batch, row)?;
            row += 1;
        }
        Ok(Some(chunk))
    })
}

#[derive(Clone)]
struct File(Arc<Pieces>);

impl Length for File {
    fn len(&self) -> u64 {
        self.0.size
    }
}

impl ChunkReader for File {
    type T = Reader;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Reader> {
        Ok(self.0.reader(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        if length as u64 > self.0.size.saturating_sub(start) {
            return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.0.reader(start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
