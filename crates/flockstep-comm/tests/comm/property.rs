//! Every operation against a serial reference, with each rank in its own order and at its own
//! priorities, under every policy.

use std::net::Ipv4Addr;
use std::num::NonZeroUsize;
use std::time::Duration;

use flockstep_comm::{
    Array, Call, Communicator, Compression, Element, Group, Peer, Policy, Priority, ReduceOp,
    Transport, bf16, f16,
};

use crate::harness::{PATIENCE, TRANSPORTS, cluster, cluster_with, each, peers, tls};

const POLICIES: [Policy; 5] = [
    Policy::Fifo,
    Policy::Priority { ageing: Duration::from_millis(1) },
    Policy::ShortestFirst,
    Policy::RoundRobin,
    Policy::Adaptive,
];
const PRIORITIES: [Priority; 4] =
    [Priority::Low, Priority::Normal, Priority::High, Priority::Critical];
const OPS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Min, ReduceOp::Max];

/// An element type, and how the reference rounds to it.
trait Number: Element {
    fn from(value: f64) -> Self;
    fn to(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $from:expr, $to:expr;)+) => {
        $(impl Number for $type {
            fn from(value: f64) -> Self { $from(value) }
            fn to(self) -> f64 { $to(self) }
        })+
    };
}

numbers! {
    f32: |it| it as f32, <f64 as From<f32>>::from;
    f64: |it| it, |it| it;
    bf16: bf16::from_f64, bf16::to_f64;
    f16: f16::from_f64, f16::to_f64;
    i32: |it| it as i32, <f64 as From<i32>>::from;
    i64: |it| it as i64, |it| it as f64;
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast(usize),
    Message(usize, usize),
    Barrier,
}

#[derive(Debug, Clone, Copy)]
struct Case {
    id: u64,
    group: usize,
    kind: Kind,
    dtype: u8,
    len: usize,
    compression: Compression,
}

/// Waits for a started case, checks it, and returns the result if all ranks must have the same.
type Check = Box<dyn FnOnce() -> Option<Vec<u8>>>;

impl Case {
    fn random(id: u64, groups: &[Vec<Peer>], random: &mut fastrand::Rng) -> Self {
        let group = random.usize(..groups.len());
        let size = groups[group].len();
        let (op, rank) = (random.choice(OPS).unwrap(), random.usize(..size));
        let kind = match random.u8(..9) {
            0..=2 => Kind::AllReduce(op),
            3 | 4 => Kind::ReduceScatter(op),
            5 => Kind::AllGather,
            6 => Kind::Broadcast(rank),
            7 if size > 1 => Kind::Message(rank, (rank + random.usize(1..size)) % size),
            _ => Kind::Barrier,
        };
        let longest = random.choice([1, 5, 600, 600, 6_000, 6_000, 20_000, 20_000, 150_000]);
        let (mut dtype, mut compression) = (random.u8(..6), Compression::None);
        if random.u8(..4) == 0 {
            let lossy = [Compression::Bf16, Compression::F16, Compression::Int8];
            (dtype, compression) = (0, random.choice(lossy).unwrap());
        }
        Self { id, group, kind, dtype, len: random.usize(..longest.unwrap()), compression }
    }

    /// Integers so small that their sums are exact in every type, whatever the brackets.
    fn input(&self, rank: usize, index: usize) -> f64 {
        ((index * (2 * rank + 3) + index / 97 + 7 * rank + self.id as usize) % 41) as f64 - 20.0
    }

    fn expected(&self, rank: usize, size: usize) -> Vec<f64> {
        let of = |rank| (0..self.len).map(move |index| self.input(rank, index));
        let reduce = |op, index| {
            let values = (0..size).map(|rank| self.input(rank, index));
            match op {
                ReduceOp::Sum => values.sum(),
                ReduceOp::Mean => values.sum::<f64>() / size as f64,
                ReduceOp::Min => values.fold(f64::MAX, f64::min),
                _ => values.fold(f64::MIN, f64::max),
            }
        };
        match self.kind {
            Kind::AllReduce(op) => (0..self.len).map(|index| reduce(op, index)).collect(),
            Kind::ReduceScatter(op) => {
                let share = |rank| (rank..self.len).step_by(size).len();
                let start: usize = (0..rank).map(share).sum();
                (start..start + share(rank)).map(|index| reduce(op, index)).collect()
            }
            Kind::AllGather => (0..size).flat_map(of).collect(),
            Kind::Broadcast(from) | Kind::Message(from, _) => of(from).collect(),
            Kind::Barrier => Vec::new(),
        }
    }

    fn start<T: Number>(self, group: &Group, priority: Priority) -> Option<Check> {
        let (rank, size) = (group.rank(), group.members().len());
        let values: Vec<T> = (0..self.len).map(|index| T::from(self.input(rank, index))).collect();
        let silent = |call: Call<()>| -> Check {
            let pending = self.options(call, priority).start();
            Box::new(move || pending.wait().map(|()| None).unwrap())
        };
        let call: Call<Array<T>> = match self.kind {
            Kind::AllReduce(op) => group.all_reduce(&values, op),
            Kind::ReduceScatter(op) => group.reduce_scatter(&values, op),
            Kind::AllGather => group.all_gather(&values),
            Kind::Broadcast(root) => group.broadcast(root, &values),
            Kind::Message(from, to) if to == rank => group.recv(from, self.len),
            Kind::Message(from, to) => {
                return (from == rank).then(|| silent(group.send(to, &values)));
            }
            Kind::Barrier => return Some(silent(group.barrier())),
        };
        let pending = self.options(call, priority).start();
        Some(Box::new(move || {
            let result = pending.wait().unwrap_or_else(|error| panic!("{self:?}: {error}"));
            let expected = self.expected(rank, size);
            assert_eq!(result.len(), expected.len(), "{self:?}");
            // Half a step of int8 for each rounding, and as much again for an earlier task's.
            let tolerance = match self.compression {
                Compression::None => 0.0,
                _ => 2.0 * size as f64 * 20.0 / 127.0,
            };
            for (index, (value, &expected)) in result.iter().zip(&expected).enumerate() {
                let (value, expected) = (value.to(), T::from(expected).to());
                assert!((value - expected).abs() <= tolerance, "{self:?}[{index}]: {value}");
            }
            let shared = !matches!(self.kind, Kind::ReduceScatter(_));
            shared.then(|| bytemuck::cast_slice(&result).to_vec())
        }))
    }

    fn options<T>(&self, call: Call<T>, priority: Priority) -> Call<T> {
        call.id(self.id).priority(priority).compression(self.compression).timeout(PATIENCE)
    }
}

fn check(seed: u64, policy: Policy, transport: Transport) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (hosts, limited) = (random.u8(1..=3), random.bool());
    let security = if seed % 2 == 1 { tls() } else { Default::default() };
    let workers = cluster_with(random.usize(2..=5), transport, |_, config| {
        config.security = security.clone();
        config.policy = policy;
        config.listen.set_ip(Ipv4Addr::new(127, 0, 0, random.u8(1..=hosts)).into());
        config.concurrency_limit = NonZeroUsize::new(random.usize(..3)).filter(|_| limited);
        config.compress_above = 1 << 10;
    });
    let subset = |size| {
        let mut members = peers(&workers);
        random.shuffle(&mut members);
        members.truncate(random.usize(size..=workers.len()));
        members
    };
    let groups = [workers.len(), 2, 1].map(subset);
    let cases: Vec<_> = (0..24).map(|id| Case::random(id, &groups, &mut random)).collect();
    run(seed, &workers, &groups, &cases);
}

fn run(seed: u64, workers: &[Communicator], groups: &[Vec<Peer>], cases: &[Case]) {
    let results = each(workers, |worker: &Communicator| {
        let mut random = fastrand::Rng::with_seed(seed << 8 | u64::from(worker.peer().id.0));
        let views: Vec<_> = (0..).zip(groups).map(|(id, it)| worker.group(id, it).ok()).collect();
        let mut cases = cases.to_vec();
        random.shuffle(&mut cases);
        let start = |case: Case| {
            let starts = [
                Case::start::<f32>,
                Case::start::<f64>,
                Case::start::<bf16>,
                Case::start::<f16>,
                Case::start::<i32>,
                Case::start::<i64>,
            ];
            let (group, priority) = (views[case.group].as_ref()?, random.choice(PRIORITIES)?);
            Some((case.id, starts[usize::from(case.dtype)](case, group, priority)?))
        };
        let checks: Vec<_> = cases.into_iter().filter_map(start).collect();
        checks.into_iter().filter_map(|(id, check)| Some((id, check()?))).collect::<Vec<_>>()
    });
    let mut results = results.concat();
    results.sort_by_key(|(id, _)| *id);
    for same in results.chunk_by(|one, other| one.0 == other.0) {
        assert!(same.iter().all(|result| *result == same[0]), "seed {seed}: ranks differ");
    }
}

/// `FLOCKSTEP_TEST_SEEDS` sets how many seeds each policy gets.
fn check_all(transport: Transport, salt: u64) {
    let seeds = std::env::var("FLOCKSTEP_TEST_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    for (seed, policy) in (0..seeds * POLICIES.len() as u64).zip(POLICIES.into_iter().cycle()) {
        println!("seed {}, {policy:?}", 2 * seed + salt);
        check(2 * seed + salt, policy, transport);
    }
}

#[test]
fn every_operation_matches_a_serial_reference_in_shared_memory() {
    check_all(Transport::SharedMemory, 0);
}

#[test]
fn every_operation_matches_a_serial_reference_over_tcp() {
    check_all(Transport::Tcp, 1);
}

/// Up to 2 MiB a pair takes one round, so random lengths never reach its other plan.
#[test]
fn a_pair_matches_the_reference_on_both_sides_of_one_round() {
    let cases = [
        (Kind::AllReduce(ReduceOp::Sum), 0, 1 << 19),
        (Kind::AllReduce(ReduceOp::Sum), 0, (1 << 19) + 1),
        (Kind::AllReduce(ReduceOp::Mean), 1, 400_003),
        (Kind::ReduceScatter(ReduceOp::Max), 5, 270_001),
        (Kind::AllGather, 1, 270_001),
        (Kind::Broadcast(1), 5, 270_001),
    ];
    let compression = Compression::None;
    let case = |(id, (kind, dtype, len))| Case { id, group: 0, kind, dtype, len, compression };
    let cases: Vec<_> = (0..).zip(cases).map(case).collect();
    for (seed, transport) in (0..).zip(TRANSPORTS) {
        let workers = cluster(2, transport);
        run(seed, &workers, &[peers(&workers)], &cases);
    }
}
