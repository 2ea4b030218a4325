//! Which workers should hold which units.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use flockstep_core::workload::UnitSet;

/// A worker keeps what it has, as long as that is at most so much more than an even share.
const SLACK: f64 = 1.05;

pub(super) struct Holder<'a> {
    pub(super) host: IpAddr,
    /// The bytes that it has for units.
    pub(super) room: u64,
    pub(super) held: &'a UnitSet,
}

/// The units of each of `holders`. Each unit has `copies` of them, on different hosts where those
/// have room. The shares are about even, and as little as possible changes hands.
pub(super) fn plan(sizes: &[u64], holders: &[Holder<'_>], copies: usize) -> Vec<UnitSet> {
    let most = Table::new(sizes, holders, copies).filled().loads.into_iter().max().unwrap_or(0);
    let mut table = Table::new(sizes, holders, copies);
    // One copy at a time, so that a unit loses as few as can be.
    (1..=table.copies).for_each(|copies| table.keep(copies, (most as f64 * SLACK) as u64));
    table.filled().shares()
}

/// What `holders` have, and as many of the missing copies as they have room for.
pub(super) fn top_up(sizes: &[u64], holders: &[Holder<'_>], copies: usize) -> Vec<UnitSet> {
    let mut table = Table::new(sizes, holders, copies);
    for (number, holder) in holders.iter().enumerate() {
        holder.held.iter().for_each(|&unit| table.choose(unit as usize, number));
    }
    table.may_overflow = false;
    table.filled().shares()
}

struct Table<'a> {
    sizes: &'a [u64],
    holders: &'a [Holder<'a>],
    copies: usize,
    hosts: usize,
    /// Whether a copy that has no room is placed all the same, to show what is lacking.
    may_overflow: bool,
    /// The holders of each unit, and the bytes of each holder.
    chosen: Vec<Vec<usize>>,
    loads: Vec<u64>,
}

impl<'a> Table<'a> {
    fn new(sizes: &'a [u64], holders: &'a [Holder<'a>], copies: usize) -> Self {
        let hosts = BTreeSet::from_iter(holders.iter().map(|holder| holder.host)).len();
        let (chosen, loads) = (vec![Vec::new(); sizes.len()], vec![0; holders.len()]);
        Self {
            sizes,
            holders,
            copies: copies.min(holders.len()),
            hosts,
            may_overflow: true,
            chosen,
            loads,
        }
    }

    fn shares(self) -> Vec<UnitSet> {
        let mut shares = vec![UnitSet::new(); self.holders.len()];
        for (chosen, unit) in self.chosen.into_iter().zip(0..) {
            chosen.into_iter().for_each(|holder| _ = shares[holder].insert(unit));
        }
        shares
    }

    fn largest_first(&self) -> Vec<usize> {
        let mut units = Vec::from_iter(0..self.sizes.len());
        units.sort_by_key(|&unit| Reverse(self.sizes[unit]));
        units
    }

    /// Whether `unit` would then be too much for `holder`, and whether it would be twice on a host.
    fn objections(&self, unit: usize, holder: usize) -> [bool; 2] {
        let (own, chosen) = (&self.holders[holder], &self.chosen[unit]);
        let is_beside = chosen.iter().any(|&other| self.holders[other].host == own.host);
        [self.loads[holder] + self.sizes[unit] > own.room, is_beside && chosen.len() < self.hosts]
    }

    fn choose(&mut self, unit: usize, holder: usize) {
        self.chosen[unit].push(holder);
        self.loads[holder] += self.sizes[unit];
    }

    fn has(&self, unit: usize, holder: usize) -> bool {
        self.holders[holder].held.contains(&(unit as u32))
    }

    fn keep(&mut self, copies: usize, limit: u64) {
        for unit in self.largest_first() {
            let mut present =
                Vec::from_iter((0..self.loads.len()).filter(|&it| self.has(unit, it)));
            present.sort_by_key(|&holder| self.loads[holder]);
            for holder in present {
                let fits = self.loads[holder] + self.sizes[unit] <= limit;
                let is_wanted =
                    self.chosen[unit].len() < copies && !self.chosen[unit].contains(&holder);
                if fits && is_wanted && self.objections(unit, holder) == [false; 2] {
                    self.choose(unit, holder);
                }
            }
        }
    }

    fn filled(mut self) -> Self {
        for unit in self.largest_first() {
            for _ in self.chosen[unit].len()..self.copies {
                let others = (0..self.loads.len()).filter(|it| !self.chosen[unit].contains(it));
                let cost =
                    |&it: &usize| (self.objections(unit, it), self.loads[it], !self.has(unit, it));
                let fits = |&it: &usize| self.may_overflow || !self.objections(unit, it)[0];
                others
                    .filter(fits)
                    .min_by_key(cost)
                    .into_iter()
                    .for_each(|holder| self.choose(unit, holder));
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(sizes: &[u64], hosts: &[u8], held: &[UnitSet], room: u64) -> Vec<UnitSet> {
        let none = UnitSet::new();
        let holder = |(at, &host): (usize, &u8)| Holder {
            host: [127, 0, 0, host].into(),
            room,
            held: held.get(at).unwrap_or(&none),
        };
        plan(sizes, &Vec::from_iter(hosts.iter().enumerate().map(holder)), 2)
    }

    #[test]
    fn each_unit_is_on_two_hosts_in_even_shares_that_stay_as_they_are() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let sizes = Vec::from_iter((0..random.usize(1..80)).map(|_| random.u64(1..100)));
            let count = random.u8(2..5);
            let hosts = Vec::from_iter((0..count * random.u8(1..4)).map(|it| it % count));
            let shares = planned(&sizes, &hosts, &[], u64::MAX);
            for unit in 0..sizes.len() as u32 {
                let own = hosts.iter().zip(&shares).filter(|(_, share)| share.contains(&unit));
                let own = Vec::from_iter(own.map(|(host, _)| host));
                assert!(matches!(own[..], [one, other] if one != other));
            }
            let even = 2 * sizes.iter().sum::<u64>() / hosts.len() as u64;
            let bytes = |share: &UnitSet| share.iter().map(|&it| sizes[it as usize]).sum::<u64>();
            assert!(shares.iter().all(|share| bytes(share) < even + 100));
            assert_eq!(planned(&sizes, &hosts, &shares, u64::MAX), shares);
        }
    }

    #[test]
    fn a_joiner_takes_its_share_and_the_others_gain_nothing() {
        let before = planned(&[10; 60], &[1; 4], &[], u64::MAX);
        let after = planned(&[10; 60], &[1; 5], &before, u64::MAX);
        assert!(after[4].len() >= 18, "{after:?}");
        let gained = before.iter().zip(&after).flat_map(|(old, new)| new.difference(old));
        assert!(gained.count() <= 3, "{after:?}");
    }

    #[test]
    fn survivors_with_little_room_keep_their_shares_and_copy_what_fits() {
        let before = planned(&[10; 30], &[1, 2, 3], &[], 250);
        let holder =
            |at: usize| Holder { host: [127, 0, 0, at as u8].into(), room: 250, held: &before[at] };
        for (old, new) in before.iter().zip(top_up(&[10; 30], &[holder(0), holder(1)], 2)) {
            assert!(new.is_superset(old) && new.len() == 25, "{new:?}");
        }
    }

    #[test]
    fn a_small_host_takes_only_what_it_has_room_for() {
        let shares = planned(&[10; 40], &[1, 1, 1, 2], &[], 250);
        assert!(shares.iter().all(|share| share.len() <= 25), "{shares:?}");
        assert_eq!(shares[3].len(), 25);
    }
}
