//! Walks a module's tensors with their paths, whatever their rank and kind.
//!
//! Burn's visitors and mappers are traits, because each tensor has a type of its own. These
//! adapters let the rest of the crate use closures.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter};
use burn::optim::GradientsParams;
use burn::tensor::kind::{self, Basic};
use burn::tensor::{Bool, DType, Gradients, Int, Tensor, TensorData};

use crate::host::portable;
use crate::readings::{Asked, Readings};

/// One of a module's tensors.
pub(crate) trait Site: Any + Send + Sync {
    /// The id, which tied parameters share.
    fn id(&self) -> ParamId;
    /// The type of the elements. Like the methods below, it initialises a lazy parameter.
    fn dtype(&self) -> DType;
    /// The length of each dimension.
    fn shape(&self) -> Vec<usize>;
    /// Whether a backward pass keeps a gradient for it.
    fn requires_grad(&self) -> bool;
    /// Whether its device has autodiff.
    fn has_autodiff(&self) -> bool;
    /// A copy of the elements.
    fn data(&self) -> TensorData;
    /// Adds the elements to the `readings`.
    fn ask(&self, readings: &mut Readings) -> Asked;
    /// A handle to the present elements, which copies none of them.
    fn hold(&self) -> Arc<dyn Site>;
    /// The elements of a tensor of floats, flattened and in `f32`.
    fn flat(&self) -> Option<Tensor<1>>;
    /// A copy of the elements as Burn would save them, which for some layouts is transposed.
    fn saved(&self) -> TensorData;
    /// The elements that it would have after Burn had loaded `saved`, which has its saved shape.
    fn loaded(&self, saved: TensorData) -> TensorData;
    /// Takes its gradient out of `gradients`, flattened and in `f32`.
    fn take_gradient(&self, gradients: &mut Gradients) -> Option<Tensor<1>>;
    /// The same, of `gradients` that a `TrainStep` has given.
    fn take_given(&self, gradients: &mut GradientsParams) -> Option<Tensor<1>>;
    /// Puts the flattened `gradient` into `gradients`.
    fn give_gradient(&self, gradient: Tensor<1>, gradients: &mut GradientsParams);
}

/// What only tensors of floats can do.
trait Kind: Basic + kind::Autodiff + kind::Transaction + Sized + 'static {
    fn plain<const D: usize>(tensor: Tensor<D, Self>) -> Tensor<D, Self> {
        tensor
    }

    fn floats<const D: usize>(_: Tensor<D, Self>) -> Option<Tensor<D>> {
        None
    }

    fn cast<const D: usize>(tensor: Tensor<D, Self>, _: DType) -> Tensor<D, Self> {
        tensor
    }
}

impl Kind for Int {}

impl Kind for Bool {}

impl Kind for burn::tensor::Float {
    fn plain<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
        if matches!(tensor.dtype(), DType::QFloat(_)) { tensor.dequantize() } else { tensor }
    }

    fn floats<const D: usize>(tensor: Tensor<D>) -> Option<Tensor<D>> {
        Some(tensor)
    }

    fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
        tensor.set_require_grad(false).cast(dtype)
    }
}

fn flatten<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let elements = tensor.shape().num_elements();
    tensor.without_autodiff().reshape([elements]).cast(DType::F32)
}

impl<const D: usize, K: Kind> Site for Param<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
{
    fn id(&self) -> ParamId {
        self.id
    }

    fn dtype(&self) -> DType {
        self.base().dtype()
    }

    fn shape(&self) -> Vec<usize> {
        self.base().dims().into()
    }

    fn requires_grad(&self) -> bool {
        Parameter::is_require_grad(&self.base())
    }

    fn has_autodiff(&self) -> bool {
        self.base().device().is_autodiff()
    }

    fn data(&self) -> TensorData {
        portable(self.base().into_data())
    }

    fn ask(&self, readings: &mut Readings) -> Asked {
        readings.ask(self.base())
    }

    fn hold(&self) -> Arc<dyn Site> {
        Arc::new(self.clone())
    }

    fn flat(&self) -> Option<Tensor<1>> {
        K::floats(self.base()).map(flatten)
    }

    fn saved(&self) -> TensorData {
        portable(K::plain(self.transform_for_save().base()).into_data())
    }

    fn loaded(&self, saved: TensorData) -> TensorData {
        let dtype = if saved.dtype().is_bool() { self.dtype() } else { saved.dtype() };
        let saved = Tensor::from_data(saved, (&self.base().device(), dtype));
        portable(self.clone().transform_for_load(saved, self.id).base().into_data())
    }

    fn take_gradient(&self, gradients: &mut Gradients) -> Option<Tensor<1>> {
        K::floats(self.base())?.grad_remove(gradients).map(flatten)
    }

    fn take_given(&self, gradients: &mut GradientsParams) -> Option<Tensor<1>> {
        gradients.remove::<D>(self.id).map(flatten)
    }

    fn give_gradient(&self, gradient: Tensor<1>, gradients: &mut GradientsParams) {
        gradients.register::<D>(self.id, gradient.reshape(self.base().dims()));
    }
}

/// Calls `each` with every tensor of `module` and its path, in the module's own order. A tied
/// parameter comes once for each of its paths.
pub(crate) fn visit(module: &impl Module, mut each: impl FnMut(&str, &dyn Site)) {
    module.visit(&mut Visitor { path: Vec::new(), each: &mut each });
}

struct Visitor<'a> {
    path: Vec<String>,
    each: &'a mut dyn FnMut(&str, &dyn Site),
}

impl ModuleVisitor for Visitor<'_> {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        (self.each)(&self.path.join("."), param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        (self.each)(&self.path.join("."), param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        (self.each)(&self.path.join("."), param);
    }
}

/// A tensor's new contents.
pub(crate) struct Value {
    pub(crate) elements: Elements,
    pub(crate) trainable: bool,
}

pub(crate) enum Elements {
    Data(TensorData),
    /// Those that it had when it was [held](Site::hold).
    Held(Arc<dyn Site>),
    /// Its own, in another type.
    Cast(DType),
    /// Its own, in row-major order.
    InOrder,
}

/// Gives each tensor of `module` the value that `new` has for it, if any, and gives every later
/// path of a tied parameter the very tensor of its first, so that they share one gradient.
pub(crate) fn replace<M: Module>(module: M, mut new: impl FnMut(ParamId) -> Option<Value>) -> M {
    module.map(&mut Replacer { new: &mut new, first: HashMap::new() })
}

struct Replacer<'a> {
    new: &'a mut dyn FnMut(ParamId) -> Option<Value>,
    first: HashMap<ParamId, Box<dyn Any>>,
}

impl Replacer<'_> {
    fn replace<const D: usize, K: Kind>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let id = param.id;
        param.map(|old| {
            if let Some(first) = self.first.get(&id).and_then(|first| first.downcast_ref()) {
                return Tensor::clone(first);
            }
            let tensor = match (self.new)(id) {
                None => old,
                Some(Value { elements, trainable }) => {
                    Parameter::set_require_grad(elements.in_place_of(old), trainable)
                }
            };
            self.first.insert(id, Box::new(tensor.clone()));
            tensor
        })
    }
}

impl Elements {
    fn in_place_of<const D: usize, K: Kind>(self, old: Tensor<D, K>) -> Tensor<D, K>
    where
        Tensor<D, K>: Parameter,
    {
        let (device, dtype) = (old.device(), old.dtype());
        match self {
            // A device that computes in bf16 builds its module in that, too.
            Self::Data(data) if data.dtype().is_float() => {
                let dtype = data.dtype();
                Tensor::from_data(data, (&device, dtype))
            }
            Self::Data(data) => Tensor::from_data(data, (&device, dtype)),
            Self::Held(held) => {
                let held: &dyn Any = &*held;
                held.downcast_ref::<Param<Tensor<D, K>>>().map_or(old, Param::base)
            }
            Self::Cast(dtype) => K::cast(old, dtype),
            // The CPU backend copies nothing of a tensor that is in order and not shared.
            Self::InOrder => Tensor::from_data(old.into_data(), (&device, dtype)),
        }
    }
}

impl ModuleMapper for Replacer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param)
    }
}
