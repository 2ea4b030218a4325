//! How a state is cut into chunks, and those into shares: a pure function of the tensors' sizes in
//! the order of their names.
//!
//! A large tensor is cut into chunks of its own, so it is stored once for as long as it does not
//! change. Small ones of one section share a chunk, because each file costs an `fsync`. Shares are
//! runs of whole chunks, so their number changes no chunk.

use std::ops::Range;

use flockstep_core::message::checkpoint::Share;

/// The most bytes that this writer puts in a chunk. Tests cross the same boundaries with less data.
pub(crate) const CHUNK: usize = if cfg!(test) { 1 << 10 } else { 4 << 20 };
/// Tensors below this size share chunks. `LARGE` in `flockstep-python/src/state.rs` follows it.
const SMALL: usize = CHUNK / 4;

/// Some bytes of one tensor. Tensors are numbered through all the sections.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Part {
    pub(crate) tensor: usize,
    pub(crate) bytes: Range<usize>,
}

/// A chunk is its parts end to end.
pub(crate) type Cut = Vec<Part>;

/// The chunks of tensors with these sizes. A tensor's parts come in order.
pub(crate) fn cut(sections: [Vec<usize>; 3]) -> Vec<Cut> {
    let (mut cuts, mut numbers) = (Vec::new(), 0..);
    for sizes in sections {
        let (mut pack, mut packed) = (Cut::new(), 0);
        for (size, tensor) in sizes.into_iter().zip(&mut numbers) {
            if size >= SMALL {
                let part =
                    |start: usize| vec![Part { tensor, bytes: start..size.min(start + CHUNK) }];
                cuts.extend((0..size).step_by(CHUNK).map(part));
            } else if size > 0 {
                if packed + size > CHUNK {
                    cuts.push(std::mem::take(&mut pack));
                    packed = 0;
                }
                pack.push(Part { tensor, bytes: 0..size });
                packed += size;
            }
        }
        cuts.extend((packed > 0).then_some(pack));
    }
    cuts
}

pub(crate) fn size(cut: &Cut) -> usize {
    cut.iter().map(|part| part.bytes.len()).sum()
}

/// The chunks of `share`: those whose middle lies in its equal part of the bytes.
pub(crate) fn of_share(cuts: &[Cut], Share { index, count }: Share) -> &[Cut] {
    let total: u128 = cuts.iter().map(|cut| size(cut) as u128).sum();
    let owner = |before: &mut u128, cut: &Cut| {
        let twice_the_middle = 2 * *before + size(cut) as u128;
        *before += size(cut) as u128;
        Some(twice_the_middle * u128::from(count) / (2 * total))
    };
    let owners: Vec<_> = cuts.iter().scan(0, owner).collect();
    let start = |index: u128| owners.partition_point(|&owner| owner < index);
    &cuts[start(index.into())..start(u128::from(index) + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_each_byte_once_and_are_within_a_chunk_of_even() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut sizes = || {
                let most = [2, SMALL, 5 * CHUNK][random.usize(..3)];
                (0..random.usize(..12)).map(|_| random.usize(..most)).collect::<Vec<_>>()
            };
            let sections = [sizes(), sizes(), sizes()];
            let (sizes, cuts, count) = (sections.concat(), cut(sections), random.u32(1..20));
            let even = sizes.iter().sum::<usize>() / count as usize;
            let mut covered = vec![0; sizes.len()];
            for share in (0..count).map(|index| of_share(&cuts, Share { index, count })) {
                assert!(share.iter().map(size).sum::<usize>().abs_diff(even) <= CHUNK);
                assert!(share.iter().all(|cut| (1..=CHUNK).contains(&size(cut))));
                for Part { tensor, bytes } in share.iter().flatten() {
                    assert_eq!(std::mem::replace(&mut covered[*tensor], bytes.end), bytes.start);
                }
            }
            assert_eq!(covered, sizes);
        }
    }
}
