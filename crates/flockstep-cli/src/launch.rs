//! The `launch` command: the same on every node, with one worker for each process of the job.
//!
//! Rank 0 is `run` with one worker, and the other ranks each keep a worker that joins it. Under
//! `--etcd` all keep a worker, and each host has a scheduler that stands for election.

use std::mem::discriminant;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_core::config::{Device, Placement};
use flockstep_core::workload::Hardware;
use flockstep_core::{Config, Factory};
use flockstep_launch::launcher::{self, Join, RemoteHost};
use flockstep_launch::node::block_on;
use flockstep_launch::rank::{Meeting, Rank, RankError};
use flockstep_launch::serving;
use flockstep_launch::signals::Signals;
use flockstep_launch::site::Site;
use flockstep_rpc::network::{self, Advertised, Host};
use flockstep_run::{Claim, Error, ErrorKind, Notice};

use super::flag::{option, text, with_variable};
use super::{access, doctor, election, progress, site, standby};

/// How long a scheduler and a worker of one process wait for each other's end.
const GRACE: Duration = Duration::from_secs(3);

pub(super) fn command() -> Command {
    let host = "The host of rank 0 [default: the one that the job's variables name]";
    let port = option("port", "PORT", "The scheduler's port [default: one that is the job's own]");
    Command::new("launch")
        .about("Train under srun, mpirun, torchrun or a Kubernetes indexed Job, as one rank")
        .args([
            Arg::new("DOCTOR").value_parser(["doctor"]).help("Check the cluster, and do not train"),
            with_variable("scheduler-host", "HOST", host),
            // Kubernetes sets FLOCKSTEP_PORT for a service called `flockstep`.
            port.env("FLOCKSTEP_SCHEDULER_PORT").value_parser(value_parser!(u16).range(1..)),
        ])
}

pub(super) fn run(
    mut config: Config,
    factory: &Factory,
    arguments: &ArgMatches,
) -> Result<(), Error> {
    if arguments.contains_id("DOCTOR") {
        return doctor::run(config, factory, arguments);
    }
    let rank = rank(&config, arguments)?;
    let port = arguments.get_one::<u16>("port").copied();
    let (access, advertised) = (access::given(arguments)?, site::advertised(arguments)?);
    let etcd = election::etcd(arguments, &config.run_dir)?;
    let loopback = loopback(&rank.meeting, advertised);
    // Every rank says so at once, and none waits for a scheduler that cannot start.
    access.security.check_listen(loopback.unwrap_or(Ipv4Addr::UNSPECIFIED.into()))?;

    let size = rank.size.unwrap_or(config.workers);
    config.device = devices(&config.device, rank.local, || factory.hardware(&config))?;
    (config.workers, config.grows) = (1, false);
    let (index, launcher, device) = (rank.index, rank.launcher, config.device.of_worker(0));
    let on =
        if config.device == Placement::Unset { String::new() } else { format!(", on {device}") };
    progress::print(&format!("rank {index} of {size} under {launcher}{on}"));
    let open = |port| {
        let (listen, advertised) = listening(&rank, port, loopback, advertised)?;
        let site = Site::open("--port", &listen.to_string(), Some(advertised), access.clone())?;
        site::watched(Site { job: Some(rank.job.clone()), ..site }, arguments)
    };
    let remote_host = |join| {
        let (config, access, advertise) =
            (config.clone(), access.clone(), advertised.map(|a| a.ip));
        RemoteHost {
            config,
            access,
            advertise,
            join,
            job: rank.job.clone(),
            local_rank: rank.local,
            lingers: rank.ends_with_any_process(),
        }
    };

    let Some(etcd) = etcd else {
        let port = port.unwrap_or(rank.port);
        let join = match &rank.meeting {
            _ if index == 0 => return lead(config.clone(), factory, || open(port), size),
            Meeting::Unknown => Join::RunDir,
            meeting => Join::Address(address(meeting, loopback, port)),
        };
        return block_on(remote_host(join).keep());
    };
    let (worker, lease) =
        (remote_host(Join::Etcd(etcd.clone())).keep(), election::lease(arguments)?);
    if rank.local > 0 {
        return block_on(worker);
    }
    let site = open(port.unwrap_or(0))?;
    block_on(both(standby::run(config.clone(), factory, site, (etcd, lease), size), worker))
}

/// This process's place in its job.
pub(super) fn rank(config: &Config, arguments: &ArgMatches) -> Result<Rank, RankError> {
    let mut rank =
        Rank::detect(|name| std::env::var(name).ok(), &config.run_dir.to_string_lossy())?;
    if let Some(host) = text(arguments, "scheduler-host") {
        rank.meeting = Meeting::Host(host.trim_matches(['[', ']']).into());
    }
    Ok(rank)
}

/// Where the other ranks dial rank 0.
pub(super) fn address(meeting: &Meeting, loopback: Option<IpAddr>, port: u16) -> String {
    match meeting {
        Meeting::Host(host) if host.contains(':') => format!("[{host}]:{port}"),
        Meeting::Host(host) => format!("{host}:{port}"),
        _ => SocketAddr::new(loopback.unwrap_or(Ipv4Addr::LOCALHOST.into()), port).to_string(),
    }
}

/// The loopback address of a job that stays on one host.
pub(super) fn loopback(meeting: &Meeting, advertised: Option<Advertised>) -> Option<IpAddr> {
    let usual = Ipv4Addr::LOCALHOST.into();
    match (meeting, advertised) {
        (Meeting::Host(host), _) => {
            network::names_loopback(host).then(|| host.parse().unwrap_or(usual))
        }
        (_, Some(Advertised { ip, .. })) => ip.is_loopback().then_some(ip),
        (Meeting::Loopback, None) => Some(usual),
        (Meeting::Unknown, None) => None,
    }
}

/// Where a scheduler listens, and what it tells others. Off loopback it listens on every address,
/// since the name by which the others know this host may mean another here.
pub(super) fn listening(
    rank: &Rank,
    port: u16,
    loopback: Option<IpAddr>,
    advertised: Option<Advertised>,
) -> Result<(SocketAddr, Advertised), Error> {
    let known_as = if let Meeting::Host(host) = &rank.meeting { Some(&**host) } else { None };
    let advertised = match (advertised, loopback) {
        (Some(advertised), _) => advertised,
        (None, Some(ip)) => Advertised { ip, port: None },
        (None, None) => Advertised { ip: Host::survey()?.address(known_as)?, port: None },
    };
    Ok((SocketAddr::new(loopback.unwrap_or(network::all_like(advertised.ip)), port), advertised))
}

/// Rank 0. It does not build the workload first, as `run` does, because the others are waiting.
fn lead(
    config: Config,
    factory: &Factory,
    open: impl FnOnce() -> Result<Site, Error>,
    size: u32,
) -> Result<(), Error> {
    let notices = progress::show(config.run_dir.clone());
    let (mut claim, site) = (Claim::new(config)?, open()?);
    claim.place(factory)?.into_iter().for_each(|placed| notices.send(Notice::Note(placed)));
    block_on(async {
        let signals = Signals::install()?;
        let (_lock, config) = claim.commit()?;
        let _observer = serving::observe(factory, &config)?;
        site.warn_if_open(&notices);
        serving::warn_of_patches(&config, &notices)?;
        launcher::launch(config, site, size - 1, None, signals, notices).await.map(drop)
    })
}

/// Runs a scheduler and a worker. The scheduler outlasts a worker that leaves, and not one that
/// fails, since it might wait for workers without end.
async fn both(
    scheduler: impl Future<Output = Result<(), Error>>,
    worker: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    tokio::pin!(scheduler, worker);
    tokio::select! {
        result = &mut scheduler => {
            let patience = match result.as_ref().map_err(Error::kind) {
                Err(ErrorKind::Usage) => Duration::ZERO,
                // It may hold a share of the checkpoint that another scheduler is saving.
                Err(ErrorKind::Stopped) => Duration::MAX,
                _ => GRACE,
            };
            drop(tokio::time::timeout(patience, worker).await);
            result
        }
        result = &mut worker => match result {
            Err(error) if error.kind() != ErrorKind::Stopped => {
                tokio::time::timeout(GRACE, scheduler).await.unwrap_or(Err(error))
            }
            _ => scheduler.await,
        },
    }
}

/// The devices of a rank that was given none: those of the kind that its `run` has.
pub(super) fn like_the_runs(
    run: &Config,
    local: u32,
    factory: &Factory,
) -> Result<Placement, Error> {
    let any = match run.device.of_worker(0) {
        Device::Cuda(_) => Device::Cuda(None),
        Device::Wgpu(_) => Device::Wgpu(None),
        other => other,
    };
    Ok(devices(&any.into(), local, || factory.hardware(run))?)
}

/// The devices of this host, starting with that of the process of rank `local` on it.
pub(super) fn devices<E>(
    given: &Placement,
    local: u32,
    hardware: impl FnOnce() -> Result<Hardware, E>,
) -> Result<Placement, E> {
    let mut all = match given {
        Placement::On(one) if matches!(one[..], [Device::Cuda(None) | Device::Wgpu(None)]) => {
            let mut found = hardware()?.accelerators;
            found.retain(|found| discriminant(&found.device) == discriminant(&one[0]));
            if found.iter().any(|found| found.auto) {
                found.retain(|found| found.auto);
            }
            let found = Vec::from_iter(found.iter().map(|found| found.device));
            // With none, the workload says why.
            if found.is_empty() { given.clone() } else { Placement::On(found) }
        }
        Placement::Auto => hardware()?.placement(),
        _ => given.clone(),
    };
    if let Placement::On(devices) = &mut all {
        let own = local as usize % devices.len().max(1);
        devices.rotate_left(own);
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use flockstep_core::workload::Accelerator;

    use super::*;

    #[test]
    fn a_process_takes_the_device_of_its_local_rank_among_those_that_it_sees() {
        for (given, local, visible, expected) in [
            ("cuda", 2, 4, "cuda:2"),
            ("auto", 3, 4, "cuda:3"),
            ("cuda", 3, 1, "cuda:0"),
            ("cuda", 1, 0, "cuda"),
            ("auto", 1, 0, "cpu"),
            ("wgpu", 1, 2, "wgpu:1"),
            ("cuda:1", 0, 4, "cuda:1"),
            ("cuda:2,cuda:3", 1, 4, "cuda:3"),
            ("cpu", 5, 4, "cpu"),
        ] {
            let mut hardware = Hardware::default();
            for (kind, auto) in [(Device::Cuda as fn(_) -> _, true), (Device::Wgpu, false)] {
                hardware.accelerators.extend((0..visible).map(|index| {
                    let mut found = Accelerator::new(kind(Some(index)), "card", "backend");
                    found.auto = auto;
                    found
                }));
            }
            let placed = devices(&given.parse().unwrap(), local, || Ok::<_, ()>(hardware));
            assert_eq!(placed.unwrap().of_worker(0).to_string(), expected, "{given} {local}");
        }
    }
}
