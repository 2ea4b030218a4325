//! What follows from the bits that workers have got: a pure function of those.

use std::collections::{BTreeMap, BTreeSet};

use flockstep_core::{Digest, WorkerId};

/// One worker's result for one micro-batch. Only those of one `kind` of device are compared.
#[derive(Debug, Clone)]
pub(super) struct Vote {
    pub(super) worker: WorkerId,
    pub(super) kind: String,
    /// Whether the worker has contributed to steps, or passed an audit before.
    pub(super) is_veteran: bool,
    pub(super) index: u32,
    pub(super) digest: Digest,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Agreed,
    /// These workers are wrong, and each with whether it was wrong every time.
    Wrong(BTreeMap<WorkerId, bool>),
    /// These workers differ, and nothing says which is right.
    Disputed(BTreeSet<WorkerId>),
    /// The workload does not repeat its bits, whoever computes it.
    Impure,
}

pub(super) fn of(votes: &[Vote]) -> Verdict {
    let mut kinds = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for vote in votes {
        kinds.entry(&vote.kind).or_default().entry(vote.index).or_default().push(vote);
    }
    let mut verdicts = kinds
        .values()
        .map(|ballots| of_one_kind(&Vec::from_iter(ballots.values().map(Vec::as_slice))));
    verdicts.find(|verdict| *verdict != Verdict::Agreed).unwrap_or(Verdict::Agreed)
}

/// A *ballot* is all the votes on one micro-batch.
fn of_one_kind(ballots: &[&[&Vote]]) -> Verdict {
    let workers = |votes: &[&Vote]| BTreeSet::from_iter(votes.iter().map(|vote| vote.worker));
    let everyone = workers(&ballots.concat());
    let (mut unsteady, mut disputed) = (BTreeSet::new(), BTreeSet::new());
    let (mut wrong, mut right) = (BTreeSet::new(), BTreeSet::new());
    for ballot in ballots {
        let mut first = BTreeMap::new();
        let differs =
            |vote: &&&Vote| *first.entry(vote.worker).or_insert(vote.digest) != vote.digest;
        unsteady.extend(ballot.iter().filter(differs).map(|vote| vote.worker));
        match truth(ballot) {
            Some(truth) => {
                for vote in *ballot {
                    if vote.digest == truth { &mut right } else { &mut wrong }.insert(vote.worker);
                }
            }
            None if ballot.iter().all(|vote| vote.digest == ballot[0].digest) => {}
            None => disputed.extend(workers(ballot)),
        }
    }
    if unsteady == everyone || wrong == everyone {
        Verdict::Impure
    } else if !disputed.is_empty() {
        Verdict::Disputed(disputed)
    } else if wrong.is_empty() {
        Verdict::Agreed
    } else {
        Verdict::Wrong(wrong.into_iter().map(|worker| (worker, !right.contains(&worker))).collect())
    }
}

/// The digest that has the most veterans, and then the most workers, if those are at least two. So
/// newcomers alone, who may all have one stale copy of the data, never convict a veteran.
fn truth(ballot: &[&Vote]) -> Option<Digest> {
    let mut support = BTreeMap::<_, BTreeMap<_, _>>::new();
    for vote in ballot {
        support.entry(vote.digest).or_default().insert(vote.worker, vote.is_veteran);
    }
    let rank = |(digest, by): (_, BTreeMap<_, bool>)| {
        ((by.values().filter(|&&it| it).count(), by.len()), digest)
    };
    let mut ranked = Vec::from_iter(support.into_iter().map(rank));
    ranked.sort_unstable();
    let (best @ (_, workers), digest) = ranked.pop()?;
    (workers > 1 && ranked.pop().is_none_or(|(second, _)| second < best)).then_some(digest)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a worker's results for two micro-batches, twice each. `*` marks a veteran.
    fn verdict(workers: &str) -> String {
        let votes = (0..).zip(workers.split(' ')).flat_map(|(worker, word)| {
            (0..).zip(word.trim_end_matches('*').bytes()).map(move |(turn, result)| Vote {
                worker: WorkerId(worker),
                kind: result.is_ascii_uppercase().to_string(),
                is_veteran: word.ends_with('*'),
                index: turn / 2,
                digest: Digest::of(&[result]),
            })
        });
        format!("{:?}", of(&Vec::from_iter(votes))).replace("WorkerId", "")
    }

    #[test]
    fn a_third_opinion_names_the_wrong_worker() {
        assert_eq!(verdict("aabb aabb AABB AABB"), "Agreed");
        assert_eq!(verdict("aabb xxyy aabb"), "Wrong({(1): true})");
        assert_eq!(verdict("aabb xabb aabb"), "Wrong({(1): false})");
        assert_eq!(verdict("aabb xabb"), "Wrong({(1): false})");
        assert_eq!(verdict("aa* aa* xx xx xx"), "Wrong({(2): true, (3): true, (4): true})");
        assert_eq!(verdict("xx* aa* aa"), "Wrong({(0): true})");
        assert_eq!(verdict("aa* aa xx xx"), "Wrong({(2): true, (3): true})");
    }

    #[test]
    fn without_one_nobody_is_accused() {
        assert_eq!(verdict("aabb* xxyy"), "Disputed({(0), (1)})");
        assert_eq!(verdict("aabb wxyz AABB AABB"), "Disputed({(0), (1)})");
        assert_eq!(verdict("aa aa xx xx"), "Disputed({(0), (1), (2), (3)})");
        for all in ["aa* xx xx", "aa xx yy"] {
            assert_eq!(verdict(all), "Disputed({(0), (1), (2)})");
        }
        for impure in ["abcd efgh", "xabb axbb aaxb"] {
            assert_eq!(verdict(impure), "Impure", "{impure}");
        }
    }
}
