//! `--threads` above 1.

use std::sync::mpsc;
use std::time::Duration;

use burn::grad_clipping::GradientClippingConfig;
use burn::nn::conv::Conv2dConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use flockstep::{Context, Factory, Summary};
use flockstep_burn::{Builder, Loss, Model, burn};

use crate::support::{Job, column, numbers, scalar};

fn train(factory: impl Into<Factory>, workers: u32, threads: u32) -> Summary {
    let mut job = Job::new(workers, 3, [2, 4]);
    job.config.threads = threads;
    let summary = job.run(factory);
    assert!(summary.reproducible);
    summary
}

#[test]
fn kernels_that_share_their_work_give_the_bits_of_one_thread() {
    let factory = |context: &Context| {
        let model = Model::init(context, |device| {
            (
                Conv2dConfig::new([16, 32], [3, 3]).init(device),
                LinearConfig::new(512, 512).init(device),
            )
        })?;
        Builder::new(model, numbers(24), column, |(convolution, linear), x| {
            let noise = Tensor::<4>::random([4, 16, 34, 34], Default::default(), &x.device());
            let features = convolution.forward(noise * x.sin().unsqueeze_dims(&[2, 3]));
            Ok(Loss::mean(linear.forward(features.reshape([256, 512])).tanh().square().mean()))
        })
        .optimizer(SgdConfig::new().init(), 0.1)
        .clip_norm(0.01)
        .build()
    };
    assert_eq!(train(factory, 2, 3), train(factory, 1, 1));
}

#[test]
fn an_optimizer_that_adds_up_a_large_tensor_repeats_its_bits() {
    let factory = |context: &Context| {
        let model = Model::init(context, |device| LinearConfig::new(2048, 2049).init(device))?;
        let loss = |linear: &Linear, x: Tensor<2>| {
            let noise = Tensor::<2>::random([4, 2048], Default::default(), &x.device());
            Ok(Loss::mean_over(linear.forward(noise).square().mean(), 4))
        };
        let clipping = Some(GradientClippingConfig::Norm(1e-3));
        Builder::new(model, numbers(24), column, loss)
            .optimizer(SgdConfig::new().with_gradient_clipping(clipping).init(), 100.0)
            .build()
    };
    assert_eq!(train(factory, 2, 3), train(factory, 1, 3));
}

#[test]
fn a_forward_pass_that_depends_on_the_other_threads_goes_without_them() {
    let mut job = Job::new(1, 1, [1, 2]);
    job.config.threads = 2;
    let summary = job.run(|context: &Context| {
        Builder::new(scalar(context)?, numbers(2), column, |weight, _| {
            let (helper, helped) = mpsc::channel();
            rayon::spawn(move || _ = helper.send(()));
            // It runs out only while the other thread stands still.
            let helped = helped.recv_timeout(Duration::from_secs(1)).is_ok();
            Ok(Loss::mean(weight.val() + if helped { 1.0 } else { 2.0 }))
        })
        .optimizer(SgdConfig::new().init(), 0.1)
        .build()
    });
    assert_eq!((summary.loss, summary.reproducible), (Some(2.0), true));
}
