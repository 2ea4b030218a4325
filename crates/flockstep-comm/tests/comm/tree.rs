//! The operations of a training run: tree reductions, byte transfers and probes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flockstep_comm::{CommError, Communicator, Compression, Peer, Transport, WorkerId};
use flockstep_core::message::comm::{CommMsg, LinkStats, Operation, Reduction, Roster, Task};
use flockstep_core::tree::{self, Node, TreeSum};
use flockstep_core::{Buffer, Filler};

use crate::harness::{
    Answer, TRANSPORTS, bits, cluster, cluster_with, noise, peers, submit, tag, task, until,
};

/// A step: who holds which subtree, and its values.
struct Step {
    elements: usize,
    leaves: u32,
    members: Vec<Peer>,
    owners: Arc<[Peer]>,
    cover: Vec<(Node, usize, Vec<f32>)>,
    in_place: bool,
}

impl Step {
    /// One micro-batch and one slice for each worker.
    fn even(workers: &[Communicator], values: impl Fn(usize) -> Vec<f32>) -> Self {
        let members = peers(workers);
        Self {
            elements: values(0).len(),
            leaves: workers.len() as u32,
            cover: (0..workers.len()).map(|it| (Node::leaf(it as u32), it, values(it))).collect(),
            owners: members.as_slice().into(),
            members,
            in_place: false,
        }
    }

    fn random(workers: &[Communicator], random: &mut fastrand::Rng) -> Self {
        let elements = random.choice([0, 1, 3, 700, 9_000, 70_001, 270_001]).unwrap();
        let leaves = random.u32(1..14);
        let mut cover = Vec::new();
        let mut start = 0;
        while start < leaves {
            let (end, holder) = (random.u32(start + 1..=leaves), random.usize(..workers.len()));
            let nodes = tree::cover(start..end, leaves);
            cover.extend(nodes.map(|node| (node, holder, noise(random, elements))));
            start = end;
        }
        let mut owners = peers(workers);
        random.shuffle(&mut owners);
        owners.truncate(random.usize(1..=workers.len()));
        let (members, in_place) = (peers(workers), random.bool());
        Self { elements, leaves, members, owners: owners.into(), cover, in_place }
    }

    fn task(&self, rank: usize, sequence: u64) -> Task {
        let cover = self.cover.iter().map(|(node, holder, _)| (*node, self.members[*holder].id));
        let mut roster = Roster::new(self.members.clone(), cover.collect());
        roster.has_neighbours = true;
        let mut reduction = Reduction::new(self.elements, self.leaves, Arc::clone(&self.owners));
        reduction.nodes = self.cover.iter().filter(|it| it.1 == rank).map(|it| it.0).collect();
        let host = roster.by_host().remove(&self.members[rank].address.ip()).map(Arc::new);
        reduction.neighbours =
            host.filter(|it| (2..self.members.len()).contains(&it.members.len()));
        reduction.in_place = self.in_place;
        reduction.roster = self.owners.contains(&self.members[rank]).then(|| Arc::new(roster));
        task(sequence, Operation::TreeReduce(reduction))
    }

    fn submit(&self, workers: &[Communicator], sequence: u64) -> Vec<Answer> {
        let ranks = workers.iter().enumerate();
        ranks.map(|(rank, worker)| submit(&worker.port(), self.task(rank, sequence))).collect()
    }

    fn contribute(&self, workers: &[Communicator], index: usize, sequence: u64) -> Arc<Buffer> {
        let (node, holder, values) = &self.cover[index];
        let data = Arc::new(workers[*holder].pool().copy_of(values).unwrap());
        let message = CommMsg::Contribute { tag: tag(sequence), node: *node, data: data.clone() };
        workers[*holder].port().send(message);
        data
    }

    fn expected(&self) -> Vec<f32> {
        let mut sum = TreeSum::new(self.leaves);
        for (node, _, values) in &self.cover {
            sum.push(*node, values.clone(), |left: Vec<f32>, right: Vec<f32>| {
                left.iter().zip(right).map(|(left, right)| left + right).collect()
            });
        }
        sum.finish().unwrap()
    }
}

/// A cluster whose workers take turns among so many loopback addresses.
fn on_hosts(size: usize, hosts: usize, transport: Transport) -> Vec<Communicator> {
    cluster_with(size, transport, |rank, config| {
        config.listen = ([127, 0, 0, 1 + (rank % hosts) as u8], 0).into();
    })
}

#[test]
fn a_host_sends_one_sum_of_its_subtrees_and_gets_the_root_once() {
    const ELEMENTS: usize = 1 << 19;
    for (compression, bytes) in [(Compression::None, 4), (Compression::Int8, 1)] {
        let workers = on_hosts(8, 2, Transport::Tcp);
        let mut step = Step::even(&workers, |rank| vec![rank as f32; ELEMENTS]);
        (0..8).for_each(|leaf| step.cover[leaf].1 = leaf % 4 * 2 + leaf / 4);
        let start = |(rank, worker): (usize, &Communicator)| {
            let mut task = step.task(rank, 0);
            task.compression = compression;
            submit(&worker.port(), task)
        };
        let answers = Vec::from_iter(workers.iter().enumerate().map(start));
        (0..8).for_each(|leaf| drop(step.contribute(&workers, leaf, 0)));
        let results = Vec::from_iter(answers.into_iter().map(|answer| answer.get().unwrap()));
        assert!(results.iter().all(|result| result[..] == results[0][..]));
        assert!(results[0].as_slice::<f32>().iter().all(|sum| (sum - 28.0).abs() < 1e-3));

        let links = workers.iter().flat_map(|worker| {
            let is_far = |link: &LinkStats| link.peer.0 % 2 != worker.peer().id.0 % 2;
            worker.stats().unwrap().links.into_iter().filter(is_far).collect::<Vec<_>>()
        });
        let crossed = links.map(|link| link.bytes_sent).sum::<u64>() as f64;
        assert!((2.0..2.1).contains(&(crossed / (ELEMENTS * bytes) as f64)), "{crossed}");
    }
}

#[test]
fn a_reduction_in_place_takes_no_second_buffer() {
    let workers = cluster(2, Transport::SharedMemory);
    let mut step = Step::even(&workers, |rank| vec![rank as f32 + 1.0; 600_000]);
    step.in_place = true;
    let answers = step.submit(&workers, 0);
    for (worker, (node, _, values)) in workers.iter().zip(&step.cover) {
        let data = Arc::new(worker.pool().copy_of(values).unwrap());
        worker.port().send(CommMsg::Contribute { tag: tag(0), node: *node, data });
    }
    for (worker, answer) in workers.iter().zip(answers) {
        assert!(answer.get().unwrap().as_slice::<f32>().iter().all(|&sum| sum == 3.0));
        assert_eq!(worker.pool().stats().allocated, 1);
    }
}

#[test]
fn any_cover_in_any_order_gives_the_bits_of_the_tree() {
    for (seed, transport) in (0..10).zip(TRANSPORTS.into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let workers = on_hosts(1 + seed as usize / 2, 1 + seed as usize % 3, transport);
        for sequence in 0..12 {
            let step = Step::random(&workers, &mut random);
            let mut events: Vec<_> = (0..step.cover.len()).map(Ok).collect();
            events.extend((0..workers.len()).map(Err));
            random.shuffle(&mut events);

            let (mut answers, mut inputs) = (Vec::new(), Vec::new());
            for event in events {
                let rank = event.map_or_else(|rank| rank, |index| step.cover[index].1);
                if answers.iter().all(|(other, _)| *other != rank) {
                    workers[rank].port().send(CommMsg::Retire { below: tag(sequence) });
                    answers.push((rank, submit(&workers[rank].port(), step.task(rank, sequence))));
                }
                inputs
                    .extend(event.map(|index| (index, step.contribute(&workers, index, sequence))));
            }
            let expected = step.expected();
            for (_, answer) in answers {
                assert!(bits(answer.get().unwrap().as_slice()) == bits(&expected), "seed {seed}");
            }
            for (index, input) in inputs {
                let input = Arc::into_inner(input).expect("the engine has let go");
                assert!(bits(input.as_slice()) == bits(&step.cover[index].2));
            }
        }
    }
}

#[test]
fn a_subtree_travels_while_its_end_is_still_being_written() {
    const ELEMENTS: usize = 600_000;
    for transport in TRANSPORTS {
        let workers = cluster(2, transport);
        let step = Step::even(&workers, |rank| {
            noise(&mut fastrand::Rng::with_seed(rank as u64), ELEMENTS)
        });
        let answers = step.submit(&workers, 0);
        step.contribute(&workers, 0, 0);

        let (node, _, values) = &step.cover[1];
        let mut filler = Filler::new(workers[1].pool().take(4 * ELEMENTS).unwrap());
        for part in [0..100_001, 100_001..ELEMENTS - 1] {
            assert!(filler.append(&values[part.clone()]));
            let data = filler.filled().clone();
            workers[1].port().send(CommMsg::ContributePart { tag: tag(0), node: *node, data });
            // Worker 1 sends the first half to its owner, and then the sums of the second.
            let least = 4 * (part.end as u64 - 5_000);
            until(&workers[1], |stats| stats.links.iter().any(|link| link.bytes_sent >= least));
        }
        assert!(filler.append(&values[ELEMENTS - 1..]));
        workers[1].port().send(CommMsg::Contribute {
            tag: tag(0),
            node: *node,
            data: filler.finish(),
        });
        for answer in answers {
            assert!(bits(answer.get().unwrap().as_slice()) == bits(&step.expected()));
        }
    }
}

#[test]
fn a_subtree_that_is_not_the_rest_of_its_first_part_is_refused() {
    let workers = cluster(1, Transport::Auto);
    let step = Step::even(&workers, |_| vec![1.0; 10]);
    let answer = step.submit(&workers, 0).remove(0);
    let data = Filler::new(workers[0].pool().take(40).unwrap()).filled().clone();
    workers[0].port().send(CommMsg::ContributePart { tag: tag(0), node: Node::leaf(0), data });
    step.contribute(&workers, 0, 0);
    assert!(answer.get().unwrap_err().to_string().contains("does not go on from its earlier part"));
}

#[test]
fn a_lone_subtree_is_answered_with_itself() {
    let workers = cluster(1, Transport::Auto);
    let step = Step::even(&workers, |_| vec![1.0; 100_000]);
    let answer = step.submit(&workers, 0).remove(0);
    let input = step.contribute(&workers, 0, 0);
    assert!(Arc::ptr_eq(&answer.get().unwrap(), &input));
    assert_eq!(Arc::strong_count(&input), 1);
}

#[test]
fn the_wait_for_a_slow_member_does_not_count_against_its_link_s_bandwidth() {
    const PAUSE: Duration = Duration::from_millis(150);
    for transport in TRANSPORTS {
        let workers = cluster(2, transport);
        let step = Step::even(&workers, |_| vec![1.0; 50_000]);
        let start = Instant::now();
        let answers = step.submit(&workers, 0);
        step.contribute(&workers, 0, 0);
        until(&workers[1], |stats| stats.bytes_received > 99_000);
        until(&workers[0], |it| it.links[0].shared_memory || it.links[0].bandwidth.is_some());
        // Time passing is what is tested here. A slow machine only widens the margin.
        std::thread::sleep(PAUSE);
        step.contribute(&workers, 1, 0);
        answers.into_iter().for_each(|answer| drop(answer.get().unwrap()));
        let busy = 200_000.0 / workers[0].stats().unwrap().links[0].bandwidth.unwrap();
        assert!(busy < (start.elapsed() - PAUSE).as_secs_f64(), "{busy}");
    }
}

#[test]
fn a_death_is_named_even_to_members_that_never_met_the_dead() {
    for transport in TRANSPORTS {
        let mut workers = cluster(3, transport);
        let mut step = Step::even(&workers, |rank| vec![rank as f32 + 1.0; 50_000]);
        step.owners = [workers[0].peer()].into();
        let mut answers = step.submit(&workers, 0);
        let held = [0, 1].map(|index| step.contribute(&workers, index, 0));
        until(&workers[0], |stats| stats.running == 1);
        drop(workers.pop());
        assert_eq!(
            answers.pop().unwrap().get().unwrap_err(),
            CommError::Stopped { on: WorkerId(2) }
        );
        for answer in answers {
            let error = answer.get().unwrap_err();
            assert!(matches!(error, CommError::Unreachable { peer: WorkerId(2), .. }), "{error}");
        }

        // The survivors give the same buffers to the next attempt.
        step.members.pop();
        step.cover[2].1 = 1;
        let answers = step.submit(&workers, 1);
        for (rank, data) in held.into_iter().enumerate() {
            let node = Node::leaf(rank as u32);
            workers[rank].port().send(CommMsg::Contribute { tag: tag(1), node, data });
        }
        step.contribute(&workers, 2, 1);
        for answer in answers {
            assert!(answer.get().unwrap().as_slice::<f32>() == [6.0; 50_000]);
        }
        assert_eq!(workers[0].stats().unwrap().links.len(), 1);
    }
}

#[test]
fn retiring_ends_tasks_on_both_sides_and_leaves_nothing_behind() {
    for transport in TRANSPORTS {
        let workers = cluster(2, transport);
        let step = Step::even(&workers, |_| vec![1.0; 600]);
        let cancelled = CommError::Cancelled { by: WorkerId(1) };

        // Worker 1 never submits these, and hears of one before it retires them and of one after.
        let before = submit(&workers[0].port(), step.task(0, 0));
        step.contribute(&workers, 0, 0);
        until(&workers[1], |stats| stats.unmatched == 1);
        workers[1].port().send(CommMsg::Retire { below: tag(2) });
        assert_eq!(before.get().unwrap_err(), cancelled);
        assert_eq!(submit(&workers[0].port(), step.task(0, 1)).get().unwrap_err(), cancelled);
        assert_eq!(submit(&workers[1].port(), step.task(1, 1)).get().unwrap_err(), cancelled);

        let answers = step.submit(&workers, 2);
        workers[1].port().send(CommMsg::Retire { below: tag(3) });
        answers.into_iter().for_each(|answer| assert_eq!(answer.get().unwrap_err(), cancelled));
        for worker in &workers {
            until(worker, |stats| stats.unmatched + stats.queued + stats.running == 0);
        }
    }
}

#[test]
fn int8_keeps_the_tail_exact_and_makes_good_its_errors_across_tags() {
    const STEPS: u64 = 20;
    for transport in TRANSPORTS {
        let workers = cluster(3, transport);
        // Beside a 1, a step of int8 is 1/127: without feedback, 0.001 would always round to 0.
        let value = |index: usize| if index.is_multiple_of(64) { 1.0 } else { 0.001 };
        let step = Step::even(&workers, |_| (0..20_000).map(value).collect());
        let expected = step.expected();
        let mut total = vec![0.0; 20_000];
        for sequence in 0..STEPS {
            let start = |(rank, worker): (usize, &Communicator)| {
                let mut task = step.task(rank, sequence);
                (task.compression, task.exact_tail) = (Compression::Int8, 100);
                let answer = submit(&worker.port(), task);
                step.contribute(&workers, rank, sequence);
                answer
            };
            let answers: Vec<_> = workers.iter().enumerate().map(start).collect();
            let results: Vec<_> = answers.into_iter().map(|it| it.get().unwrap()).collect();
            assert!(results.iter().all(|result| result[..] == results[0][..]));
            let result = results[0].as_slice::<f32>();
            assert_eq!(result[19_900..], expected[19_900..]);
            total.iter_mut().zip(result).for_each(|(total, value)| *total += value);
        }
        // What is missing is one rounding on each of two members, and one on the owner.
        for (total, expected) in total.iter().zip(&expected) {
            assert!((total - expected * STEPS as f32).abs() <= 2.6 / 127.0, "{total}");
        }
        let plain_bytes = STEPS * 20_000 * 4 * 4 / 3;
        assert!(workers[0].stats().unwrap().bytes_sent < plain_bytes * 28 / 100);
    }
}

#[test]
fn a_plan_that_cannot_work_is_an_error_on_every_member() {
    let workers = cluster(2, Transport::Auto);
    let mut step = Step::even(&workers, |_| vec![1.0; 10]);
    step.owners = [workers[0].peer()].into();
    let errors = |answers: [Answer; 2]| answers.map(|it| it.get().unwrap_err().to_string());

    step.leaves = 3;
    for error in errors([0, 1].map(|rank| submit(&workers[rank].port(), step.task(rank, 0)))) {
        assert!(error.contains("do not cover 3 leaves"), "{error}");
    }
    step.leaves = 2;
    let owner = submit(&workers[0].port(), step.task(0, 1));
    step.cover[1].1 = 0;
    for error in errors([owner, submit(&workers[1].port(), step.task(1, 1))]) {
        assert!(error.contains("who holds which subtrees"), "{error}");
    }
    step.cover[1] = (Node::leaf(1), 1, vec![1.0; 9]);
    let answers = [0, 1].map(|rank| submit(&workers[rank].port(), step.task(rank, 2)));
    step.contribute(&workers, 1, 2);
    for error in errors(answers) {
        assert!(error.contains("36 bytes is not 10 of f32"), "{error}");
    }
}

#[test]
fn a_receive_takes_whatever_length_is_sent() {
    for transport in TRANSPORTS {
        let workers = cluster(2, transport);
        for (sequence, len) in (0..).zip([0, 1, 5_000, 32_769, 3_000_001]) {
            let bytes: Vec<u8> = (0..len).map(|index: u32| (index % 251) as u8).collect();
            let data = Arc::new(workers[0].pool().copy_of(&bytes).unwrap());
            let send = task(sequence, Operation::Send { to: workers[1].peer(), data });
            let sent = submit(&workers[0].port(), send);
            if sequence % 2 == 0 {
                until(&workers[1], |stats| stats.unmatched == 1);
            }
            let receive = task(sequence, Operation::Receive { from: workers[0].peer() });
            assert!(submit(&workers[1].port(), receive).get().unwrap()[..] == bytes);
            assert!(sent.get().unwrap().is_empty());
        }
    }
}

#[test]
fn a_probe_names_the_peer_that_does_not_answer() {
    for transport in TRANSPORTS {
        let mut workers = cluster(3, transport);
        let probe = Operation::Probe { peers: peers(&workers).into() };
        submit(&workers[0].port(), task(0, probe.clone())).get().unwrap();
        drop(workers.pop());
        let error = submit(&workers[0].port(), task(1, probe)).get().unwrap_err();
        let named =
            matches!(error, CommError::Unreachable { from: WorkerId(0), peer: WorkerId(2), .. });
        assert!(named, "{error}");
    }
}
