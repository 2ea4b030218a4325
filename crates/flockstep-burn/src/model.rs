//! One replica's module, and the committed values of its buffers.
//!
//! # Invariants
//!
//! 1. A lazy parameter's first value depends on the run's seed and on its path alone, and not on
//!    the device: it is always drawn on the CPU.
//! 2. Between calls, the module's buffers are the committed ones and none has an update pending.
//! 3. The paths of a tied parameter hold one tensor.
//! 4. On the CPU, parameters are contiguous however they got their value. Kernels may add in
//!    another order for other strides, and a replica that was loaded must match one that was not.
//! 5. On a GPU, parameters come to the host only to be saved, sent or hashed.

use std::collections::BTreeMap;
use std::ops::Deref;

use burn::module::Module;
use burn::tensor::{Device, TensorData, Transaction};
use flockstep_core::{Context, Digest, Tensors, WorkloadError, derive_seed};

use crate::backend::Backend;
use crate::error::RunError;
use crate::host::{from_host, portable, to_host};
use crate::inventory::{Inventory, Item, Role};
use crate::walk::{self, Site, Value};

/// Tensors' values, by their index in the [`Inventory`].
pub(crate) type Values = BTreeMap<usize, TensorData>;

/// A Burn module that is the same on every worker. It dereferences to the module.
#[derive(Debug)]
pub struct Model<M> {
    /// It steps out while it is updated, so that its tensors have one owner and change in place.
    module: Option<M>,
    buffers: Values,
    pub(crate) inventory: Inventory,
    pub(crate) backend: Backend,
    pub(crate) seed: u64,
    pub(crate) steps_are_whole: bool,
}

impl<M: Module> Model<M> {
    /// Builds a module on the run's device, with Burn's generator seeded from the run's seed. For a
    /// GPU it is first built on the CPU, whose weights it gets, so that all devices start alike.
    ///
    /// Each parameter that Burn initialises lazily gets a seed of its own from its path, so adding
    /// a layer or reordering fields leaves the others as they were.
    pub fn init(context: &Context, build: impl Fn(&Device) -> M) -> Result<Self, WorkloadError> {
        Self::try_init(context, |device| Ok(build(device)))
    }

    /// As [`init`](Self::init), for a `build` that can fail, such as one that loads weights.
    pub fn try_init(
        context: &Context,
        build: impl Fn(&Device) -> Result<M, WorkloadError>,
    ) -> Result<Self, WorkloadError> {
        let (backend, seed) = (Backend::open(context)?, context.seed());
        let build_on = |device: &Device| {
            let module = backend.seeded(derive_seed(seed, "model", &[]), || build(device))?;
            walk::visit(&module, |path, site| {
                let seed = derive_seed(seed, &format!("parameter {path}"), &[]);
                backend.seeded(seed, || site.dtype());
            });
            Ok::<_, WorkloadError>((Inventory::of(&module)?, module))
        };
        backend.watch(|| {
            let (mut inventory, mut module) = build_on(&Device::flex().autodiff())?;
            let values =
                read(&inventory, &module, |item| item.role != Role::Frozen || backend.is_gpu())?;
            // Moving the module would do, but Burn cannot move booleans from the CPU to a GPU.
            if backend.is_gpu() {
                let first = inventory;
                (inventory, module) = build_on(&backend.training)?;
                inventory.check_like(&first)?;
            }
            let (module, buffers, backend) = (Some(module), Values::new(), backend.clone());
            let steps_are_whole = context.micro_batches_per_update() == 1;
            let mut model = Self { module, buffers, inventory, backend, seed, steps_are_whole };
            model.commit(values);
            Ok(model)
        })
    }

    /// Returns the buffers that forward passes have changed, and puts the committed ones back.
    pub(crate) fn rewind(&mut self) -> Result<Values, RunError> {
        if self.buffers.is_empty() {
            return Ok(Values::new());
        }
        // A `RunningState` holds its update back until `valid` or the next forward pass.
        let mut changed = read(&self.inventory, &self.valid(), Item::is_buffer)?;
        changed.retain(|index, data| data.as_bytes() != self.buffers[index].as_bytes());
        if !changed.is_empty() {
            self.commit(
                changed.keys().map(|&index| (index, self.buffers[&index].clone())).collect(),
            );
        }
        changed.iter().try_for_each(|(&index, data)| self.inventory.items()[index].check(data))?;
        Ok(changed)
    }

    /// The committed value of the buffer at `index`.
    pub(crate) fn buffer(&self, index: usize) -> &TensorData {
        &self.buffers[&index]
    }

    /// Lets `step` update the module's parameters.
    pub(crate) fn optimize(&mut self, step: impl FnOnce(M) -> M) {
        let Self { module, inventory, backend, .. } = self;
        // The optimizer updates only the first path of a tied parameter, and may leave any strides.
        let tidy = |id| {
            let (_, item) = inventory.find(id)?;
            let in_order = Value { data: None, trainable: true };
            (item.role == Role::Parameter && !backend.is_gpu()).then_some(in_order)
        };
        *module = module.take().map(|module| walk::replace(step(module), tidy));
    }

    /// Gives tensors new `values`, which have their types and shapes.
    pub(crate) fn commit(&mut self, mut values: Values) {
        let Self { module, inventory, buffers, .. } = self;
        let new = |id| {
            let (index, item) = inventory.find(id)?;
            let data = values.remove(&index)?;
            if item.is_buffer() {
                buffers.insert(index, data.clone());
            }
            Some(Value { data: Some(data), trainable: item.role == Role::Parameter })
        };
        *module = module.take().map(|module| walk::replace(module, new));
    }

    /// The frozen parameters or all the rest, each under its first path and as Burn would save it.
    pub(crate) fn save(&self, frozen: bool) -> Result<Tensors, RunError> {
        let mut tensors = Vec::new();
        self.inventory.visit(&**self, |_, item, site| {
            if (item.role == Role::Frozen) == frozen {
                tensors.push(named(&item.path, &site.saved()));
            }
        });
        tensors.into_iter().collect()
    }

    /// The values to [`commit`](Self::commit) to restore what was [saved](Self::save).
    pub(crate) fn parse(&self, mut tensors: Tensors, frozen: bool) -> Result<Values, RunError> {
        let mut values = Vec::new();
        self.inventory.visit(&**self, |index, item, site| {
            if (item.role == Role::Frozen) == frozen {
                values
                    .push(parse(tensors.remove(&item.path), item, site).map(|data| (index, data)));
            }
        });
        let values = values.into_iter().collect::<Result<_, _>>()?;
        tensors.into_keys().next().map_or(Ok(values), |path| Err(RunError::Unexpected(path)))
    }

    /// The later paths of tied tensors, each with its first. One that Burn saves in another layout
    /// than the first is no alias.
    pub(crate) fn aliases(&self) -> BTreeMap<String, String> {
        let (mut firsts, mut aliases) = (BTreeMap::new(), BTreeMap::new());
        walk::visit(&**self, |path, site| {
            let Some((index, item)) = self.inventory.find(site.id()) else { return };
            let saved = site.saved();
            let likeness = (saved.shape().to_vec(), Digest::of(saved.as_bytes()));
            if *firsts.entry(index).or_insert(likeness.clone()) == likeness && item.path != path {
                aliases.insert(path.into(), item.path.clone());
            }
        });
        aliases
    }

    /// Every tensor under every path, as Burn's own stores would save it.
    pub(crate) fn weights(&self) -> Result<Tensors, RunError> {
        let mut tensors = Vec::new();
        walk::visit(&**self, |path, site| tensors.push(named(path, &site.saved())));
        tensors.into_iter().collect()
    }

    /// A hash of the frozen parameters, if there are any.
    pub(crate) fn frozen_digest(&self) -> Option<Digest> {
        let mut parts = Vec::new();
        self.inventory.visit(&**self, |_, item, site| {
            if item.role == Role::Frozen {
                let bits = Digest::of(site.data().as_bytes());
                parts.push(format!("{} {} {:?} {bits}", item.path, item.dtype.name(), item.shape));
            }
        });
        (!parts.is_empty()).then(|| Digest::of_parts(parts))
    }
}

/// The values of the `wanted` tensors, after one wait for the device.
fn read(
    inventory: &Inventory,
    module: &impl Module,
    wanted: impl Fn(&Item) -> bool,
) -> Result<Values, RunError> {
    let (mut indices, mut transaction) = (Vec::new(), Transaction::default());
    inventory.visit(module, |index, item, site| {
        if wanted(item) {
            indices.push(index);
            transaction = site.enlist(std::mem::take(&mut transaction));
        }
    });
    let values = transaction.try_execute().map_err(|error| RunError::Device(error.to_string()))?;
    Ok(indices.into_iter().zip(values.into_iter().map(portable)).collect())
}

fn parse(
    tensor: Option<flockstep_core::Tensor>,
    item: &Item,
    site: &dyn Site,
) -> Result<TensorData, RunError> {
    let path = || item.path.clone();
    let tensor = tensor.ok_or_else(|| RunError::Missing(path()))?;
    let saved = from_host(&tensor).map_err(|cause| RunError::Tensor { path: path(), cause })?;
    item.check_shape(&saved, &item.saved_shape)?;
    Ok(site.loaded(saved))
}

fn named(path: &str, data: &TensorData) -> Result<(String, flockstep_core::Tensor), RunError> {
    let tensor = to_host(data).map_err(|cause| RunError::Tensor { path: path.into(), cause })?;
    Ok((path.into(), tensor))
}

impl<M> Deref for Model<M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.module.as_ref().expect("an update that panics ends its worker")
    }
}
