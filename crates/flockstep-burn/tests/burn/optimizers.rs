//! Learning rates: schedules and groups.

use std::sync::atomic::{AtomicBool, Ordering};

use burn::module::{Param, ParamGroup};
use burn::optim::{AdamWConfig, SgdConfig};
use burn::prelude::*;
use flockstep::workload::Storage;
use flockstep::{Context, Event, Factory, Workload, WorkloadError};
use flockstep_burn::{Builder, Loss, Model, burn, warmup_cosine};

use crate::support::{Job, assert_close, assert_says, column, context, floats, net, numbers};
use crate::support::{scalar, step, step_at, values};

#[test]
fn warmup_cosine_rises_falls_and_stays() {
    let rates = [0, 2, 3, 8, 13, 99].map(warmup_cosine(3, 13, 0.1));
    assert_close(&rates.map(|rate| rate as f32), &[0.25, 0.75, 1.0, 0.55, 0.1, 0.1]);
    assert_eq!([0, 1].map(warmup_cosine(0, 1, 0.0)), [1.0, 0.0]);
    assert_eq!([2, 3].map(warmup_cosine(3, 2, 0.0)), [0.75, 0.0]);
}

/// The loss is the weight and its gradient is 1, so the loss falls by each step's rate. If it
/// `stumbles`, the first worker to get sample 7 fails, in step 3, and another takes its place.
fn warming_up(stumbles: bool) -> Factory {
    let stumbles = std::sync::Arc::new(AtomicBool::new(stumbles));
    Factory::new("warming up", move |context: &Context| {
        let (data, stumbles) = (numbers(99).in_order(), stumbles.clone());
        let schedule = warmup_cosine(7, data.total_steps(context), 0.0);
        Builder::new(scalar(context)?, data, column, move |weight, x| {
            if floats(x) == [7.0] && stumbles.swap(false, Ordering::Relaxed) {
                return Err(WorkloadError::failed("stumbled"));
            }
            Ok(Loss::mean(weight.val()))
        })
        .optimizer(SgdConfig::new().init(), 8.0)
        .schedule(schedule)
        .build()
    })
}

#[test]
fn the_rate_depends_on_the_committed_step_alone() {
    for (workers, stumbles) in [(1, false), (3, false), (3, true)] {
        let mut job = Job::new(workers, 9, [3, 1]);
        job.run(warming_up(stumbles));
        // A finished run that is trained on keeps its schedule's length.
        let mut job = job.then(workers, 11);
        job.run(warming_up(false));
        let rates: Vec<_> =
            job.losses().windows(2).map(|pair| (pair[0] - pair[1]) as f32).collect();
        assert_close(&rates, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 4.0, 0.0]);
        let joined = |event: &Event| matches!(event, Event::WorkerReady { step: 2..7, .. });
        assert_eq!(job.events.iter().any(joined), stumbles);
    }
}

#[test]
fn groups_by_id_and_by_path_keep_their_optimizers_and_rates_after_a_load() {
    let build = || {
        let weights =
            |device: &Device| [(); 3].map(|()| Param::<Tensor<1>>::from_data([0.0], device));
        let model = Model::init(&context(), weights).unwrap();
        let adamw = AdamWConfig::new().with_weight_decay(0.0).with_epsilon(0.0).build();
        let by_id = ParamGroup::from_ids(vec![model[1].id]);
        Builder::new(model, numbers(8), column, |[a, b, c], _| {
            Ok(Loss::sum((a.val() + b.val() + c.val()) * 5.0, 1))
        })
        .optimizer(SgdConfig::new().init().with_group(by_id, adamw, None), 1.0)
        .group_rate(ParamGroup::from_path("2"), 0.1)
        .build()
        .unwrap()
    };
    let (mut original, mut loaded) = (build(), build());
    step(&mut original, 1);
    loaded.load(original.snapshot().unwrap()).unwrap();
    step(&mut loaded, 2);
    let weights = loaded.weights().unwrap();
    // SGD moves by the gradient times the rate, and Adam by the rate.
    assert_close(&["0", "1", "2"].map(|name| values(&weights, name)[0]), &[-10.0, -2.0, -1.0]);
}

#[test]
fn a_schedule_that_is_not_finite_is_an_error() {
    let mut workload = net(&context()).unwrap().schedule(|_| f64::NAN).build().unwrap();
    assert_says(&step_at(&mut workload, 1, None).unwrap_err(), "schedule gives NaN");
}
