//! What a checkup has found, and which hosts that puts at fault.

use std::collections::{BTreeMap, BTreeSet};

use flockstep_core::message::comm::Peer;
use flockstep_core::message::group::Library;
use flockstep_launch::wording::columns;
use serde::{Deserialize, Serialize};

use super::device::Description;

/// What has less than this share of the usual speed is slow.
const SLOW: f64 = 0.5;

/// What one rank says of itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Station {
    pub(super) host: String,
    pub(super) peer: Peer,
    pub(super) device: Result<Description, String>,
}

#[derive(Debug)]
pub(super) struct Host {
    pub(super) name: String,
    pub(super) ranks: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct Measurement {
    /// `None` is the exchange through the host.
    pub(super) library: Option<Library>,
    pub(super) hosts: Vec<usize>,
    /// The bytes of gradient that all ranks of those hosts add up in a second.
    pub(super) speed: Result<f64, String>,
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    /// By rank. One that did not come has none.
    pub(super) stations: Vec<Option<Station>>,
    pub(super) hosts: Vec<Host>,
    /// A host, another that it does not reach, and why.
    pub(super) unreached: BTreeMap<[usize; 2], String>,
    pub(super) measurements: Vec<Measurement>,
    /// The libraries that a run would need and not find.
    pub(super) lacks: Vec<String>,
    pub(super) notes: Vec<String>,
    pub(super) is_cut_short: bool,
}

impl Findings {
    pub(super) fn ranks(&self, hosts: &[usize]) -> Vec<usize> {
        hosts.iter().flat_map(|&host| self.hosts[host].ranks.clone()).collect()
    }

    pub(super) fn peers(&self, ranks: &[usize]) -> Vec<Peer> {
        ranks.iter().filter_map(|&rank| Some(self.stations[rank].as_ref()?.peer)).collect()
    }

    pub(super) fn all_reach(&self, hosts: &[usize]) -> bool {
        !self.unreached.keys().any(|ends| ends.iter().all(|end| hosts.contains(end)))
    }

    /// That of the exchange through the host, or 0 if that was not measured.
    pub(super) fn host_speed(&self, hosts: &[usize]) -> f64 {
        let measured =
            self.measurements.iter().find(|it| it.library.is_none() && it.hosts == hosts);
        measured.and_then(|it| it.speed.clone().ok()).unwrap_or(0.0)
    }

    /// All that is wrong, a line for each.
    pub(super) fn problems(&self) -> Vec<String> {
        let mut problems = [self.device_problems(), self.lacks.clone()].concat();
        let link = |(&[from, to], cause): (&[usize; 2], _)| {
            format!("{} cannot reach {}: {cause}", self.hosts[from].name, self.hosts[to].name)
        };
        problems.extend(self.unreached.iter().map(link));
        for Measurement { library, hosts, speed } in &self.measurements {
            let failure = speed.as_ref().err();
            let (form, place) = (form(*library), self.place(hosts));
            problems.extend(failure.map(|cause| format!("{form} is broken {place}: {cause}")));
        }
        for library in [None, Some(Library::Nccl), Some(Library::Gloo)] {
            problems.extend([1, 2].into_iter().flat_map(|size| self.slow(library, size)));
        }
        problems
    }

    fn device_problems(&self) -> Vec<String> {
        let mut kinds = BTreeMap::<_, usize>::new();
        let devices = self.stations.iter().flatten().filter_map(|it| it.device.as_ref().ok());
        devices.for_each(|device| *kinds.entry(software(device)).or_default() += 1);
        let usual = kinds.into_iter().max_by_key(|kind| kind.1).unwrap_or_default().0;
        let problem = |(rank, station): (usize, &Option<Station>)| {
            let Some(Station { host, device, .. }) = station else {
                return Some(format!("rank {rank} did not come, or cannot reach rank 0"));
            };
            match device.as_ref().map(software) {
                Err(cause) => Some(format!("rank {rank} on {host} is broken: {cause}")),
                Ok(own) if own == usual => None,
                Ok(own) => Some(format!("rank {rank} on {host} has {own}, but most have {usual}")),
            }
        };
        self.stations.iter().enumerate().filter_map(problem).collect()
    }

    /// What is slow among the teams of this many hosts. A host is slow if even its best team is.
    fn slow(&self, library: Option<Library>, size: usize) -> Vec<String> {
        let teams =
            self.measurements.iter().filter(|it| it.library == library && it.hosts.len() == size);
        let teams =
            Vec::from_iter(teams.filter_map(|it| Some((&it.hosts, *it.speed.as_ref().ok()?))));
        let mut best = BTreeMap::<usize, f64>::new();
        for (&host, speed) in
            teams.iter().flat_map(|(hosts, it)| hosts.iter().map(|host| (host, *it)))
        {
            best.entry(host).and_modify(|best| *best = best.max(speed)).or_insert(speed);
        }
        let mut speeds = Vec::from_iter(best.values().copied());
        speeds.sort_by(f64::total_cmp);
        let usual = speeds.get(speeds.len() / 2).copied().unwrap_or(0.0);
        let line = |what: String, speed| {
            format!(
                "{what} over {}: {}, where {} is usual",
                form(library),
                rate(speed),
                rate(usual)
            )
        };
        best.retain(|_, speed| *speed < SLOW * usual);
        let side = if size == 1 { "within" } else { "to other hosts" };
        let hosts = best
            .iter()
            .map(|(&it, &speed)| line(format!("{} is slow {side}", self.hosts[it].name), speed));
        let is_own_fault = |hosts: &[usize]| !hosts.iter().any(|host| best.contains_key(host));
        let links =
            teams.iter().filter(|(hosts, speed)| *speed < SLOW * usual && is_own_fault(hosts));
        let links = links
            .map(|(hosts, speed)| line(format!("the link {} is slow", self.place(hosts)), *speed));
        hosts.chain(links).collect()
    }

    fn place(&self, hosts: &[usize]) -> String {
        match *hosts {
            [host] => format!("within {}", self.hosts[host].name),
            [one, other] => {
                format!("between {} and {}", self.hosts[one].name, self.hosts[other].name)
            }
            _ => format!("among all {} hosts", hosts.len()),
        }
    }

    /// The devices, the speeds and the notes.
    pub(super) fn tables(&self) -> String {
        let mut devices = vec![["HOST", "DEVICE", "NCCL"].map(String::from)];
        for Host { name, ranks } in &self.hosts {
            let found =
                ranks.iter().filter_map(|&it| self.stations[it].as_ref()?.device.as_ref().ok());
            let nccl = |it: &Description| it.libraries.nccl.clone().unwrap_or("none".into());
            devices.extend(BTreeSet::from_iter(
                found.map(|it| [name.clone(), it.name.clone(), nccl(it)]),
            ));
        }
        let mut speeds = vec![["FORM", "WHERE", "RANKS", "GRADIENT ADDED UP"].map(String::from)];
        speeds.extend(self.measurements.iter().map(|Measurement { library, hosts, speed }| {
            let speed = speed.as_ref().map_or("failed".into(), |&speed| rate(speed));
            [form(*library), self.place(hosts), self.ranks(hosts).len().to_string(), speed]
        }));
        let speeds = columns(&speeds).filter(|_| !self.measurements.is_empty());
        let parts = [Vec::from_iter(columns(&devices)), speeds.collect(), self.notes.clone()];
        let parts = parts.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
        Vec::from_iter(parts).join("\n\n")
    }
}

/// What must be the same on all ranks for their bits to be.
fn software(device: &Description) -> String {
    let nccl = device.libraries.nccl.as_ref().map(|version| format!(", NCCL {version}"));
    format!("{}{}", device.kind, nccl.unwrap_or_default())
}

fn form(library: Option<Library>) -> String {
    library.map_or("host".into(), |library| library.to_string())
}

fn rate(bytes_a_second: f64) -> String {
    format!("{}/s", indicatif::DecimalBytes(bytes_a_second as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The problems of a ring of hosts whose links have these speeds.
    fn problems(links: &[f64]) -> Vec<String> {
        let host = |rank: usize| Host { name: format!("h{rank}"), ranks: vec![rank] };
        let link = |(at, &speed): (usize, &f64)| Measurement {
            library: Some(Library::Nccl),
            hosts: vec![at, (at + 1) % links.len()],
            speed: Ok(speed * 1e9),
        };
        let hosts = (0..links.len()).map(host).collect();
        let measurements = links.iter().enumerate().map(link).collect();
        Findings { hosts, measurements, ..Findings::default() }.problems()
    }

    #[test]
    fn a_slow_host_is_told_from_a_slow_link_and_from_noise() {
        assert_eq!(problems(&[9.0, 10.0, 7.0, 11.0]), [""; 0]);
        assert_eq!(
            problems(&[10.0, 1.0, 1.0]),
            ["h2 is slow to other hosts over nccl: 1.00 GB/s, where 10.00 GB/s is usual"]
        );
        let [link] = &problems(&[10.0, 1.0, 10.0, 10.0])[..] else { panic!() };
        assert!(link.starts_with("the link between h1 and h2 is slow"), "{link}");
    }
}
