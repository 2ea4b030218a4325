//! `--init`: a run's first weights, from a safetensors file.

use flockstep_core::workload::{Role, Section};
use flockstep_core::{Context, DType, Snapshot, Tensors, Workload, WorkloadError};

/// The names that a message lists before it says how many more there are.
const NAMES_SHOWN: usize = 8;

/// Loads the run's file, if it has one, into a workload that has just been built. The file must have
/// every tensor of the model and no other, though a tied one may be under any of its names.
pub fn load(workload: &mut dyn Workload, context: &Context) -> Result<(), WorkloadError> {
    let Some(path) = context.init() else { return Ok(()) };
    let unfit = |cause| WorkloadError::usage(format_args!("--init {}: {cause}", path.display()));
    let mut given = flockstep_checkpoint::read_weights(path)
        .map_err(|error| WorkloadError::usage(format_args!("--init: {error}")))?;
    let (mut snapshot, mut constants) = (workload.snapshot()?, workload.constants()?);
    for (alias, name) in &constants.aliases {
        let Some(tied) = given.remove(alias) else { continue };
        if *given.entry(name.clone()).or_insert_with(|| tied.clone()) != tied {
            return Err(unfit(format!("{name} and {alias} differ, but the model ties them")));
        }
    }
    let is_held =
        |name: &String| snapshot.model.contains_key(name) || constants.frozen.contains_key(name);
    if !given.keys().all(is_held) {
        // A tied tensor may be exported in a second layout too, which is no alias.
        let exported = workload.weights()?;
        given.retain(|name, _| is_held(name) || !exported.contains_key(name));
    }
    let roles = workload.spec().roles();
    let is_master = |name: &str| matches!(roles.of(Section::Model, name), Role::Master(_));
    for (name, own) in &mut snapshot.model {
        // Masters that are shared out do not exist yet, and the file may have their precision.
        if is_master(name) && given.get(name).is_none_or(|it| it.dtype != own.dtype) {
            own.dtype = DType::F32;
        }
    }
    fill([&mut snapshot.model, &mut constants.frozen], given).map_err(unfit)?;

    let mut all = Snapshot::default();
    (all.model, all.state) = (snapshot.model.clone(), constants.frozen.clone());
    let mut hashes = all.hashes();
    // The revision is the same with and without --shard, so a weight counts as its master.
    for (name, weight) in all.model.iter().filter(|it| is_master(it.0) && it.1.dtype != DType::F32)
    {
        let master = weight.clone().cast(DType::F32);
        hashes.tensors[0].insert(name.clone(), master.map(|it| it.digest(name)));
    }
    context.depends_on("init", format_args!("{:.16}", hashes.digest()));
    workload.load(snapshot)?;
    let storage = workload.storage().filter(|_| !constants.frozen.is_empty());
    storage.map_or(Ok(()), |storage| storage.load_frozen(constants.frozen))
}

/// Replaces each tensor of the `model` with the one `given` for it.
fn fill(model: [&mut Tensors; 2], mut given: Tensors) -> Result<(), String> {
    let mut missing = Vec::new();
    for (name, own) in model.into_iter().flatten() {
        let Some(tensor) = given.remove(name) else {
            missing.push(name.as_str());
            continue;
        };
        let (dtype, shape) = (tensor.dtype, tensor.shape.clone());
        *own = tensor.cast(own.dtype).filter(|_| shape == own.shape).ok_or_else(|| {
            let [found, expected] = [dtype, own.dtype].map(DType::name);
            format!("{name} is {found} {shape:?}, but the model has {expected} {:?}", own.shape)
        })?;
    }
    let unknown = Vec::from_iter(given.keys().map(String::as_str));
    let problems = [("it lacks", missing), ("the model has no", unknown)];
    let problems = problems.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| {
        let (shown, rest) = names.split_at(names.len().min(NAMES_SHOWN));
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        format!("{what} {}{more}", shown.join(", "))
    });
    let problems = Vec::from_iter(problems).join("; ");
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

#[cfg(test)]
mod tests {
    use flockstep_core::Tensor;

    use super::*;

    fn filled(given: impl IntoIterator<Item = (&'static str, Tensor)>) -> Result<Tensors, String> {
        let mut model = Tensors::from([("w".into(), Tensor::from_f32([2], &[0.0; 2]))]);
        let given = given.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
        fill([&mut model, &mut Tensors::new()], given).map(|()| model)
    }

    #[test]
    fn floats_are_converted_to_the_models_type() {
        let values = Tensor::from_f32([2], &[1.5, -0.25]);
        for dtype in [DType::F16, DType::Bf16, DType::F32, DType::F64] {
            assert_eq!(filled([("w", values.clone().cast(dtype).unwrap())]).unwrap()["w"], values);
        }
    }

    #[test]
    fn whatever_does_not_fit_is_named() {
        let (pair, column) =
            (Tensor::from_f32([2], &[0.0; 2]), Tensor::from_f32([2, 1], &[0.0; 2]));
        let integers = Tensor { dtype: DType::I32, ..pair.clone() };
        assert_eq!(filled([("v", pair)]).unwrap_err(), "it lacks w; the model has no v");
        assert_eq!(
            filled([("w", column)]).unwrap_err(),
            "w is f32 [2, 1], but the model has f32 [2]"
        );
        assert_eq!(
            filled([("w", integers)]).unwrap_err(),
            "w is i32 [2], but the model has f32 [2]"
        );
    }
}
