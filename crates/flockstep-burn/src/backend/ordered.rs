//! Starts a GPU so that it adds floats in a fixed order.
//!
//! Burn's `sum` and `scatter` use atomic additions wherever a device says that it has them, and those
//! land in any order. For other devices it has kernels that repeat their bits. It has no setting to
//! choose those, so the device is made to say that it has none.

use std::any::TypeId;
use std::sync::Arc;

use burn_cubecl::kernel::matmul::MatmulStrategy;
use burn_cubecl::{Cube, CubeBackend};
use cubecl::client::Client;
use cubecl::features::AtomicUsage;
use cubecl::ir::{DeviceProperties, FloatKind, Type};
use cubecl::server::Server;
use cubecl_common::device::{Device, DeviceService};
use cubecl_runtime::runtime::Runtime;
use parking_lot::Mutex;

const FLOATS: [FloatKind; 5] =
    [FloatKind::F16, FloatKind::BF16, FloatKind::Flex32, FloatKind::F32, FloatKind::F64];

static STARTED: Mutex<Vec<cubecl::Device>> = Mutex::new(Vec::new());

/// A client of `device`. It panics if the driver fails, as Burn does.
pub(super) fn client(device: &cubecl::Device) -> Client {
    let mut started = STARTED.lock();
    if !started.contains(device) {
        match device {
            #[cfg(feature = "cuda")]
            cubecl::Device::Cuda(device) => start::<cubecl::cuda::CudaRuntime>(device),
            #[cfg(feature = "wgpu")]
            cubecl::Device::Wgpu(device) => start::<cubecl::wgpu::WgpuRuntime>(device),
            _ => {}
        }
        started.push(device.clone());
    }
    device.client()
}

/// Why the kernels of `client` may give other bits another time, if they may.
pub(super) fn disorder(client: &Client) -> Option<&'static str> {
    let adds = |kind| client.properties().atomic_type_usage(Type::atomic(kind));
    if !matches!(MatmulStrategy::default(), MatmulStrategy::Cube) {
        Some("Burn's feature `autotune` picks kernels by their times")
    } else if TypeId::of::<Cube>() != TypeId::of::<CubeBackend>() {
        Some("Burn's feature `fusion` draws random numbers later than the code that asks for them")
    } else if FLOATS.into_iter().any(|kind| adds(kind).contains(AtomicUsage::Add)) {
        Some("the program used the GPU before Model::init could turn its atomic additions off")
    } else {
        None
    }
}

#[expect(unsafe_code, reason = "CubeCL gives no mutable access to a device's properties")]
fn start<R: Runtime>(device: &R::Device) {
    let server = R::Server::init(device.to_id());
    let properties = Arc::as_ptr(&Server::utilities(&server).properties).cast_mut();
    // SAFETY: `server` keeps the properties alive. It is not yet registered, so no other thread
    // can reach them, and this one holds no reference to them.
    let DeviceProperties { features, .. } = unsafe { &mut *properties };
    for kind in FLOATS {
        let usages = features.types.atomic.entry(Type::atomic(kind)).or_default();
        usages.remove(AtomicUsage::Add);
    }
    // It fails if the program has started the device itself, which `disorder` then tells.
    drop(Client::try_init(device.to_id(), server));
}
