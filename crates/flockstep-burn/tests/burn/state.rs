//! Snapshots restore everything, or nothing and say why.

use burn::module::{Module, ParamGroup};
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdaGradConfig, AdafactorConfig, AdamConfig, AdamWConfig, AdanConfig};
use burn::optim::{LambConfig, LionConfig, ModuleOptimizer, MuonConfig, RmsPropConfig, SgdConfig};
use flockstep::workload::Storage;
use flockstep::{Context, Snapshot, Tensor, Workload, WorkloadError};
use flockstep_burn::{Builder, Loss, Model, burn};

use crate::support::{Job, assert_says, column, context, net, numbers, step, step_at};

fn trained_by(optimizer: ModuleOptimizer) -> impl Workload {
    net(&context()).unwrap().optimizer(optimizer, 0.01).build().unwrap()
}

#[test]
fn every_optimizer_goes_on_from_a_snapshot_as_if_it_had_not_stopped() {
    let matrices = ParamGroup::from_predicate("weight");
    let optimizers = [
        SgdConfig::new().init(),
        SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init(),
        AdamConfig::new().with_amsgrad(true).init(),
        AdamWConfig::new().init(),
        AdaGradConfig::new().init(),
        AdafactorConfig::new().init(),
        AdanConfig::new().init(),
        LambConfig::new().init(),
        LionConfig::new().init(),
        RmsPropConfig::new().with_centered(true).init(),
        AdamWConfig::new().init().with_group(matrices, MuonConfig::new().build(), None),
    ];
    for (index, optimizer) in optimizers.into_iter().enumerate() {
        let (mut original, mut loaded) = (trained_by(optimizer.clone()), trained_by(optimizer));
        step(&mut loaded, 9);
        step(&mut original, 1);
        step(&mut original, 2);
        loaded.load(original.snapshot().unwrap()).unwrap();
        for next in 3..6 {
            assert_eq!(step(&mut loaded, next), step(&mut original, next), "optimizer {index}");
        }
        assert_eq!(loaded.snapshot().unwrap(), original.snapshot().unwrap(), "optimizer {index}");
    }
}

#[test]
fn the_state_of_another_optimizer_is_refused() {
    let (adamw, sgd) = (AdamWConfig::new().init(), SgdConfig::new().init());
    for (saver, loader) in [(adamw.clone(), sgd.clone()), (sgd, adamw)] {
        let mut saver = trained_by(saver);
        step(&mut saver, 1);
        let error = trained_by(loader).load(saver.snapshot().unwrap()).unwrap_err();
        assert_says(&error, "another kind of optimizer");
    }
}

#[test]
fn a_snapshot_that_does_not_fit_is_refused_and_changes_nothing() {
    const MOMENT: &str = "optimizer/input.bias/momentum.moment_2";
    let mut workload = trained_by(AdamWConfig::new().init());
    step(&mut workload, 1);
    let old = workload.snapshot().unwrap();
    step(&mut workload, 2);
    let current = workload.snapshot().unwrap();

    let mut refuses = |damage: &dyn Fn(&mut Snapshot), words| {
        let mut snapshot = old.clone();
        damage(&mut snapshot);
        assert_says(&workload.load(snapshot).unwrap_err(), words);
        assert_eq!(workload.snapshot().unwrap(), current);
    };
    let one = || Tensor::from_f32([1], &[1.0]);
    refuses(&|s| drop(s.model.remove("norm.running_var")), "has no norm.running_var");
    refuses(&|s| drop(s.model.insert("extra".into(), one())), "has extra");
    refuses(&|s| drop(s.model.insert("input.bias".into(), one())), "input.bias is f32 [1]");
    refuses(&|s| s.model.get_mut("input.bias").unwrap().bytes.truncate(3), "3 bytes");
    refuses(&|s| drop(s.state.remove(MOMENT)), "cannot restore optimizer/input.bias/");
    refuses(&|s| drop(s.state.insert("optimizer/gone/sum".into(), one())), "optimizer/gone/sum");
    refuses(&|s| s.values.values_mut().for_each(|value| *value = "u64 99".into()), "__rank");
}

/// A frozen layer, a square one that is held transposed, and a tied pair.
#[derive(Module, Debug)]
struct Mixed {
    frozen: Linear,
    transposed: Linear,
    tied: Vec<Linear>,
}

fn mixed(context: &Context) -> Result<impl Storage + use<>, WorkloadError> {
    let model = Model::init(context, |device| {
        let square = LinearConfig::new(3, 3);
        let tied = square.init(device);
        Mixed {
            frozen: LinearConfig::new(1, 3).init(device).no_grad(),
            transposed: square.with_layout(LinearLayout::Col).init(device),
            tied: vec![tied.clone(), tied],
        }
    })?;
    let loss = |model: &Mixed, x| {
        let hidden = model.transposed.forward(model.frozen.forward(x)).tanh();
        let output = model.tied.iter().fold(hidden, |x, layer| layer.forward(x));
        Ok(Loss::mean(output.square().mean()))
    };
    let rate = context.get("lr", 0.1)?;
    Builder::new(model, numbers(8), column, loss).optimizer(SgdConfig::new().init(), rate).build()
}

#[test]
fn a_snapshot_and_the_constants_make_the_exported_model() {
    let mut workload = mixed(&context()).unwrap();
    step(&mut workload, 1);
    let constants = workload.constants().unwrap();
    assert_eq!(Vec::from_iter(constants.frozen.keys()), ["frozen.bias", "frozen.weight"]);
    assert_eq!(constants.aliases["tied.1.weight"], "tied.0.weight");
    let model = constants.complete(workload.snapshot().unwrap().model);
    assert_eq!(model, workload.weights().unwrap());
}

#[test]
fn a_run_starts_from_another_runs_model_whatever_its_own_seed() {
    let mut first = Job::new(1, 2, [2, 2]);
    first.run(mixed);
    let mut second = Job::new(2, 1, [2, 2]);
    (second.config.seed, second.config.init) =
        (7, Some(first.config.run_dir.join("model.safetensors")));
    second.config.set.insert("lr".into(), 0.0.into());
    second.run(mixed);
    for name in ["frozen.weight", "transposed.weight", "tied.1.weight"] {
        assert_eq!(second.weight(name), first.weight(name), "{name}");
    }
}

#[test]
fn a_patched_rate_takes_the_place_of_the_base_rate() {
    let after = |base, patched| {
        let mut workload = net(&context())
            .unwrap()
            .optimizer(SgdConfig::new().init(), base)
            .schedule(|_| 0.5)
            .build()
            .unwrap();
        step_at(&mut workload, 1, patched).unwrap();
        workload.snapshot().unwrap()
    };
    assert_eq!(after(0.1, Some(0.02)), after(0.02, None));
    assert_ne!(after(0.1, Some(0.02)), after(0.1, None));
}
