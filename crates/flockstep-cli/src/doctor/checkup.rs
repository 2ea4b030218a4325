//! What each rank does, in step with all the others. All end with the same findings.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use flockstep_comm::Communicator;
use flockstep_core::config::{Device, Exchange};
use flockstep_core::message::comm::{CommMsg, Operation, Peer, Priority, Tag, Task};
use flockstep_core::message::group::{Library, Seat};
use flockstep_core::{Config, Port, Round};

use super::device::{Description, Member};
use super::findings::{Findings, Host, Measurement, Station};
use super::meeting::Meeting;
use super::speed::{self, Outcome, PATIENCE, Trial};

/// How long the slowest rank may take to start, and a host to answer.
const START: Duration = Duration::from_secs(25);
const REACH: Duration = Duration::from_secs(3);
/// How long a group may take to form and be timed, and all of the checkup.
const GROUP: Duration = Duration::from_secs(25);
const ALL: Duration = Duration::from_secs(57);
const REACH_CHANNEL: u32 = u32::MAX;

pub(super) struct Checkup<'a> {
    pub(super) config: &'a Config,
    pub(super) has_tls: bool,
    pub(super) started: Instant,
    pub(super) rank: usize,
    pub(super) meeting: Meeting,
    pub(super) comm: Communicator,
    pub(super) member: Option<Member>,
}

/// Some hosts, whose ranks are measured together.
type Team = Vec<usize>;

impl Checkup<'_> {
    pub(super) fn run(mut self, own: Station) -> io::Result<Findings> {
        let stations = self.meeting.share(own, START)?;
        let mut findings = Findings { hosts: hosts(&stations), stations, ..Findings::default() };
        let unreached = self.reach(&findings);
        findings.unreached =
            self.meeting.share(unreached, 2 * REACH)?.into_iter().flatten().flatten().collect();
        let library = self.library(&mut findings);
        for (number, teams) in (0..).zip(rounds(&findings.hosts)) {
            for library in [None].into_iter().chain(library.map(Some)) {
                let spent = self.meeting.share(self.started.elapsed(), PATIENCE)?;
                let left =
                    ALL.saturating_sub(spent.into_iter().flatten().max().unwrap_or_default());
                if left < PATIENCE {
                    findings.is_cut_short = true;
                    return Ok(findings);
                }
                self.measure(&mut findings, number, &teams, library.zip(Some(left.min(GROUP))))?;
            }
        }
        Ok(findings)
    }

    /// The links that fail from this rank to the first of each other host: both hosts, and why.
    fn reach(&self, findings: &Findings) -> Vec<([usize; 2], String)> {
        let own = findings.hosts.iter().position(|host| host.ranks.contains(&self.rank));
        let (tell, answers) = mpsc::channel();
        let others = Vec::from_iter((0..findings.hosts.len()).filter(|&host| Some(host) != own));
        for &host in &others {
            let peers = findings.peers(&findings.hosts[host].ranks[..1]).into();
            let tag = Tag { channel: REACH_CHANNEL, term: 0, sequence: host as u64 };
            let mut task = Task::new(tag, Operation::Probe { peers }, Priority::Critical);
            task.timeout = Some(REACH);
            let tell = tell.clone();
            let reply = Port::new(move |answer| drop(tell.send((host, answer))));
            self.comm.port().send(CommMsg::Submit { task, reply });
        }
        let answers = answers.iter().take(others.len());
        answers
            .filter_map(|(host, answer)| Some(([own?, host], answer.err()?.to_string())))
            .collect()
    }

    /// The library that a run would be asked to use, or else Gloo, if all ranks have it.
    fn library(&self, findings: &mut Findings) -> Option<Library> {
        let described = findings.stations.iter().flatten().map(|it| it.device.as_ref().ok());
        let all: Vec<&Description> = described.collect::<Option<_>>()?;
        let wanted: &[Library] = match self.config.exchange {
            Exchange::Auto => &[Library::Nccl, Library::Gloo],
            Exchange::Host => &[],
            Exchange::Nccl => &[Library::Nccl],
            Exchange::Gloo => &[Library::Gloo],
        };
        let is_torch_on_gpus =
            self.member.is_some() && self.config.device.of_worker(0) != Device::Cpu;
        let library = wanted.iter().copied().find(|&library| {
            let lack = all.iter().find_map(|it| it.libraries.get(library).as_ref().err());
            let is_needed = self.config.exchange != Exchange::Auto
                || (is_torch_on_gpus && library == Library::Nccl);
            let said = if is_needed { &mut findings.lacks } else { &mut findings.notes };
            said.extend(lack.map(|lack| format!("There is no {library}: {lack}.")));
            lack.is_none()
        })?;
        if findings.hosts.len() > 1 && !self.may_leave_host() {
            findings.notes.push(format!(
                "With TLS, {library} goes between hosts only under --exchange-without-tls."
            ));
        }
        Some(library)
    }

    fn may_leave_host(&self) -> bool {
        !self.has_tls || self.config.exchange_without_tls
    }

    /// Times all the `teams` at once, through the host, or through a `library` within some time.
    fn measure(
        &mut self,
        findings: &mut Findings,
        number: u32,
        teams: &[Team],
        library: Option<(Library, Duration)>,
    ) -> io::Result<()> {
        let may_run = |team: &&Team| {
            findings.all_reach(team)
                && (library.is_none() || team.len() == 1 || self.may_leave_host())
        };
        let teams = Vec::from_iter(teams.iter().filter(may_run).map(|it| (it, findings.ranks(it))));
        let own = teams.iter().find(|(_, ranks)| ranks.contains(&self.rank));
        let outcomes = match library {
            None => {
                let own = own.map(|(_, ranks)| {
                    speed::through_host(&self.comm, number, &findings.peers(ranks))
                });
                self.meeting.share(own.unwrap_or(Outcome::Idle), 2 * PATIENCE)?
            }
            Some((library, patience)) => {
                let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
                let address =
                    if self.may_leave_host() { self.comm.peer().address.ip() } else { loopback };
                let trial = own.zip(self.member.as_ref()).map(|((hosts, ranks), member)| {
                    let id = Round { attempt: number.into(), ..Round::default() };
                    let place = (id, seat(findings, library, patience, ranks, self.rank));
                    Trial::start(member, place, ranks, address, findings.host_speed(hosts))
                });
                speed::through_groups(&mut self.meeting, trial)?
            }
        };
        for (hosts, ranks) in teams {
            let speeds = ranks.iter().map(|&rank| match &outcomes[rank] {
                Some(Outcome::Speed(speed)) => Ok(*speed),
                Some(Outcome::Busy | Outcome::Idle) => Ok(f64::INFINITY),
                Some(Outcome::Failed(cause)) => Err(format!("on rank {rank}: {cause}")),
                None => Err(format!("rank {rank} has gone")),
            });
            let speed = speeds.collect::<Result<Vec<_>, _>>();
            let speed = speed.map(|speeds| speeds.into_iter().fold(f64::INFINITY, f64::min));
            let library = library.map(|(library, _)| library);
            findings.measurements.push(Measurement { library, hosts: hosts.clone(), speed });
        }
        Ok(())
    }
}

fn seat(
    findings: &Findings,
    library: Library,
    patience: Duration,
    ranks: &[usize],
    own: usize,
) -> Seat {
    let stations = ranks.iter().filter_map(|&rank| findings.stations[rank].as_ref());
    let members =
        stations.filter_map(|it| Some((it.peer.address.ip(), &it.device.as_ref().ok()?.libraries)));
    let first = Seat::first(library, &Vec::from_iter(members), patience - Duration::from_secs(1));
    Seat { rank: ranks.iter().take_while(|&&rank| rank != own).count() as u32, ..first }
}

/// Ranks share a host if they share an address, as in a run.
fn hosts(stations: &[Option<Station>]) -> Vec<Host> {
    let mut hosts = BTreeMap::<IpAddr, Host>::new();
    for (rank, station) in stations.iter().enumerate() {
        if let Some(Station { host, peer: Peer { address, .. }, .. }) = station {
            let new = Host { name: format!("{host} ({})", address.ip()), ranks: Vec::new() };
            hosts.entry(address.ip()).or_insert(new).ranks.push(rank);
        }
    }
    let mut hosts = Vec::from_iter(hosts.into_values());
    hosts.sort_by_key(|host| host.ranks[0]);
    hosts
}

/// Each host by itself, then each with both of its neighbours in a ring, and then all together.
/// The teams of a round have no host in common.
fn rounds(hosts: &[Host]) -> Vec<Vec<Team>> {
    let count = hosts.len();
    let alone = (0..count).filter(|&host| hosts[host].ranks.len() > 1).map(|host| vec![host]);
    let pairs = |first| Vec::from_iter((first..count - 1).step_by(2).map(|it| vec![it, it + 1]));
    let mut rounds = vec![alone.collect(), pairs(0), pairs(1)];
    if count > 2 {
        if count % 2 == 1 {
            rounds.push(Vec::new());
        }
        rounds.last_mut().into_iter().for_each(|round| round.push(vec![0, count - 1]));
        rounds.push(vec![(0..count).collect()]);
    }
    rounds.retain(|teams| !teams.is_empty());
    rounds
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_host_meets_both_neighbours_and_is_in_one_team_at_a_time() {
        for count in 3..10 {
            let host = |rank| Host { name: String::new(), ranks: vec![rank] };
            let rounds = rounds(&Vec::from_iter((0..count).map(host)));
            for hosts in rounds.iter().map(|teams| teams.concat()) {
                assert_eq!(BTreeSet::from_iter(&hosts).len(), hosts.len());
            }
            let mut teams = rounds.concat();
            assert_eq!(teams.pop().unwrap().len(), count);
            assert!(
                (0..count).all(|host| teams.iter().filter(|it| it.contains(&host)).count() == 2)
            );
        }
    }
}
