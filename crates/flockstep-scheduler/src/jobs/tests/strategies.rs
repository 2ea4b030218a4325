use flockstep_core::job::Strategy;

use super::*;

/// Devices of speeds 1 : 2 : 4, which do 1.75 items a millisecond between them.
fn unequal() -> [Fake; 3] {
    [4, 2, 1].map(|item| Fake { round_trip: Duration::from_micros(200), ..Fake::new(ms(item)) })
}

fn job(strategy: Strategy) -> Job {
    Job::new("job", 100..800).batch_size(10).strategy(strategy)
}

#[test]
fn each_strategy_shares_by_its_own_measure() {
    let probes = [(40, 500), (20, 100), (10, 100)];
    let fakes = unequal().into_iter().zip(probes);
    let mut world = World::new(fakes.map(|(fake, (time, memory))| fake.probed(ms(time), memory)));
    for (strategy, expected) in [
        (Strategy::Equal, vec![(0, 100..340), (1, 340..570), (2, 570..800)]),
        (Strategy::ByCapability, vec![(0, 100..200), (1, 200..400), (2, 400..800)]),
        (Strategy::ByMemory, vec![(0, 100..600), (1, 600..700), (2, 700..800)]),
        (Strategy::LowestLatency, vec![(2, 100..800)]),
    ] {
        assert_eq!(parts(&world.run(job(strategy)).0), expected);
    }
    let plan = world.submit(job(Strategy::Equal).memory(101)).unwrap();
    assert_eq!((shares(&plan), plan[0].memory), (vec![(0, 100..800)], Some(101)));
}

#[test]
fn a_strategy_that_lacks_its_measure_says_so() {
    let mut world = World::new([Fake::new(ms(1)).probed(ms(1), 100), Fake::new(ms(1))]);
    for (strategy, words) in [
        (Strategy::ByCapability, "worker 1 has not measured its speed"),
        (Strategy::ByMemory, "worker 1 does not report its memory"),
    ] {
        let error = world.submit(job(strategy)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    world.kill(1);
    let error = world.submit(job(Strategy::Equal).memory(101)).unwrap_err().to_string();
    assert!(error.contains("needs 101 bytes of memory, and the largest has 100"), "{error}");
}

#[test]
fn adaptive_is_within_15_percent_of_the_ideal_whatever_it_knows() {
    let ideal = ms(400);
    let misled = unequal().into_iter().zip([1, 2, 4]).map(|(fake, time)| fake.probed(ms(time), 1));
    for mut world in [World::new(unequal()), World::new(misled)] {
        for _ in 0..2 {
            let time = world.run(job(Strategy::Adaptive)).1;
            assert!(ideal <= time && time <= ideal.mul_f64(1.15), "{time:?}");
        }
        assert!(world.run(job(Strategy::Equal)).1 > 2 * ideal);
    }
}

#[test]
fn a_second_batch_in_hand_hides_the_round_trip() {
    let far = |fake| Fake { round_trip: ms(8), ..fake };
    let mut world = World::new(unequal().map(far));
    let time = world.run(Job::new("job", 0..3500).batch_size(10)).1;
    assert!(time <= ms(2000).mul_f64(1.05), "{time:?}");
}

#[test]
fn adaptive_plans_and_estimates_from_the_history_of_the_same_task() {
    let mut fakes = unequal();
    fakes[2].warm_up = ms(100);
    let mut world = World::new(fakes);
    let first = world.run(job(Strategy::Adaptive)).0;
    assert_eq!(first[0].assignment.estimated_time, None);

    let second = world.run(job(Strategy::Adaptive)).0;
    assert_eq!(parts(&second), [(0, 100..200), (1, 200..400), (2, 400..800)]);
    for Completed { assignment, .. } in &second {
        assert!(assignment.estimated_time.unwrap().abs_diff(ms(400)) < ms(10), "{assignment:?}");
    }
    let other = world.submit(job(Strategy::Adaptive).task("other")).unwrap();
    assert_eq!(shares(&other), [(0, 100..340), (1, 340..570), (2, 570..800)]);
}

#[test]
fn adaptive_takes_a_stalled_devices_range_and_uses_a_device_that_joins() {
    let mut world = World::new([Fake { warm_up: ms(5000), ..Fake::new(ms(1)) }]);
    world.submit(job(Strategy::Adaptive)).unwrap();
    world.join(Fake::new(ms(1)));
    assert_eq!(parts(&world.wait("job", FOREVER).unwrap()), [(0, 100..110), (1, 110..800)]);
}

#[test]
fn lowest_latency_counts_the_round_trip_and_other_jobs() {
    let far = Fake { round_trip: ms(100), ..Fake::new(ms(1)) };
    let mut world = World::new([far, Fake::new(ms(2)), Fake::new(ms(3))]);
    world.run(job(Strategy::Equal));
    let urgent = || Job::new("urgent", 0..10).strategy(Strategy::LowestLatency);
    assert_eq!(parts(&world.run(urgent()).0), [(1, 0..10)]);
    let long = Job::new("long", 0..1000).assignments([Assignment::new(WorkerId(1), 1.0, 0..1000)]);
    world.submit(long).unwrap();
    assert_eq!(parts(&world.run(urgent()).0), [(2, 0..10)]);
}

#[test]
fn a_short_job_does_not_wait_for_the_end_of_a_long_one() {
    let mut world = World::new([Fake::new(ms(1))]);
    world.submit(Job::new("long", 0..10_000).batch_size(10)).unwrap();
    assert_eq!(world.run(Job::new("short", 0..20).batch_size(10)).1, ms(40));
}
