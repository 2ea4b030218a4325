//! Memory, descriptors and CPU. These are measured for the whole process, so the tests take turns.

use std::alloc::System;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use flockstep_comm::{CommConfig, Communicator, Group, ReduceOp, RunId, Transport, WorkerId};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const TRANSPORTS: [Transport; 2] = [Transport::SharedMemory, Transport::Tcp];

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn worker(id: u32, transport: Transport) -> Communicator {
    let mut config = CommConfig::new(RunId(1), WorkerId(id));
    config.transport = transport;
    Communicator::bind(config).unwrap()
}

fn pair(channel: u32, workers: [&Communicator; 2]) -> [Group; 2] {
    workers.map(|worker| worker.group(channel, &workers.map(Communicator::peer)).unwrap())
}

fn reduce(groups: &[Group; 2], len: usize, times: usize) {
    let run = |group: &Group| {
        let values = group.communicator().zeros::<f32>(len).unwrap();
        for _ in 0..times {
            let call = group.all_reduce(&values, ReduceOp::Sum);
            call.timeout(Duration::from_secs(30)).wait().unwrap();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| run(&groups[0]));
        run(&groups[1]);
    });
}

fn heap_in_use() -> usize {
    let stats = HEAP.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

fn mapped_segments() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:flockstep").count()
}

/// Waits until `measure` satisfies `condition`.
fn settle<T: std::fmt::Debug>(measure: impl Fn() -> T, condition: impl Fn(&T) -> bool) {
    let start = Instant::now();
    while let Some(value) = Some(measure()).filter(|value| !condition(value)) {
        assert!(start.elapsed() < Duration::from_secs(20), "still {value:?}");
        thread::yield_now();
    }
}

#[test]
fn a_warm_all_reduce_allocates_nothing_in_proportion_to_its_size() {
    const BYTES: usize = 16 << 20;
    let _turn = turn();
    for transport in TRANSPORTS {
        let workers = [worker(0, transport), worker(1, transport)];
        let groups = pair(0, workers.each_ref());
        reduce(&groups, BYTES / 4, 1);
        let fresh = || workers.each_ref().map(|worker| worker.pool().stats().allocated);
        let (pooled, heap) = (fresh(), HEAP.stats().bytes_allocated);
        reduce(&groups, BYTES / 4, 1);
        assert_eq!(fresh(), pooled);
        // What is left is short-lived bookkeeping for each chunk.
        let heap = HEAP.stats().bytes_allocated - heap;
        assert!(heap < BYTES / 100, "{heap} bytes");
    }
}

#[test]
fn memory_is_flat_over_many_operations() {
    let _turn = turn();
    let workers = [worker(0, Transport::Auto), worker(1, Transport::Auto)];
    let groups = pair(0, workers.each_ref());
    reduce(&groups, 16, 100);
    let before = heap_in_use();
    reduce(&groups, 16, 5_000);
    assert!(heap_in_use() < before + 5_000, "{before} became {}", heap_in_use());
}

#[test]
fn nothing_is_kept_for_peers_that_have_gone() {
    let _turn = turn();
    for transport in TRANSPORTS {
        let survivor = worker(0, transport);
        let visit = |id| reduce(&pair(id, [&survivor, &worker(id, transport)]), 40_000, 1);
        let open = || (fs::read_dir("/proc/self/fd").unwrap().count(), mapped_segments());
        visit(1);
        settle(|| survivor.stats().unwrap().links, Vec::is_empty);
        let (heap, files) = (heap_in_use(), open());
        (2..200).for_each(visit);
        settle(open, |now| *now == files);
        settle(heap_in_use, |now| *now < heap + 8_000);
    }
}

#[test]
fn a_peer_unmaps_what_its_owner_has_freed() {
    let _turn = turn();
    let workers = [worker(0, Transport::Auto), worker(1, Transport::Auto)];
    let groups = pair(0, workers.each_ref());
    for _ in 0..50 {
        // A pool of its own, which goes with its one buffer.
        let values = flockstep_core::Pool::new().take(100_000).unwrap();
        let sent = groups[0].send(1, &flockstep_comm::Array::<u8>::from(values)).start();
        groups[1].recv::<u8>(0, 100_000).wait().unwrap();
        sent.wait().unwrap();
    }
    // The receiver's own buffer.
    settle(mapped_segments, |&mapped| mapped == 1);
}

#[test]
fn idle_workers_never_wake() {
    let _turn = turn();
    let switches = || -> Vec<String> {
        let tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
        let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        let ours: String = statuses.filter(|status| status.contains("flockstep-comm")).collect();
        let wanted = |line: &&str| line.contains("ctxt_switches") || line.starts_with("State");
        ours.lines().filter(wanted).map(str::to_owned).collect()
    };
    let workers = [0, 1].map(|id| {
        // With a tick every 50 ms, a timer that was left running would show.
        let mut config = CommConfig::new(RunId(1), WorkerId(id));
        config.link_timeout = Duration::from_millis(400);
        Communicator::bind(config).unwrap()
    });
    reduce(&pair(0, workers.each_ref()), 100_000, 3);
    let over_half_a_second = || {
        let before = switches();
        thread::sleep(Duration::from_millis(500));
        (before, switches())
    };
    settle(over_half_a_second, |(before, after)| {
        before == after && after.iter().filter(|line| line.contains("sleeping")).count() == 2
    });
}
