//! The fused optimizers beside Burn's own.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::Param;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use flockstep::Workload;
use flockstep::workload::Storage;
use flockstep_burn::{Fuse, burn};

use crate::support::{assert_close, context, floats, net, step};

/// Each of Burn's optimizers with its twin, under every setting.
fn twins() -> Vec<[ModuleOptimizer; 2]> {
    let clipping = |on: bool| on.then_some(GradientClippingConfig::Value(0.3));
    let switches = (0..16).map(|bits| [1, 2, 4, 8].map(|bit| bits & bit != 0));
    let both = |[a, b, c, clips]: [bool; 4]| {
        let adamw = AdamWConfig::new()
            .with_beta_2(0.5)
            .with_amsgrad(a)
            .with_cautious_weight_decay(b)
            .with_weight_decay(if c { 0.3 } else { 0.0 })
            .with_grad_clipping(clipping(clips));
        let sgd = SgdConfig::new()
            .with_momentum(a.then(|| MomentumConfig::new().with_nesterov(b)))
            .with_weight_decay(c.then(|| WeightDecayConfig::new(0.3)))
            .with_gradient_clipping(clipping(clips));
        [[adamw.init(), adamw.init_fused()], [sgd.init(), sgd.init_fused()]]
    };
    switches.flat_map(both).collect()
}

/// Six steps on a parameter of `shape`, with gradients that are transposed and that change sign.
fn train(mut optimizer: ModuleOptimizer, [rows, columns]: [usize; 2]) -> Vec<f32> {
    let wave = |shape: [usize; 2], speed: f32, device: &Device| {
        let values = (0..rows * columns).map(|index| (index as f32 * speed).sin()).collect();
        Tensor::<2>::from_data(TensorData::new::<f32, _>(values, shape), device)
    };
    let first = Param::from_tensor(wave([rows, columns], 0.1, &Device::flex().autodiff()));
    let (mut weight, before) = (first.clone(), floats(first.val()));
    for number in 1..=6 {
        let gradient = wave([columns, rows], number as f32, &Device::flex()) / number as f32;
        let mut gradients = GradientsParams::new();
        gradients.register(weight.id, gradient.transpose());
        weight = optimizer.step(0.05, weight, gradients);
    }
    assert_eq!(floats(first.val()), before, "a tensor that is shared is not updated in place");
    floats(weight.val())
}

#[test]
fn every_setting_gives_the_result_of_burns_own() {
    for [own, fused] in twins() {
        assert_close(&train(fused, [13, 7]), &train(own, [13, 7]));
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let on = |threads, optimizer: ModuleOptimizer| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| train(optimizer, [401, 353]))
    };
    let one = on(1, AdamWConfig::new().init_fused());
    assert!(one == on(3, AdamWConfig::new().init_fused()));
    assert_close(&one, &on(1, AdamWConfig::new().init()));
}

#[test]
fn either_resumes_from_the_state_of_the_other() {
    for twins in twins().into_iter().skip(14).take(2) {
        let mut pair = twins
            .map(|optimizer| net(&context()).unwrap().optimizer(optimizer, 0.01).build().unwrap());
        for number in 1..=4 {
            pair.reverse();
            let [from, to] = &mut pair;
            step(from, number);
            let snapshot = from.snapshot().unwrap();
            assert!(!snapshot.state.is_empty());
            to.load(snapshot.clone()).unwrap();
            assert_eq!(to.digest().unwrap(), snapshot.digest());
        }
    }
}
