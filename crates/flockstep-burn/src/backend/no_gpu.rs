//! Stands in for `gpu.rs` in a build with no GPU backend, which finds none.

use std::convert::Infallible;

use burn::tensor::Device;
use flockstep_core::config;

use super::Opened;

pub(super) struct Gpu {
    pub(super) name: config::Device,
    never: Infallible,
}

pub(super) fn cuda(_: usize) -> Vec<Gpu> {
    Vec::new()
}

pub(super) fn wgpu(_: usize) -> Vec<Gpu> {
    Vec::new()
}

impl Gpu {
    pub(super) fn open(&self) -> Result<Opened, String> {
        match self.never {}
    }
}

pub(super) fn same_card(_: &Device, _: &Device) -> bool {
    false
}
