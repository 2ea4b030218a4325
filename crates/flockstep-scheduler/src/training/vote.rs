//! Which digest is the run's, when replicas differ.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use flockstep_core::Digest;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Verdict {
    pub(super) digest: Digest,
    /// Whether more than half of the voters were for it.
    pub(super) majority: bool,
}

/// The digest with the most votes. Among equals, that of the lowest rank wins: under this
/// scheduler, that worker has passed the most checks.
pub(super) fn count(votes: impl Iterator<Item = (u32, Digest)>, voters: usize) -> Option<Verdict> {
    let mut groups = BTreeMap::<Digest, (usize, Reverse<u32>)>::new();
    for (rank, digest) in votes {
        let (size, senior) = groups.entry(digest).or_insert((0, Reverse(rank)));
        (*size, *senior) = (*size + 1, Reverse(rank).max(*senior));
    }
    let (digest, (size, _)) = groups.into_iter().max_by_key(|group| group.1)?;
    Some(Verdict { digest, majority: 2 * size > voters })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is the digest of the rank at its place.
    fn verdict(votes: &str) -> Option<(char, bool)> {
        let digest = |letter: char| Digest::of(&[letter as u8]);
        let verdict = count((0..).zip(votes.chars().map(digest)), votes.len())?;
        votes.chars().find(|&letter| digest(letter) == verdict.digest).zip(Some(verdict.majority))
    }

    #[test]
    fn the_majority_wins_even_against_the_senior() {
        assert_eq!(verdict("abb"), Some(('b', true)));
    }

    #[test]
    fn with_no_majority_the_largest_group_wins_and_then_the_senior() {
        assert_eq!(verdict("abcc"), Some(('c', false)));
        assert_eq!(verdict("ab"), Some(('a', false)));
        assert_eq!(verdict("baab"), Some(('b', false)));
        assert_eq!(verdict(""), None);
    }
}
