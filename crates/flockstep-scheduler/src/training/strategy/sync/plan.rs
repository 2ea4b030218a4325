//! Shares a step's leaves among workers so that all finish together, in few subtrees.
//!
//! Each subtree is sent whole, so a lease is made of large ones, which need not be neighbours. They
//! are dealt to hosts first, so that a host can add its workers' subtrees up before it sends them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use flockstep_core::tree::{Node, cover};

use crate::training::replica::median;

/// So much of a pace's distance from the median is taken for noise, which should not move leases.
pub(super) const NOISE: f64 = 1.15;
/// How much longer than fair shares a step may compute, in the costs of a subtree, to save some.
const SLACKS: [u32; 4] = [0, 1, 2, 4];

/// A worker that may be given leaves.
#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    /// Its time for one leaf. An unknown one is taken to be the median.
    pub(super) pace: Option<Duration>,
    /// The leaves that it has yet to compute already.
    pub(super) backlog: u32,
    pub(super) host: IpAddr,
}

/// The leaves to share: `gaps`, in order, in the tree over `leaves`.
#[derive(Debug)]
pub(super) struct Work<'a> {
    pub(super) gaps: &'a [Range<u32>],
    pub(super) leaves: u32,
    /// The time that each subtree adds to its worker's step.
    pub(super) subtree_cost: Duration,
}

/// The leaves that a worker or a host should get: at `least`, and at `most`.
#[derive(Debug, Clone, Copy, Default)]
struct Quota {
    least: u32,
    most: u32,
}

/// The subtrees for each candidate. Earlier candidates win ties.
pub(super) fn share(work: &Work<'_>, candidates: &[Candidate]) -> Vec<Vec<Node>> {
    let paces = steady_paces(candidates);
    let busy = |worker: usize, count: u32| paces[worker] * (candidates[worker].backlog + count);

    // In fair shares, each leaf goes to whoever would finish it first.
    let (mut fair, mut end) = (vec![0; candidates.len()], Duration::ZERO);
    let mut next: BinaryHeap<_> = (0..candidates.len()).map(|w| Reverse((busy(w, 1), w))).collect();
    for _ in work.gaps.iter().flat_map(Range::clone) {
        let Some(Reverse((finished, worker))) = next.pop() else { break };
        (fair[worker], end) = (fair[worker] + 1, finished);
        next.push(Reverse((busy(worker, fair[worker] + 1), worker)));
    }

    // Whoever has a fair share gets something, which keeps its pace measured.
    let rooms = SLACKS.map(|slack| {
        let end = end + work.subtree_cost * slack;
        let room = |worker: usize| {
            let fits = (end.as_nanos() / paces[worker].as_nanos()).min(u32::MAX.into()) as u32;
            fits.saturating_sub(candidates[worker].backlog).min(work.leaves)
        };
        Vec::from_iter((0..fair.len()).map(|w| if fair[w] > 0 { room(w) } else { 0 }))
    });
    let mut rooms = Vec::from(rooms);
    rooms.dedup();
    let plans = rooms.iter().map(|rooms| deal_by_host(work, candidates, rooms));
    plans.min_by_key(|leases| time_at(&paces, work, candidates, leases)).unwrap_or_default()
}

/// How long these `leases` would take.
pub(super) fn time(work: &Work<'_>, candidates: &[Candidate], leases: &[Vec<Node>]) -> Duration {
    time_at(&steady_paces(candidates), work, candidates, leases)
}

fn time_at(
    paces: &[Duration],
    work: &Work<'_>,
    candidates: &[Candidate],
    leases: &[Vec<Node>],
) -> Duration {
    let leased = leases.iter().enumerate().filter(|(_, nodes)| !nodes.is_empty());
    let times = leased.map(|(worker, nodes)| {
        let leaves: u32 = nodes.iter().map(|node| node.size()).sum();
        paces[worker] * (candidates[worker].backlog + leaves)
            + work.subtree_cost * nodes.len() as u32
    });
    times.max().unwrap_or_default()
}

/// Deals the work to hosts, and each host's to its candidates, which have these `rooms`.
fn deal_by_host(work: &Work<'_>, candidates: &[Candidate], rooms: &[u32]) -> Vec<Vec<Node>> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for (worker, candidate) in candidates.iter().enumerate().filter(|it| rooms[it.0] > 0) {
        hosts.entry(candidate.host).or_default().push(worker);
    }
    let mut hosts = Vec::from_iter(hosts.into_values());
    hosts.sort_unstable();
    let quota = |workers: &[usize]| {
        let most = workers.iter().fold(0, |sum: u32, &worker| sum.saturating_add(rooms[worker]));
        Quota { least: workers.len() as u32, most }
    };
    let nodes = work.gaps.iter().flat_map(|gap| cover(gap.clone(), work.leaves)).collect();
    let of_hosts = deal(nodes, hosts.iter().map(|workers| quota(workers)).collect());
    let mut leases = vec![Vec::new(); candidates.len()];
    for (workers, nodes) in hosts.iter().zip(of_hosts) {
        let dealt = deal(nodes, workers.chunks(1).map(quota).collect());
        workers.iter().zip(dealt).for_each(|(&worker, nodes)| leases[worker] = work.join(nodes));
    }
    leases
}

/// Deals `nodes` from the largest down, each to whoever is owed or has room for the most. One that
/// does not fit, or that others need a part of, is split.
fn deal(nodes: Vec<Node>, mut quotas: Vec<Quota>) -> Vec<Vec<Node>> {
    let mut left: u32 = nodes.iter().map(|node| node.size()).sum();
    let mut owed: u32 = quotas.iter().map(|quota| quota.least).sum();
    let by_size = |node: Node| (node.size(), Reverse(node));
    let by_need = |taker, quota: Quota| (quota.least > 0, quota.most, Reverse(taker));
    let mut nodes = BinaryHeap::from_iter(nodes.into_iter().map(by_size));
    let mut takers = BinaryHeap::from_iter(quotas.iter().enumerate().map(|(t, &q)| by_need(t, q)));
    let mut dealt = vec![Vec::new(); quotas.len()];
    while let Some(((size, Reverse(node)), &(.., Reverse(taker)))) = nodes.pop().zip(takers.peek())
    {
        let quota = &mut quotas[taker];
        let paid = quota.least.min(size);
        if let Some(children) = node.children()
            && (size > quota.most || left - size < owed - paid)
        {
            nodes.extend(children.map(by_size));
            continue;
        }
        *quota = Quota { least: quota.least - paid, most: quota.most.saturating_sub(size) };
        (left, owed) = (left - size, owed - paid);
        dealt[taker].push(node);
        takers.pop();
        takers.push(by_need(taker, *quota));
    }
    dealt
}

impl Work<'_> {
    /// The fewest subtrees that have the leaves of `nodes`, from left to right.
    fn join(&self, mut nodes: Vec<Node>) -> Vec<Node> {
        nodes.sort_unstable();
        let runs = nodes.chunk_by(|left, right| left.end == right.start);
        runs.flat_map(|run| cover(run[0].start..run[run.len() - 1].end, self.leaves)).collect()
    }
}

fn steady_paces(candidates: &[Candidate]) -> Vec<Duration> {
    let floor = Duration::from_micros(1);
    let median =
        median(candidates.iter().map(|c| c.pace)).unwrap_or(Duration::from_millis(100)).max(floor);
    let nearest = |pace: Duration| median.clamp(pace.div_f64(NOISE), pace.mul_f64(NOISE));
    let steady = |pace: Option<Duration>| pace.map_or(median, nearest).max(floor);
    candidates.iter().map(|candidate| steady(candidate.pace)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(number: u8) -> IpAddr {
        [10, 0, 0, number].into()
    }

    fn leases(leaves: u32, subtree_ms: u64, candidates: &[Candidate]) -> Vec<Vec<Node>> {
        let gap = 0..leaves;
        let work = Work { gaps: &[gap], leaves, subtree_cost: Duration::from_millis(subtree_ms) };
        share(&work, candidates)
    }

    fn idle(paces: &[u64]) -> Vec<Candidate> {
        paces
            .iter()
            .map(|&ms| Candidate {
                pace: Some(Duration::from_millis(ms)),
                backlog: 0,
                host: host(0),
            })
            .collect()
    }

    fn sizes(leaves: u32, subtree_ms: u64, candidates: &[Candidate]) -> Vec<u32> {
        leases(leaves, subtree_ms, candidates)
            .iter()
            .map(|nodes| nodes.iter().map(|node| node.size()).sum())
            .collect()
    }

    #[test]
    fn shares_follow_speed() {
        assert_eq!(sizes(21, 0, &idle(&[10, 30, 10])), [9, 3, 9]);
        assert_eq!(sizes(4, 0, &idle(&[10, 1000])), [4, 0]);
    }

    #[test]
    fn noise_and_unknown_paces_leave_shares_equal() {
        let mut candidates = idle(&[100, 110, 92, 100]);
        candidates[3].pace = None;
        assert_eq!(sizes(64, 0, &candidates), [16; 4]);
    }

    #[test]
    fn workers_beyond_the_micro_batches_get_none() {
        assert_eq!(sizes(2, 0, &idle(&[10, 10, 10])), [1, 1, 0]);
    }

    #[test]
    fn costly_subtrees_outweigh_a_small_imbalance() {
        assert_eq!(sizes(16, 0, &idle(&[10, 13])), [9, 7]);
        assert_eq!(sizes(8, 0, &idle(&[10, 14])), [4, 4]);
        assert_eq!(sizes(16, 20, &idle(&[10, 13])), [8, 8]);
    }

    #[test]
    fn a_lease_is_a_few_large_subtrees_wherever_they_lie() {
        let seven = idle(&[10; 7]);
        assert_eq!(sizes(64, 0, &seven), [10, 10, 10, 10, 8, 8, 8]);
        assert_eq!(leases(64, 0, &seven).concat().len(), 11);
    }

    #[test]
    fn the_workers_of_a_host_share_one_subtree_in_whatever_order_they_joined() {
        let mut candidates = idle(&[10; 8]);
        (0..8).for_each(|worker| candidates[worker].host = host(worker as u8 % 2));
        let starts = leases(64, 0, &candidates).into_iter().map(|nodes| nodes[0].start);
        assert_eq!(Vec::from_iter(starts), [0, 32, 8, 40, 16, 48, 24, 56]);
    }

    #[test]
    fn lost_work_goes_to_whoever_is_free_first() {
        let mut candidates = idle(&[10, 10]);
        candidates[0].backlog = 3;
        assert_eq!(sizes(5, 0, &candidates), [1, 4]);
    }

    #[test]
    fn any_gaps_are_covered_exactly_once() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut edges: Vec<_> =
                (0..2 * random.usize(1..4)).map(|_| random.u32(0..=50)).collect();
            edges.sort_unstable();
            let gaps: Vec<_> = edges.chunks(2).map(|edge| edge[0]..edge[1]).collect();
            let paces: Vec<_> = (0..random.usize(1..9)).map(|_| random.u64(0..40)).collect();
            let work = Work {
                gaps: &gaps,
                leaves: 50,
                subtree_cost: Duration::from_millis(random.u64(0..30)),
            };
            let mut candidates = idle(&paces);
            candidates.iter_mut().for_each(|candidate| candidate.host = host(random.u8(..3)));
            let mut leased = share(&work, &candidates).concat();
            leased.sort_unstable();
            let leased = leased.into_iter().flat_map(|node| node.start..node.end);
            assert!(leased.eq(gaps.iter().flat_map(Range::clone)), "seed {seed}");
        }
    }
}
