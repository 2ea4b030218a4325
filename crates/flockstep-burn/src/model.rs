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
//! 6. Under `--precision bf16`, the user's code runs on a rounded copy, which follows each change.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{DType, Device, TensorData};
use flockstep_core::{Context, Digest, Tensors, WorkloadError, derive_seed};

use crate::backend::{Backend, Sharing};
use crate::error::RunError;
use crate::host::{from_host, to_host};
use crate::inventory::{Inventory, Item, Role};
use crate::readings::Readings;
use crate::rotary;
use crate::walk::{self, Elements, Site, Value};

/// Tensors' values, by their index in the [`Inventory`].
pub(crate) type Values = BTreeMap<usize, TensorData>;
/// The same for buffers that are still on the device.
pub(crate) type Buffers = BTreeMap<usize, Arc<dyn Site>>;

/// A Burn module that is the same on every worker. It dereferences to the module.
pub struct Model<M> {
    /// It steps out while it is updated, so that its tensors have one owner and change in place.
    module: Option<M>,
    rounded: Option<M>,
    /// Those of the [active](Self::active) module.
    buffers: Buffers,
    pub(crate) inventory: Inventory,
    pub(crate) backend: Backend,
    pub(crate) seed: u64,
    pub(crate) batch_size: u32,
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
            Ok::<_, WorkloadError>(module)
        };
        backend.watch(|| {
            let on_cpu = || build_on(&Device::flex().autodiff());
            let mut module =
                if backend.narrow.is_some() { rotary::insist(on_cpu) } else { on_cpu() }?;
            backend.set_precision(context)?;
            let mut inventory = Inventory::of(&module)?;
            let values =
                read(&inventory, &module, |item| item.role != Role::Frozen || backend.is_gpu())?;
            // Moving the module would do, but Burn cannot move booleans from the CPU to a GPU.
            if backend.is_gpu() {
                module = build_on(&backend.training)?;
                inventory = inventory.in_twin(&module)?;
            }
            let mut model = Self {
                module: Some(module),
                rounded: None,
                buffers: Buffers::new(),
                inventory,
                backend: backend.clone(),
                seed,
                batch_size: context.micro_batch_size(),
                steps_are_whole: context.micro_batches_per_update() == 1,
            };
            model.commit(values);
            Ok(model)
        })
    }

    /// The module that the user's code runs on.
    pub(crate) fn active(&self) -> &M {
        self.rounded.as_ref().unwrap_or(self)
    }

    /// The committed buffers.
    pub(crate) fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// Runs `work` with Burn's generators starting from `seed`, and [rewinds](Self::rewind), even if
    /// it has failed.
    pub(crate) fn run<T>(
        &mut self,
        seed: u64,
        sharing: &Sharing,
        work: impl Fn(&M) -> Result<T, WorkloadError>,
    ) -> Result<(T, Buffers), WorkloadError> {
        if self.backend.may_share(sharing) {
            let result = sharing.run(|| work(self.active()));
            let buffers = self.rewind();
            if let Some(result) = result {
                return Ok((result?, buffers?));
            }
        }
        let result = self.backend.seeded(seed, || work(self.active()));
        let buffers = self.rewind();
        Ok((result?, buffers?))
    }

    /// Returns the buffers as forward passes have left them, and puts the committed ones back.
    pub(crate) fn rewind(&mut self) -> Result<Buffers, RunError> {
        if self.buffers.is_empty() {
            return Ok(Buffers::new());
        }
        // A `RunningState` holds its update back until `valid` or the next forward pass.
        let left = self.hold_buffers(&self.active().valid());
        let Self { module, rounded, inventory, buffers, .. } = self;
        let committed = |id| {
            let held = Arc::clone(buffers.get(&inventory.find(id)?.0)?);
            Some(Value { elements: Elements::Held(held), trainable: false })
        };
        let active = if rounded.is_some() { rounded } else { module };
        *active = active.take().map(|module| walk::replace(module, committed));
        let form = |site: &Arc<dyn Site>| (site.dtype().name(), site.shape());
        match left.iter().find(|(index, site)| form(site) != form(&buffers[index])) {
            None => Ok(left),
            Some((&index, site)) => {
                let [found, expected] =
                    [site, &buffers[&index]].map(form).map(|(of, shape)| format!("{of} {shape:?}"));
                let path = inventory.items()[index].path.clone();
                Err(RunError::Changed { path, found, expected })
            }
        }
    }

    /// Lets `step` update the module's parameters, and commits new `buffers`.
    pub(crate) fn update(&mut self, step: impl FnOnce(M) -> M, buffers: Values) {
        let Self { module, rounded, inventory, backend, .. } = self;
        *rounded = None;
        // The optimizer updates only the first path of a tied parameter, and may leave any strides.
        let tidy = |id| {
            let (_, item) = inventory.find(id)?;
            let in_order = Value { elements: Elements::InOrder, trainable: true };
            (item.role == Role::Parameter && !backend.is_gpu()).then_some(in_order)
        };
        *module = module.take().map(|module| walk::replace(step(module), tidy));
        self.commit(buffers);
    }

    /// Gives tensors new `values`, which have their types and shapes.
    pub(crate) fn commit(&mut self, mut values: Values) {
        let Self { module, inventory, .. } = self;
        let new = |id| {
            let (index, item) = inventory.find(id)?;
            let elements = Elements::Data(values.remove(&index)?);
            Some(Value { elements, trainable: item.role == Role::Parameter })
        };
        *module = module.take().map(|module| walk::replace(module, new));
        self.rounded = self.backend.narrow.map(|dtype| self.round_to(dtype));
        self.buffers = self.hold_buffers(self.active());
    }

    fn round_to(&self, dtype: DType) -> M {
        let rounded = |id| {
            let (_, item) = self.inventory.find(id).filter(|(_, item)| item.dtype == DType::F32)?;
            Some(Value { elements: Elements::Cast(dtype), trainable: item.role == Role::Parameter })
        };
        // A mere clone would share its running statistics.
        walk::replace(self.valid().train(), rounded)
    }

    fn hold_buffers(&self, module: &M) -> Buffers {
        let mut buffers = Buffers::new();
        self.inventory.visit(module, |index, item, site| {
            if item.is_buffer() {
                buffers.insert(index, site.hold());
            }
        });
        buffers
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
    let (mut indices, mut readings) = (Vec::new(), Readings::default());
    inventory.visit(module, |index, item, site| {
        if wanted(item) {
            indices.push(index);
            site.ask(&mut readings);
        }
    });
    Ok(indices.into_iter().zip(readings.read()?.into_vec()).collect())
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

impl<M: fmt::Debug> fmt::Debug for Model<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.module.fmt(f)
    }
}
