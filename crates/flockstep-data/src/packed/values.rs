//! A table's row as a MessagePack map, after its length as a little-endian `u32`.
//!
//! A value does not depend on how its column was stored: on its width, its dictionary or its view.

use std::io::{self, Write};

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type};
use arrow_array::types::{Float16Type, Float32Type, Float64Type, UInt64Type};
use arrow_array::{
    Array, ArrayRef, RecordBatch, downcast_dictionary_array, downcast_integer_array,
    downcast_temporal_array,
};
use arrow_schema::{DataType, Fields};
use rmp::encode as pack;

use crate::format::LARGEST_SAMPLE;

pub(super) fn write_row(out: &mut Vec<u8>, batch: &RecordBatch, row: usize) -> io::Result<()> {
    let start = out.len() + 4;
    out.extend([0; 4]);
    let mut limited = Limited { end: start + LARGEST_SAMPLE, out };
    write_fields(&mut limited, batch.schema_ref().fields(), batch.columns(), row)?;
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Stops a row as soon as it is too large.
struct Limited<'a> {
    out: &'a mut Vec<u8>,
    end: usize,
}

impl Write for Limited<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.out.len() + bytes.len() > self.end {
            let limit = LARGEST_SAMPLE >> 20;
            return Err(io::Error::other(format!("a row is larger than {limit} MiB")));
        }
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_fields(
    out: &mut Limited,
    fields: &Fields,
    columns: &[ArrayRef],
    row: usize,
) -> io::Result<()> {
    pack::write_map_len(out, fields.len() as u32)?;
    fields.iter().zip(columns).try_for_each(|(field, column)| {
        let written = text(out, field.name()).and_then(|()| write(out, column, row));
        written
            .map_err(|error| io::Error::other(format!("in the column {:?}, {error}", field.name())))
    })
}

fn write(out: &mut Limited, column: &dyn Array, row: usize) -> io::Result<()> {
    if column.is_null(row) {
        return pack::write_nil(out);
    }
    match column.data_type() {
        DataType::Null => pack::write_nil(out),
        DataType::Boolean => pack::write_bool(out, column.as_boolean().value(row)),
        DataType::UInt64 => {
            Ok(pack::write_uint(out, column.as_primitive::<UInt64Type>().value(row)).map(drop)?)
        }
        DataType::Float16 => float(out, column.as_primitive::<Float16Type>().value(row).into()),
        DataType::Float32 => float(out, column.as_primitive::<Float32Type>().value(row).into()),
        DataType::Float64 => float(out, column.as_primitive::<Float64Type>().value(row)),
        DataType::Utf8 => text(out, column.as_string::<i32>().value(row)),
        DataType::LargeUtf8 => text(out, column.as_string::<i64>().value(row)),
        DataType::Utf8View => text(out, column.as_string_view().value(row)),
        DataType::Binary => binary(out, column.as_binary::<i32>().value(row)),
        DataType::LargeBinary => binary(out, column.as_binary::<i64>().value(row)),
        DataType::BinaryView => binary(out, column.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => binary(out, column.as_fixed_size_binary().value(row)),
        DataType::List(_) => list(out, &column.as_list::<i32>().value(row)),
        DataType::LargeList(_) => list(out, &column.as_list::<i64>().value(row)),
        DataType::ListView(_) => list(out, &column.as_list_view::<i32>().value(row)),
        DataType::LargeListView(_) => list(out, &column.as_list_view::<i64>().value(row)),
        DataType::FixedSizeList(..) => list(out, &column.as_fixed_size_list().value(row)),
        DataType::Struct(fields) => write_fields(out, fields, column.as_struct().columns(), row),
        DataType::Map(..) => {
            let entries = column.as_map().value(row);
            pack::write_map_len(out, entries.len() as u32)?;
            (0..entries.len()).try_for_each(|entry| {
                entries.columns().iter().try_for_each(|half| write(out, half, entry))
            })
        }
        DataType::Decimal32(..) => {
            text(out, &column.as_primitive::<Decimal32Type>().value_as_string(row))
        }
        DataType::Decimal64(..) => {
            text(out, &column.as_primitive::<Decimal64Type>().value_as_string(row))
        }
        DataType::Decimal128(..) => {
            text(out, &column.as_primitive::<Decimal128Type>().value_as_string(row))
        }
        DataType::Decimal256(..) => {
            text(out, &column.as_primitive::<Decimal256Type>().value_as_string(row))
        }
        DataType::Dictionary(..) => downcast_dictionary_array!(
            column => write(out, column.values(), column.key(row).unwrap_or_default()),
            kind => Err(unsupported(kind)),
        ),
        kind if kind.is_temporal() => time(out, column, row),
        _ => downcast_integer_array!(
            column => Ok(pack::write_sint(out, column.value(row) as i64).map(drop)?),
            kind => Err(unsupported(kind)),
        ),
    }
}

/// As ISO 8601 has it. A duration is in seconds.
fn time(out: &mut Limited, column: &dyn Array, row: usize) -> io::Result<()> {
    let kind = column.data_type();
    if let DataType::Duration(unit) = kind {
        let ticks = column.to_data().buffer::<i64>(0)[row];
        return float(out, ticks as f64 / 1000_f64.powi(*unit as i32));
    }
    let shown = downcast_temporal_array!(
        column => match kind {
            DataType::Date32 | DataType::Date64 => column.value_as_date(row).map(|it| format!("{it:?}")),
            DataType::Timestamp(_, None) => column.value_as_datetime(row).map(|it| format!("{it:?}")),
            DataType::Timestamp(..) => column.value_as_datetime(row).map(|it| format!("{it:?}Z")),
            _ => column.value_as_time(row).map(|it| format!("{it:?}")),
        },
        kind => return Err(unsupported(kind)),
    );
    text(out, &shown.ok_or_else(|| io::Error::other("a time is out of range"))?)
}

fn list(out: &mut Limited, items: &dyn Array) -> io::Result<()> {
    pack::write_array_len(out, items.len() as u32)?;
    (0..items.len()).try_for_each(|item| write(out, items, item))
}

fn float(out: &mut Limited, value: f64) -> io::Result<()> {
    match value as f32 {
        _ if value.is_nan() => Ok(pack::write_f32(out, f32::NAN)?),
        short if f64::from(short) == value => Ok(pack::write_f32(out, short)?),
        _ => Ok(pack::write_f64(out, value)?),
    }
}

fn text(out: &mut Limited, text: &str) -> io::Result<()> {
    Ok(pack::write_str(out, text)?)
}

fn binary(out: &mut Limited, bytes: &[u8]) -> io::Result<()> {
    Ok(pack::write_bin(out, bytes)?)
}

fn unsupported(kind: &DataType) -> io::Error {
    io::Error::other(format!("the type {kind} cannot be read: name the others in `columns`"))
}
