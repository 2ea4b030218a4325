//! How micro-batches add up to a step, and the steps that must not be made.

use burn::module::Param;
use burn::optim::{AdamWConfig, SgdConfig};
use burn::prelude::*;
use flockstep::config::Exchange;
use flockstep::config::{Interval, NonFinite};
use flockstep::workload::Sum;
use flockstep::{Context, Event, Workload, WorkloadError};
use flockstep_burn::{Builder, Dataset, Loss, Model, burn};

use crate::support::{Job, Net, assert_close, assert_says, column, context, floats};
use crate::support::{compute, micro_batch, net, numbers, scalar, values};

#[test]
fn a_bare_mean_over_padded_samples_is_refused_unless_a_step_is_one_micro_batch() {
    // Sample `n` has `n + 1` targets, which are all `n`.
    let padded = |context: &Context| {
        let loss = |weight: &Param<Tensor<1>>, x: Tensor<2>| {
            let (errors, targets) = ((x.clone() - weight.val().unsqueeze()).square(), x + 1.0);
            Ok(Loss::mean((errors * targets.clone()).sum() / targets.sum()))
        };
        let builder = Builder::new(scalar(context)?, numbers(8), column, loss);
        builder.optimizer(SgdConfig::new().init(), 0.1).build()
    };
    let refusal = Job::new(1, 1, [2, 4]).try_run(padded).unwrap_err();
    assert!(refusal.is_usage() && refusal.to_string().contains("Loss::mean_over"), "{refusal}");
    Job::new(1, 1, [1, 8]).run(padded);
}

#[test]
fn micro_batches_weigh_by_their_targets() {
    // Each sequence is padded to 100 targets. Its first `length` are 1, 2, 3 and so on.
    let pad = |lengths: Vec<f32>, device: &Device| {
        let targets = Tensor::<1, Int>::arange(1..101, device).float();
        (targets.clone(), targets.lower_equal_scalar(lengths[0]).float())
    };
    let losses: [fn(Tensor<1>, u64) -> Loss; 2] =
        [Loss::sum, |sum, count| Loss::mean_over(sum / count as f32, count)];
    for (workers, loss) in [1, 3].into_iter().zip(losses) {
        let mut job = Job::new(workers, 1, [3, 1]);
        job.run(move |context: &Context| {
            let lengths = Dataset::from_items([1.0, 99.0, 0.0])?;
            Builder::new(scalar(context)?, lengths, pad, move |weight, (targets, mask)| {
                let count = mask.clone().sum().into_scalar::<f32>() as u64;
                Ok(loss(((targets - weight.val()).square() * mask).sum(), count))
            })
            .optimizer(SgdConfig::new().init(), 0.5)
            .build()
        });
        // At this rate, one step on one large batch lands on the mean of its 100 targets.
        assert_close(&job.weight(""), &[(1.0 + 99.0 * 50.0) / 100.0]);
    }
}

#[test]
fn a_head_that_nobody_uses_keeps_its_bits_and_has_no_optimizer_state() {
    let factory = |context: &Context| {
        let heads =
            Model::init(context, |device| [(); 3].map(|()| Param::from_data([1.0], device)))?;
        let loss = |heads: &[Param<Tensor<1>>; 3], x: Tensor<2>| {
            let head = usize::from(floats(x) == [0.0]);
            Ok(Loss::mean(heads[head].val().square()))
        };
        Builder::new(heads, numbers(9).in_order(), column, loss)
            .optimizer(AdamWConfig::new().with_weight_decay(0.5).init(), 0.1)
            .build()
    };
    let mut first = Job::new(1, 1, [3, 1]);
    first.run(factory);
    let mut job = Job::new(3, 3, [3, 1]);
    assert_eq!(job.run(factory).digest, Job::new(1, 3, [3, 1]).run(factory).digest);

    let (first, last) = (first.checkpoint().unwrap(), job.checkpoint().unwrap());
    assert_eq!(values(&last.model, "2"), [1.0]);
    assert!(
        !last.state.keys().chain(last.values.keys()).any(|key| key.starts_with("optimizer/2/"))
    );
    // Head 1 was used by one micro-batch of the first step, and has stood still since.
    assert!(values(&first.model, "1")[0] < 1.0);
    assert_eq!(last.model["1"], first.model["1"]);
    let moment = "optimizer/1/momentum.moment_1";
    assert_eq!(last.state[moment], first.state[moment]);
    assert_eq!(last.values["optimizer/0/momentum.time"], "u64 3");
    assert_eq!(last.values["optimizer/1/momentum.time"], "u64 1");
}

/// [`Net`], with a NaN for sample 13, which is in micro-batch 2 of step 2.
fn poisoned(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
    let data = Dataset::from_fn(32, "", |i| Ok(if i == 13 { f32::NAN } else { i as f32 }));
    Builder::new(Model::init(context, Net::new)?, data.in_order(), column, Net::loss)
        .optimizer(AdamWConfig::new().init(), 0.01)
        .build()
}

#[test]
fn a_nan_stops_the_run_or_skips_its_step_and_never_reaches_the_state() {
    let before = Job::new(1, 1, [4, 2]).run(poisoned).digest;
    let names_the_culprit = |message: &str| {
        for words in ["micro-batch 2 of step 2", "on worker", "samples [12, 13]"] {
            assert_says(&message, words);
        }
    };

    let mut stopped = Job::new(2, 4, [4, 2]);
    stopped.config.checkpoint_every = Interval::Steps(1);
    names_the_culprit(&stopped.try_run(poisoned).unwrap_err().to_string());
    assert!(stopped.checkpoint().is_none_or(|snapshot| snapshot.digest() == before));

    let mut skipped = Job::new(2, 2, [4, 2]);
    skipped.config.on_non_finite = NonFinite::Skip;
    assert_eq!(skipped.run(poisoned).digest, before);
    let reason = skipped.events.iter().find_map(|event| match event {
        Event::StepSkipped { step: 2, reason } => Some(reason),
        _ => None,
    });
    names_the_culprit(reason.unwrap());
    let summary = skipped.then(2, 4).run(poisoned);
    assert!(summary.loss.unwrap().is_finite() && summary.digest != before);
}

#[test]
fn a_detached_model_fails_at_the_first_step() {
    let mut job = Job::new(2, 3, [2, 2]);
    let error = job.try_run(|context: &Context| {
        // BatchNorm still changes its buffers, which must not pass for training.
        let loss =
            |net: &Net, x| Ok(Loss::mean(net.norm.forward(net.input.forward(x)).mean().detach()));
        Builder::new(Model::init(context, Net::new)?, numbers(8), column, loss)
            .optimizer(SgdConfig::new().init(), 0.1)
            .build()
    });
    assert_says(&error.unwrap_err(), "no parameter got a gradient in step 1");
    assert!(job.losses().is_empty());
}

#[test]
fn a_sum_stays_on_the_device_and_has_the_bits_of_one_that_goes_through_the_host() {
    let factory = |context: &Context| net(context)?.clip_norm(0.1).build();
    let summed = compute(&mut factory(&context()).unwrap(), micro_batch(1, &[1, 2])).unwrap();
    assert!(matches!(summed.sum, Sum::Kept));

    let mut exported = Job::new(1, 5, [5, 2]);
    exported.config.exchange = Exchange::Host;
    let kept = Job::new(1, 5, [5, 2]).run(factory);
    assert_eq!(exported.run(factory), kept);
    assert_eq!(Job::new(3, 5, [5, 2]).run(factory), kept);
}

#[test]
fn a_metric_of_terms_is_their_mean_over_the_step() {
    let mut job = Job::new(2, 1, [3, 2]);
    job.run(|context: &Context| {
        Builder::new(scalar(context)?, numbers(5), column, |weight, x| {
            Ok(Loss::mean(weight.val()).with_metric_terms("x", x.flatten(0, 1)))
        })
        .optimizer(SgdConfig::new().init(), 0.1)
        .build()
    });
    let is_mean = |event: &Event| matches!(event, Event::StepCommitted { metrics, .. } if metrics["x"] == 2.0);
    assert!(job.events.iter().any(is_mean));
}

#[test]
fn a_loss_that_is_not_reduced_is_an_error() {
    let loss =
        |weight: &Param<Tensor<1>>, x: Tensor<2>| Ok(Loss::mean(x.flatten(0, 1) * weight.val()));
    let builder = Builder::new(scalar(&context()).unwrap(), numbers(4), column, loss);
    let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
    let error = compute(&mut workload, micro_batch(1, &[1, 2])).unwrap_err();
    assert_says(&error, "the loss has 2 elements");
}
