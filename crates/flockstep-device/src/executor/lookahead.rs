//! A guess at the micro-batches that a device will compute next.

use flockstep_core::tree::{Leaves, Node};
use flockstep_core::{Batching, Head};

/// The steps that are looked at, as leases may change in any of them.
const STEPS: usize = 8;

/// The step after `head` and all later ones, each with the head that it follows.
pub(super) fn steps(batching: Batching, head: Head) -> impl Iterator<Item = (Head, Leaves)> {
    let start = move |head: &Head| batching.settle(head.position);
    let next = move |head: &Head| Some(head.next(head.term, batching.after(start(head)), None));
    std::iter::successors(Some(head), next).map(move |head| (head, batching.leaves(start(&head))))
}

/// What follows micro-batch `index` of the step after `head`, if the `lease` stays as it is. Each
/// is an index, with the head that its step follows.
pub(super) fn upcoming(
    batching: Batching,
    head: Head,
    lease: &[Node],
    index: u32,
) -> impl Iterator<Item = (Head, u32)> {
    let all = steps(batching, head).take(STEPS).flat_map(move |(head, leaves)| {
        lease.iter().flat_map(move |&node| leaves.under(node)).map(move |index| (head, index))
    });
    all.skip_while(move |&(its, at)| its.step == head.step && at <= index)
}

#[cfg(test)]
mod tests {
    use flockstep_core::Config;
    use flockstep_core::workload::Dataset;

    use super::*;

    #[test]
    fn the_rest_of_the_lease_comes_first_and_then_what_later_steps_have_of_it() {
        let mut config = Config::default();
        (config.micro_batches, config.micro_batch_size) = (4, 1);
        let batching = Batching::new(&config, &Dataset::new(7, "seven"));
        let lease = [Node { start: 2, end: 4 }];
        let next =
            upcoming(batching, Head::START, &lease, 2).map(|(head, index)| (head.step, index));
        assert_eq!(next.take(4).collect::<Vec<_>>(), [(0, 3), (1, 2), (2, 2), (2, 3)]);
    }
}
