//! Moves tensors between Burn and host memory: pooled buffers, and the tensors of a snapshot.

use burn::tensor::kind::Basic;
use burn::tensor::{BoolStore, DType, Device, Tensor, TensorData};
use flockstep_buffer::{Buffer, BufferError, Pool};
use flockstep_core::{DType as HostType, Tensor as HostTensor};

/// A tensor cannot be moved between Burn and host memory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConversionError {
    /// The elements have a type with no plain form in memory, such as a quantized one.
    #[error("{0} elements have no plain form in a buffer: cast or dequantize the tensor first")]
    Unsupported(&'static str),
    /// The elements are not of the tensor's kind: floats, integers or booleans.
    #[error("a tensor of kind {kind} cannot hold {} elements", dtype.name())]
    Kind {
        /// The tensor's kind.
        kind: &'static str,
        /// The type asked for.
        dtype: HostType,
    },
    /// The bytes do not fill the shape exactly.
    #[error("{bytes} bytes are not a tensor of {} and shape {shape:?}", dtype.name())]
    Size {
        /// The bytes given.
        bytes: usize,
        /// The type asked for.
        dtype: HostType,
        /// The shape asked for.
        shape: Vec<usize>,
    },
    /// A byte that should be a boolean is neither 0 nor 1.
    #[error("{0} is not a boolean")]
    NotBoolean(u8),
    /// The device could not be read.
    #[error("cannot read the tensor from its device: {0}")]
    Device(String),
    /// The pool has no buffer to give.
    #[error(transparent)]
    Buffer(#[from] BufferError),
}

const TYPES: [(HostType, DType); 13] = [
    (HostType::F64, DType::F64),
    (HostType::F32, DType::F32),
    (HostType::F16, DType::F16),
    (HostType::Bf16, DType::BF16),
    (HostType::I64, DType::I64),
    (HostType::I32, DType::I32),
    (HostType::I16, DType::I16),
    (HostType::I8, DType::I8),
    (HostType::U64, DType::U64),
    (HostType::U32, DType::U32),
    (HostType::U16, DType::U16),
    (HostType::U8, DType::U8),
    (HostType::Bool, DType::Bool(BoolStore::Native)),
];

/// Copies `tensor`'s elements, row-major, into a buffer from `pool`, and says what type they have.
pub fn to_buffer<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    pool: &Pool,
) -> Result<(Buffer, HostType), ConversionError> {
    let data = tensor.try_into_data().map_err(|error| ConversionError::Device(error.to_string()));
    let data = portable(data?);
    let dtype = host_type(data.dtype())?;
    Ok((pool.copy_of(data.as_bytes())?, dtype))
}

/// Copies `bytes`, such as a collective's answer, into a tensor of `dtype` and `shape` on `device`.
pub fn from_buffer<const D: usize, K: Basic>(
    bytes: &[u8],
    dtype: HostType,
    shape: [usize; D],
    device: &Device,
) -> Result<Tensor<D, K>, ConversionError> {
    let data = data_of(bytes, dtype, &shape)?;
    let element = data.dtype();
    let (kind, fits) = match K::KIND {
        burn::tensor::kind::Kind::Float => ("Float", element.is_float()),
        burn::tensor::kind::Kind::Int => ("Int", element.is_int() || element.is_uint()),
        burn::tensor::kind::Kind::Bool => ("Bool", element.is_bool()),
    };
    if !fits {
        return Err(ConversionError::Kind { kind, dtype });
    }
    if element.is_bool() {
        return Ok(Tensor::from_data(data, device));
    }
    Ok(Tensor::from_data(data, (device, element)))
}

/// `data` as the CPU backend would have it. A GPU keeps booleans in wider types.
pub(crate) fn portable(data: TensorData) -> TensorData {
    if data.dtype().is_bool() { data.convert_dtype(DType::Bool(BoolStore::Native)) } else { data }
}

/// `data` as a snapshot holds it.
pub(crate) fn to_host(data: &TensorData) -> Result<HostTensor, ConversionError> {
    let (dtype, shape) = (host_type(data.dtype())?, data.shape().to_vec());
    Ok(HostTensor { dtype, shape, bytes: data.as_bytes().to_vec().into() })
}

/// A snapshot's `tensor` as Burn takes it.
pub(crate) fn from_host(tensor: &HostTensor) -> Result<TensorData, ConversionError> {
    data_of(&tensor.bytes, tensor.dtype, &tensor.shape)
}

fn host_type(dtype: DType) -> Result<HostType, ConversionError> {
    let known = TYPES.iter().find(|(_, burn)| *burn == dtype);
    known.map(|(host, _)| *host).ok_or(ConversionError::Unsupported(dtype.name()))
}

fn data_of(bytes: &[u8], dtype: HostType, shape: &[usize]) -> Result<TensorData, ConversionError> {
    let known = TYPES.iter().find(|(host, _)| *host == dtype);
    let (_, element) = known.ok_or(ConversionError::Unsupported(dtype.name()))?;
    if shape.iter().try_fold(dtype.size(), |size, &n| size.checked_mul(n)) != Some(bytes.len()) {
        return Err(ConversionError::Size { bytes: bytes.len(), dtype, shape: shape.into() });
    }
    if dtype == HostType::Bool
        && let Some(&byte) = bytes.iter().find(|&&byte| byte > 1)
    {
        return Err(ConversionError::NotBoolean(byte));
    }
    Ok(TensorData::from_bytes_vec(bytes.to_vec(), shape.to_vec(), *element))
}
