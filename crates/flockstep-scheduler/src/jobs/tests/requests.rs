use flockstep_core::job::{ITEM_OVERHEAD, MAX_INPUT_BYTES};

use super::*;

fn pair() -> [Fake; 2] {
    [Fake::new(ms(9)).probed(ms(1), 100), Fake::new(ms(1))]
}

fn to(device: u32, fraction: f64, items: Range<u64>) -> Assignment {
    Assignment::new(WorkerId(device), fraction, items)
}

#[test]
fn explicit_assignments_are_kept_to_and_returned_in_their_order() {
    let given = [
        to(0, 0.33, 66..100).estimated_time(ms(5)).memory(100),
        to(1, 0.5, 16..66),
        to(0, 0.16, 0..16),
    ];
    let (results, _) = World::new(pair()).run(Job::new("job", 0..100).assignments(given.clone()));
    assert!(results.iter().map(|result| &result.assignment).eq(&given));
    assert_eq!(parts(&results), shares(&given));
    assert_eq!(results[0].parts[0].time, ms(34 * 9));
}

#[test]
fn fractions_alone_make_assignments() {
    let split = Assignment::split(
        10..20,
        [(0, 0.7), (1, 0.001), (1, 0.299)].map(|(d, f)| (WorkerId(d), f)),
    );
    let (results, _) = World::new(pair()).run(Job::new("job", 10..20).assignments(split));
    assert_eq!(parts(&results), [(0, 10..17), (1, 17..20)]);
}

#[test]
fn a_bad_job_is_refused_for_its_fault_and_leaves_nothing() {
    let job = || Job::new("job", 0..100);
    let with = |assignments: &[Assignment]| job().assignments(assignments.to_vec());
    let mut world = World::new(pair());
    for (job, words) in [
        (Job::new("", 0..1), "its id is empty"),
        (Job::new("job", 5..5), "5..5 has no items"),
        (Job::new("job", 0..u64::MAX), "Limits::result_bytes"),
        (job().batch_size(0), "batch_size is 0"),
        (job().input(vec![0; MAX_INPUT_BYTES + 1]), "its input has 65537 bytes"),
        (with(&[]), "no assignment has items 0..100"),
        (with(&[to(0, 0.4, 0..40), to(1, 0.5, 50..100)]), "no assignment has items 40..50"),
        (with(&[to(0, 0.6, 40..100), to(1, 0.5, 0..50)]), "1 and 0 both have items 40..50"),
        (with(&[to(0, 1.0, 0..100), to(1, 0.1, 7..7)]), "assignment 1 has no items"),
        (with(&[to(0, 1.0, 0..101)]), "has items 0..101, and the job only 0..100"),
        (with(&[to(0, f64::NAN, 0..100)]), "the fraction NaN"),
        (with(&[to(0, 0.5, 0..100)]), "0..100 are 1.000 of the job"),
        (with(&[to(0, 1.0, 0..100).memory(101)]), "101 bytes of memory, and worker 0 has 100"),
        (
            with(&[to(5, 1.0, 0..100)]),
            "worker 5 is not one of the cluster's devices (it has worker 0, ",
        ),
    ] {
        let error = world.submit(job).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(world.orders.is_empty());
    world.run(job());
    assert!(matches!(World::new([]).submit(job()), Err(JobError::NoDevice { .. })));
}

#[test]
fn an_id_is_taken_until_its_job_is_collected_cancelled_or_expired() {
    let mut limits = Limits::default();
    limits.keep = ms(10_000);
    let mut world = World::with(limits, None, pair());
    let (job, id) = (Job::new("job", 0..50), || "job".to_owned());
    let frees: [fn(&mut World); 3] = [
        |world| drop(world.wait("job", Duration::ZERO).unwrap()),
        |world| world.cancel("job").unwrap(),
        |world| world.pass(ms(10_000)),
    ];
    for free in frees {
        world.submit(job.clone()).unwrap();
        for _ in ["running", "ended"] {
            assert_eq!(world.submit(job.clone()), Err(JobError::DuplicateId { id: id() }));
            world.pass(ms(2000));
        }
        free(&mut world);
        assert!(world.machine.running.is_empty() && world.machine.ended.is_empty());
        assert_eq!(world.wait("job", FOREVER), Err(JobError::UnknownId { id: id() }));
        assert_eq!(world.cancel("job"), Err(JobError::UnknownId { id: id() }));
    }
}

#[test]
fn a_wait_ends_at_its_timeout_and_the_job_goes_on() {
    let mut world = World::new([Fake::new(ms(1))]);
    world.submit(Job::new("job", 0..100).batch_size(10)).unwrap();
    let (started, first) = (world.now, world.watch("job", ms(35)));
    assert_eq!(world.wait("job", FOREVER), Err(JobError::Awaited { id: "job".into() }));
    let late = JobError::Timeout { id: "job".into(), timeout: ms(35), done: 30, total: 100 };
    assert_eq!((world.until(&first), world.now - started), (Err(late), ms(35)));
    assert_eq!(world.wait("job", FOREVER).unwrap()[0].outputs.len(), 100);
    assert_eq!(world.now - started, ms(100));
}

#[test]
fn a_cancelled_job_stops_and_its_late_batch_is_not_taken_for_the_next_of_that_id() {
    let mut world = World::new([Fake::new(ms(1))]);
    world.submit(Job::new("job", 0..100).batch_size(10).input("old")).unwrap();
    let waiter = world.watch("job", FOREVER);
    world.cancel("job").unwrap();
    assert_eq!(waiter.try_recv().unwrap(), Err(JobError::Cancelled { id: "job".into() }));
    world.run(Job::new("job", 0..10).input("new"));
    assert_eq!(world.orders, [(0, 0..10), (0, 0..10)]);
}

#[test]
fn jobs_and_results_are_bounded() {
    let mut limits = Limits::default();
    (limits.jobs, limits.result_bytes) = (2, 100 * (ITEM_OVERHEAD + 8));
    let mut world = World::with(limits, None, pair());
    for id in ["first", "second"] {
        world.submit(Job::new(id, 0..60)).unwrap();
        world.pass(ms(1000));
    }
    assert_eq!(world.submit(Job::new("third", 0..1)), Err(JobError::TooManyJobs { limit: 2 }));
    assert!(matches!(world.wait("second", FOREVER), Err(JobError::TooLarge { .. })));
    world.wait("first", FOREVER).unwrap();
    world.run(Job::new("third", 0..100));
}

#[test]
fn a_scheduler_that_stops_tells_its_waiters_and_its_devices() {
    let mut world = World::new(pair());
    world.submit(Job::new("job", 0..100)).unwrap();
    let waiter = world.watch("job", FOREVER);
    world.input(Input::Drain);
    assert_eq!(waiter.try_recv().unwrap(), Err(JobError::Stopped));
    assert_eq!(world.dismissed, [(0, Ending::Finished), (1, Ending::Finished)].into());
}
