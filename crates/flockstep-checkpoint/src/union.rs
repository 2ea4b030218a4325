//! A save in which each writer has only its own tensors.

use std::collections::BTreeMap;

use flockstep_core::{Tensor, Tensors};

use crate::backend::Files;
use crate::error::{Damage, Result};
use crate::manifest::{Entries, Sections};
use crate::share::{self, Outline};
use crate::{layout, parallel, weights};

/// Stores every tensor of the `sections` that is not absent, for as long as that is `wanted`.
pub(crate) fn write(
    files: &dyn Files,
    sections: [&Tensors; 3],
    wanted: &(impl Fn() -> Result<()> + Sync),
) -> Result<Sections<Entries>> {
    let sections =
        sections.map(|all| Vec::from_iter(all.iter().filter(|(_, tensor)| !tensor.is_absent())));
    sections.iter().flatten().try_for_each(|(name, tensor)| weights::check(name, tensor))?;
    let tensors = Vec::from_iter(sections.iter().flatten().map(|own| own.1));
    let sizes = |own: &Vec<(_, &Tensor)>| own.iter().map(|(_, it)| it.bytes.len()).collect();
    let cuts = layout::cut(sections.each_ref().map(sizes));

    let entries = |section: usize| {
        let entry = |&(name, tensor): &(&String, _)| {
            (name.clone(), share::entry(name, tensor, section < 2))
        };
        Entries::from_iter(sections[section].iter().map(entry))
    };
    let (chunks, mut tensors) = parallel::map_beside(
        &cuts,
        |cut| wanted().and_then(|()| share::store(files, &share::gather(cut, &tensors))),
        || Sections { model: entries(0), state: entries(1), frozen: entries(2) },
    );
    share::place(&mut tensors, &cuts, &chunks?);
    Ok(tensors)
}

/// The state that has the tensors of all `parts`. Its digest shows whether any is missing.
pub(crate) fn assemble(parts: Vec<Outline>) -> Result<Outline, Damage> {
    let mut whole =
        Outline { tensors: Sections::default(), values: BTreeMap::new(), aliases: None };
    for mut part in parts {
        for (all, own) in whole.tensors.each_mut().into_iter().zip(part.tensors.each_mut()) {
            own.values().try_for_each(|entry| entry.check())?;
            all.append(own);
        }
        whole.values.append(&mut part.values);
        whole.aliases = whole.aliases.or(part.aliases);
    }
    Ok(whole)
}
