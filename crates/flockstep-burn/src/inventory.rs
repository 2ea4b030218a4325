//! What a module holds: each distinct tensor, with its path and its role.
//!
//! # Invariants
//!
//! 1. Burn's `ParamId`s are random, so they never leave the process: whatever is stored, sent or
//!    hashed is named by path. The ids themselves are kept, because parameter groups may hold them.
//! 2. Tensors with one id are one item, under the first of their paths.
//! 3. Items are sorted by role, so a parameter's or a float buffer's index is its layout entry's.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ParamId};
use burn::tensor::{DType, TensorData};
use flockstep_core::Digest;
use flockstep_core::workload::Layout;

use crate::error::{RunError, SetupError};
use crate::walk::{self, Site};

/// What training does to a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// The optimizer updates it.
    Parameter,
    /// The forward pass may change it, and the step averages it.
    FloatBuffer,
    /// The forward pass may change it, and the step takes its first micro-batch's.
    IntegerBuffer,
    /// Nothing.
    Frozen,
}

/// One distinct tensor.
#[derive(Debug)]
pub(crate) struct Item {
    pub(crate) id: ParamId,
    pub(crate) path: String,
    pub(crate) role: Role,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// Its shape in a file or a snapshot, which for some layouts is transposed.
    pub(crate) saved_shape: Vec<usize>,
}

impl Item {
    pub(crate) fn is_buffer(&self) -> bool {
        matches!(self.role, Role::FloatBuffer | Role::IntegerBuffer)
    }

    pub(crate) fn check_shape(&self, data: &TensorData, shape: &[usize]) -> Result<(), RunError> {
        if data.dtype() == self.dtype && data.shape().as_slice() == shape {
            return Ok(());
        }
        Err(RunError::Changed {
            path: self.path.clone(),
            found: format!("{} {:?}", data.dtype().name(), data.shape().as_slice()),
            expected: format!("{} {shape:?}", self.dtype.name()),
        })
    }
}

/// A module's distinct tensors.
#[derive(Debug)]
pub(crate) struct Inventory {
    items: Vec<Item>,
    index: HashMap<ParamId, usize>,
}

impl Inventory {
    /// Takes stock of `module`, whose parameters are all initialised.
    pub(crate) fn of(module: &impl Module) -> Result<Self, SetupError> {
        let mut roles = roles(module).into_iter();
        let (mut sites, mut lossy) = (Vec::new(), None);
        walk::visit(module, |path, site| {
            let role = roles.next().unwrap_or(Role::Frozen);
            let (data, saved) = (site.data(), site.saved());
            let (id, dtype, shape) = (site.id(), data.dtype(), site.shape());
            let saved_shape = saved.shape().to_vec();
            if role != Role::Frozen
                && (saved.dtype() != dtype || site.loaded(saved).as_bytes() != data.as_bytes())
            {
                lossy.get_or_insert_with(|| path.to_owned());
            }
            let item = Item { id, path: path.into(), role, dtype, shape, saved_shape };
            sites.push((item, Digest::of(data.as_bytes()), site.has_autodiff()));
        });
        lossy.map_or(Ok(()), |path| Err(SetupError::LossyMapper(path)))?;

        let (mut items, mut firsts, mut paths) =
            (Vec::<Item>::new(), HashMap::new(), HashSet::new());
        for (item, bits, has_autodiff) in sites {
            if item.role == Role::Parameter && item.dtype != DType::F32 {
                return Err(SetupError::NotF32 { path: item.path, dtype: item.dtype });
            }
            if item.role == Role::Parameter && !has_autodiff {
                return Err(SetupError::NoAutodiff(item.path));
            }
            let likeness = (item.role, item.dtype, item.shape.clone(), bits);
            match firsts.get(&item.id) {
                Some((_, first)) if *first == likeness => {}
                Some(&(index, _)) => {
                    let first = items.swap_remove(index).path;
                    return Err(SetupError::FalseTie { first, second: item.path });
                }
                None if !paths.insert(item.path.clone()) => {
                    return Err(SetupError::SamePath(item.path));
                }
                None => {
                    firsts.insert(item.id, (items.len(), likeness));
                    items.push(item);
                }
            }
        }
        items.sort_by_key(|item| item.role);
        let index = items.iter().enumerate().map(|(index, item)| (item.id, index)).collect();
        Ok(Self { items, index })
    }

    /// The same stock in `twin`, which is another build of the module, with other ids.
    pub(crate) fn in_twin(mut self, twin: &impl Module) -> Result<Self, SetupError> {
        let mut sites = HashMap::new();
        walk::visit(twin, |path, site| {
            drop(sites.insert(path.to_owned(), (site.id(), site.shape())))
        });
        for item in &mut self.items {
            let alike = sites.get(&item.path).filter(|(_, shape)| *shape == item.shape);
            item.id = alike.ok_or(SetupError::Unlike)?.0;
        }
        self.index = self.items.iter().enumerate().map(|(index, item)| (item.id, index)).collect();
        let is_known = sites.values().all(|(id, _)| self.index.contains_key(id));
        (is_known && self.index.len() == self.items.len()).then_some(self).ok_or(SetupError::Unlike)
    }

    pub(crate) fn items(&self) -> &[Item] {
        &self.items
    }

    /// The items that have `role`, with their indices.
    pub(crate) fn with_role(&self, role: Role) -> impl Iterator<Item = (usize, &Item)> {
        self.items.iter().enumerate().filter(move |(_, item)| item.role == role)
    }

    /// The item that has `id`, with its index.
    pub(crate) fn find(&self, id: ParamId) -> Option<(usize, &Item)> {
        self.index.get(&id).map(|&index| (index, &self.items[index]))
    }

    /// Calls `each` once for each item, with its index and its tensor in `module`.
    pub(crate) fn visit(
        &self,
        module: &impl Module,
        mut each: impl FnMut(usize, &Item, &dyn Site),
    ) {
        walk::visit(module, |path, site| {
            if let Some((index, item)) = self.find(site.id()).filter(|(_, item)| item.path == path)
            {
                each(index, item, site);
            }
        });
    }

    pub(crate) fn layout(&self) -> Layout {
        let entries =
            |role| self.with_role(role).map(|(_, item)| (item.path.clone(), item.shape.clone()));
        Layout::new(entries(Role::Parameter), entries(Role::FloatBuffer))
    }
}

/// The role of each tensor, in the order of [`walk::visit`].
///
/// A visitor sees a frozen `Param` and a `RunningState` alike. They differ in that only the first
/// can be made to require a gradient, which this tries on a copy.
fn roles(module: &impl Module) -> Vec<Role> {
    let copy = module.valid().train();
    let mut trainable = Vec::new();
    walk::visit(&copy, |_, site| trainable.push(site.requires_grad()));
    let mut trainable = trainable.into_iter();
    let mut roles = Vec::new();
    walk::visit(&copy.set_require_grad(true), |_, site| {
        roles.push(match (trainable.next(), site.dtype()) {
            (_, DType::QFloat(_)) => Role::Frozen,
            (_, dtype) if !dtype.is_float() => Role::IntegerBuffer,
            (Some(true), _) => Role::Parameter,
            _ if site.requires_grad() => Role::Frozen,
            _ => Role::FloatBuffer,
        });
    });
    roles
}
