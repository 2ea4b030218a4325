//! How a member of a group gets its slice of every subtree, and finishes the tree for that slice.
//!
//! In a *stage*, some members cut their subtrees into one slice for each of them, and each adds up
//! what it gets. If there are several hosts, the members of each do that first, so that only the
//! host's sums cross the network. In the last stage a member deals with its like on every host.
//!
//! A stage's slices come in *turns*: first each member's first subtree, then the second of those
//! that have one, and so on. They are the rows of one matrix, in the order in which they come.

use std::collections::BTreeMap;

use flockstep_core::message::group::{Plan, Seat};
use flockstep_core::tree::{Node, TreeSum};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(crate) struct Stage {
    /// The ranks that take part with this one, in the order of their slices.
    peers: Vec<u32>,
    /// The ranks that send in each turn.
    turns: Vec<Vec<u32>>,
    additions: Vec<Addition>,
    /// The rows that are then this member's subtrees, from left to right.
    roots: Vec<usize>,
}

/// Adds `count` rows, `stride` apart, to as many others. One kernel does it, so that a tree of
/// hundreds of equal subtrees takes one for each level.
#[derive(Debug, Serialize)]
struct Addition {
    into: usize,
    source: usize,
    count: usize,
    stride: usize,
}

/// The stages of the member in `seat`. The last one leaves it a slice of the whole sum.
pub(crate) fn stages(plan: &Plan, &Seat { rank, size, per_host, .. }: &Seat) -> Vec<Stage> {
    if per_host == 1 || per_host == size {
        return vec![Stage::new((0..size).collect(), plan).0];
    }
    let mut hosts =
        vec![Plan { leaves: plan.leaves, cover: Vec::new() }; (size / per_host) as usize];
    plan.cover.iter().for_each(|&held| hosts[(held.1 / per_host) as usize].cover.push(held));
    let likes = Vec::from_iter((rank % per_host..size).step_by(per_host as usize));
    let (mut within, mut between) = (Vec::new(), Plan { leaves: plan.leaves, cover: Vec::new() });
    for (host, &like) in hosts.iter().zip(&likes) {
        let first = like - like % per_host;
        let (stage, sums) = Stage::new((first..first + per_host).collect(), host);
        within.push(stage);
        between.cover.extend(sums.into_iter().map(|node| (node, like)));
    }
    between.cover.sort_unstable();
    vec![within.swap_remove((rank / per_host) as usize), Stage::new(likes, &between).0]
}

impl Stage {
    /// The stage in which `peers` add up what they can of `plan`, and the subtrees that it leaves.
    fn new(peers: Vec<u32>, plan: &Plan) -> (Self, Vec<Node>) {
        let (mut held, mut arrivals) = (BTreeMap::<u32, usize>::new(), Vec::new());
        for (index, &(_, rank)) in plan.cover.iter().enumerate() {
            let turn = held.entry(rank).or_default();
            arrivals.push((*turn, rank, index));
            *turn += 1;
        }
        arrivals.sort_unstable();
        let turns = arrivals.chunk_by(|one, other| one.0 == other.0);
        let turns = turns.map(|turn| turn.iter().map(|arrival| arrival.1).collect()).collect();
        let mut rows = vec![0; arrivals.len()];
        arrivals.iter().enumerate().for_each(|(row, arrival)| rows[arrival.2] = row);

        // Sums of one height do not depend on each other.
        let (mut sum, mut pairs) = (TreeSum::new(plan.leaves), Vec::new());
        for (&(node, _), row) in plan.cover.iter().zip(rows) {
            sum.push(node, (0_u32, row), |left, right| {
                let height = left.0.max(right.0) + 1;
                pairs.push((height, left.1, right.1));
                (height, left.1)
            });
        }
        pairs.sort_unstable();
        let additions = pairs.chunk_by(|one, other| one.0 == other.0).flat_map(gather).collect();
        let (nodes, roots) = sum.complete().iter().map(|&(node, (_, row))| (node, row)).unzip();
        (Self { peers, turns, additions, roots }, nodes)
    }
}

/// Joins the pairs of rows of one level that lie evenly apart.
fn gather(level: &[(u32, usize, usize)]) -> Vec<Addition> {
    let mut additions = Vec::<Addition>::new();
    for &(_, into, source) in level {
        let run = additions.last_mut().filter(|run| run.into + source == run.source + into);
        match run {
            Some(run) if run.count == 1 => (run.count, run.stride) = (2, into - run.into),
            Some(run) if into == run.into + run.count * run.stride => run.count += 1,
            _ => additions.push(Addition { into, source, count: 1, stride: 1 }),
        }
    }
    additions
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use flockstep_core::message::group::Library;

    use super::*;

    fn brackets(node: Node) -> String {
        let pair = |[left, right]: [Node; 2]| format!("({}+{})", brackets(left), brackets(right));
        node.children().map_or(node.start.to_string(), pair)
    }

    fn any_cover(node: Node, random: &mut fastrand::Rng) -> Vec<Node> {
        match node.children().filter(|_| random.u8(..5) > 0) {
            Some(children) => children.map(|child| any_cover(child, random)).concat(),
            None => vec![node],
        }
    }

    fn seat(rank: u32, hosts: u32, per_host: u32) -> Seat {
        let (library, size, patience) = (Library::Gloo, hosts * per_host, Duration::ZERO);
        Seat { library, rank, size, per_host, shares_gpu: false, patience }
    }

    /// What a member is left with after `stage`, given what each rank held before.
    fn play(stage: &Stage, held: &[Vec<String>]) -> Vec<String> {
        let mut rows = Vec::new();
        for (turn, ranks) in stage.turns.iter().enumerate() {
            let sends = |rank: &&u32| turn < held[**rank as usize].len();
            assert!(stage.peers.iter().filter(sends).eq(ranks));
            rows.extend(ranks.iter().map(|&rank| held[rank as usize][turn].clone()));
        }
        for &Addition { into, source, count, stride } in &stage.additions {
            for at in (0..count).map(|index| index * stride) {
                rows[into + at] = format!("({}+{})", rows[into + at], rows[source + at]);
            }
        }
        stage.roots.iter().map(|&root| rows[root].clone()).collect()
    }

    #[test]
    fn any_plan_on_any_hosts_is_added_in_the_order_of_the_tree() {
        for seed in 0..500 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (hosts, per_host) = (random.u32(1..5), random.u32(1..5));
            let (whole, size) = (Node { start: 0, end: random.u32(1..40) }, hosts * per_host);
            let cover = any_cover(whole, random).into_iter().map(|node| (node, random.u32(..size)));
            let plan = Plan { leaves: whole.end, cover: cover.collect() };
            let all =
                Vec::from_iter((0..size).map(|rank| stages(&plan, &seat(rank, hosts, per_host))));
            let own = |rank| plan.nodes_of(rank).into_iter().map(brackets).collect();
            let mut held = Vec::from_iter((0..size).map(own));
            for number in 0..all[0].len() {
                held = all.iter().map(|stages| play(&stages[number], &held)).collect();
            }
            assert!(held.iter().all(|sums| *sums == [brackets(whole)]), "seed {seed}");
        }
    }

    #[test]
    fn equal_leases_take_one_addition_for_each_level_and_one_sum_leaves_each_host() {
        let plan = Plan { leaves: 512, cover: (0..512).map(|it| (Node::leaf(it), it)).collect() };
        let shape = |stage: &Stage| (stage.turns.concat().len(), stage.additions.len());
        assert_eq!(
            Vec::from_iter(stages(&plan, &seat(9, 64, 8)).iter().map(shape)),
            [(8, 3), (64, 6)]
        );
    }
}
