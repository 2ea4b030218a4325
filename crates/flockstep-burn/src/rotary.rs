//! Burn's rotary encoding computes its table in the device's own type. In `bf16` most positions past
//! 256 would then share a row, so the table must come from the CPU.

use std::cell::Cell;

use burn::module::{Module, ModuleVisitor};
use burn::nn::RotaryEncoding;
use burn::tensor::{Device, Tensor};

use crate::error::SetupError;

thread_local! {
    static WAS_USED: Cell<bool> = const { Cell::new(false) };
}

/// The encoding that `build` makes on `device`, with a table that is computed in `f32` and then
/// rounded. `--precision bf16` refuses a model whose encodings are made without it.
///
/// ```
/// use flockstep_burn::burn::{nn::RotaryEncodingConfig, tensor::Device};
///
/// # let device = &Device::flex();
/// let rope = flockstep_burn::rotary(device, |on| RotaryEncodingConfig::new(2048, 64).init(on));
/// ```
pub fn rotary(device: &Device, build: impl Fn(&Device) -> RotaryEncoding) -> RotaryEncoding {
    WAS_USED.set(true);
    let mut encoding = build(device);
    encoding.freq_complex =
        Tensor::from_data(build(&Device::flex()).freq_complex.into_data(), device);
    encoding
}

/// Runs `build`, and refuses a module that has a rotary encoding unless [`rotary`] was called.
pub(crate) fn insist<M: Module, E: From<SetupError>>(
    build: impl FnOnce() -> Result<M, E>,
) -> Result<M, E> {
    WAS_USED.set(false);
    let (module, mut finder) = (build()?, Finder(false));
    module.visit(&mut finder);
    if finder.0 && !WAS_USED.get() { Err(SetupError::RoundedRotary.into()) } else { Ok(module) }
}

struct Finder(bool);

impl ModuleVisitor for Finder {
    fn enter_module(&mut self, _field: &str, container: &str) {
        self.0 |= container == "Struct:RotaryEncoding";
    }
}
