use flockstep_core::Position;
use flockstep_core::job::Strategy;

use super::*;

fn equal() -> Job {
    Job::new("job", 0..100).batch_size(10).strategy(Strategy::Equal)
}

#[test]
fn a_device_that_fails_a_batch_loses_its_range_to_another() {
    let mut world = World::new([Fake { fails: 15..16, ..Fake::new(ms(1)) }, Fake::new(ms(5))]);
    assert_eq!(parts(&world.run(equal()).0), [(0, 0..10), (1, 10..50), (1, 50..100)]);
}

#[test]
fn a_batch_that_fails_everywhere_fails_the_job_after_its_retries() {
    for (devices, tried_on) in [(1, [0, 0, 0]), (4, [0, 1, 2])] {
        let mut world = World::new(vec![Fake { fails: 0..1, ..Fake::new(ms(1)) }; devices]);
        world.submit(equal()).unwrap();
        let (device, cause) = (WorkerId(tried_on[2]), "a scripted failure".into());
        let failed = JobError::Failed { id: "job".into(), items: 0..10, tries: 3, device, cause };
        assert_eq!(world.wait("job", FOREVER), Err(failed));
        let tries = world.orders.iter().filter(|(_, items)| items.start == 0);
        assert_eq!(Vec::from_iter(tries.map(|&(device, _)| device)), tried_on);
    }
}

#[test]
fn after_a_death_with_two_batches_in_hand_each_is_tried_alone() {
    let far = || Fake { round_trip: ms(4), ..Fake::new(ms(1)) };
    let mut world = World::new([far()]);
    world.submit(equal().retries(1)).unwrap();
    world.pass(ms(20));
    assert_eq!(world.orders, [(0, 0..10), (0, 10..20), (0, 20..30)]);
    world.kill(0);
    world.join(far());
    world.pass(ms(4 + 14 + 13));
    assert_eq!(world.orders[3..], [(1, 20..30), (1, 10..20)]);
    assert_eq!(parts(&world.wait("job", FOREVER).unwrap()), [(0, 0..10), (1, 10..100)]);
}

#[test]
fn a_device_that_leaves_finishes_its_batch_first() {
    let mut world = World::new(vec![Fake::new(ms(1)); 2]);
    world.submit(equal().retries(0)).unwrap();
    world.report(0, Report::Leaving);
    let results = world.wait("job", FOREVER).unwrap();
    assert_eq!(parts(&results), [(0, 0..10), (1, 10..50), (1, 50..100)]);
    assert_eq!(world.dismissed, [(0, Ending::Drained)].into());
}

#[test]
fn items_wait_for_a_device_with_their_memory_but_not_for_ever() {
    let with = |memory| Fake::new(ms(1)).probed(ms(1), memory);
    let mut world = World::new([with(100), with(10)]);
    world.submit(equal().memory(50)).unwrap();
    world.kill(0);
    world.pass(ms(30_000));
    world.join(with(50));
    assert_eq!(parts(&world.wait("job", FOREVER).unwrap()), [(2, 0..100)]);

    world.submit(equal().memory(50)).unwrap();
    world.report(2, Report::Failed { cause: "it fell off the bus".into() });
    let error = world.wait("job", FOREVER).unwrap_err().to_string();
    for words in ["--join-timeout", "the largest has 10", "worker 2: it fell off the bus"] {
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn only_devices_with_the_same_model_take_part() {
    let first = Head::START.next(1, Position::START, None);
    let storing = |head| Fake { stored: Some(head), ..Fake::new(ms(1)) };
    let heads = [Head::START, first, first.next(1, Position::START, None), first];
    let mut world = World::with(Limits::default(), Some(1), heads.map(storing));
    world.join_as(storing(first), |it| it.revision = Revision::of_config(&Config::default()));
    world.join_as(storing(first), |it| it.run = RunId(8));
    world.pass(ms(10));
    assert_eq!(parts(&world.run(equal()).0), [(1, 0..50), (3, 50..100)]);
    for (id, words) in [(0, "no checkpoint"), (2, "of step 2"), (4, "seed is 0"), (5, "to run")] {
        let ending = &world.dismissed[&id];
        assert!(matches!(ending, Ending::Refused(reason) if reason.contains(words)), "{ending:?}");
    }
}

#[test]
fn each_item_is_returned_exactly_once_as_devices_come_fail_and_go() {
    let mut repeated = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        println!("seed {seed}");
        let mut world = World::new(Vec::from_iter((0..random.u32(1..5)).map(|_| any(&mut random))));
        let mut jobs = Vec::new();
        for turn in 0..random.u8(5..40) {
            let victim = random.choice(world.fakes.keys().copied());
            match (random.u8(..8), victim) {
                (0, Some(id)) => world.kill(id),
                (1, Some(id)) => drop(world.fakes.entry(id).and_modify(|fake| fake.silent = true)),
                (2, Some(id)) => world.report(id, Report::Leaving),
                // Its old session's answer is still on its way.
                (3, Some(id)) => world.join_as(any(&mut random), |it| it.peer.id = WorkerId(id)),
                (4, _) => world.join(any(&mut random)),
                _ => {
                    let job = any_job(&mut random, turn, &world);
                    jobs.extend(world.submit(job.clone()).map(|plan| (job, plan)));
                }
            }
            world.pass(ms(random.u64(..150)));
        }
        world.join(Fake::new(ms(1)));
        let mut items = 0;
        for (job, plan) in jobs {
            assert_exact(&job, &plan, &world.wait(&job.id, FOREVER).unwrap());
            items += job.items.count();
        }
        assert!(world.machine.running.is_empty() && world.machine.ended.is_empty());
        let ordered: usize = world.orders.iter().map(|(_, items)| items.clone().count()).sum();
        repeated += usize::from(ordered > items);
    }
    assert!(repeated > 150, "only {repeated} seeds had items processed twice");
}

fn any(random: &mut fastrand::Rng) -> Fake {
    let (start, item) = (random.u64(..600), ms(random.u64(1..9)));
    let fails = start..start + random.u64(..3);
    let fake = Fake { fails, round_trip: ms(random.u64(..20)), ..Fake::new(item) };
    fake.probed(ms(random.u64(1..9)), random.u64(1..100))
}

fn any_job(random: &mut fastrand::Rng, turn: u8, world: &World) -> Job {
    let start = random.u64(..100);
    let items = start..start + random.u64(1..300);
    let ready = world.machine.workers(|device| device.is_ready());
    let mut explicit =
        Assignment::split(items.clone(), ready.iter().map(|&id| (id, 1.0 / ready.len() as f64)));
    random.shuffle(&mut explicit);
    let strategies = [
        Strategy::Equal,
        Strategy::ByCapability,
        Strategy::ByMemory,
        Strategy::LowestLatency,
        Strategy::Adaptive,
        Strategy::Explicit(explicit),
    ];
    let job = Job::new(turn.to_string(), items).input([turn]).retries(u32::MAX);
    job.batch_size(random.u32(1..40)).strategy(random.choice(strategies).unwrap())
}
