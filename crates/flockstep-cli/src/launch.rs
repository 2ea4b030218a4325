//! The `launch` command: the same on every node, with one worker for each process of the job.
//!
//! Rank 0 is `run` with one worker, and the other ranks each keep a worker that joins it. If rank 0
//! is lost, one of them takes its place (`succession`). Under `--etcd` all keep a worker, and each
//! host has a scheduler that stands for election.

mod gpus;
mod succession;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::pin::{Pin, pin};
use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_core::config::Placement;
use flockstep_core::{Config, Factory};
use flockstep_launch::launcher::{Join, RemoteHost};
use flockstep_launch::node::block_on;
use flockstep_launch::rank::{Meeting, Rank, RankError};
use flockstep_launch::site::Site;
use flockstep_rpc::network::{self, Advertised, Host};
use flockstep_run::{Error, ErrorKind, os};
pub(super) use gpus::{devices, like_the_runs};
use succession::Job;

use super::flag::{option, text, with_variable};
use super::{access, doctor, election, progress, site, standby};

/// How long a scheduler and a worker of one process wait for each other's end.
const GRACE: Duration = Duration::from_secs(3);
const STATUS_FILE: &str = "status-file";

pub(super) fn command() -> Command {
    let host = "The host of rank 0 [default: the one that the job's variables name]";
    let port = option("port", "PORT", "The scheduler's port [default: one that is the job's own]");
    Command::new("launch")
        .about("Train under srun, mpirun, torchrun or a Kubernetes indexed Job, as one rank")
        .args([
            Arg::new("DOCTOR").value_parser(["doctor"]).help("Check the cluster, and do not train"),
            with_variable("scheduler-host", "HOST", host),
            with_variable(
                STATUS_FILE,
                "FILE",
                "Where to write the run's exit status, once it has one",
            ),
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
    if matches!(config.device, Placement::Unset | Placement::Auto) && gpus::were_allotted() {
        gpus::insist(&factory.hardware(&config)?)?;
    }
    config.device = devices(&config.device, rank.local, || factory.hardware(&config))?;
    (config.workers, config.grows) = (1, false);
    let (index, launcher, device) = (rank.index, rank.launcher, config.device.of_worker(0));
    let on =
        if config.device == Placement::Unset { String::new() } else { format!(", on {device}") };
    progress::print(&format!("rank {index} of {size} under {launcher}{on}"));
    let open = |port, advertised| {
        let (listen, advertised) = listening(&rank, port, loopback, advertised)?;
        let site = Site::open("--port", &listen.to_string(), Some(advertised), access.clone())?;
        site::watched(Site { job: Some(rank.job.clone()), ..site }, arguments)
    };
    let mut worker = RemoteHost {
        config: config.clone(),
        access: access.clone(),
        advertise: advertised.map(|advertised| advertised.ip),
        join: Join::Job(None),
        job: rank.job.clone(),
        local_rank: rank.local,
        lingers: rank.ends_with_any_process(),
    };
    worker.config.run_dir =
        std::path::absolute(&config.run_dir).map_err(os("find the run directory"))?;
    let status_file = text(arguments, STATUS_FILE).map(Path::new);

    let Some(etcd) = etcd else {
        let port = port.unwrap_or(rank.port);
        if rank.meeting != Meeting::Unknown {
            worker.join = Join::Job(Some(address(&rank.meeting, loopback, port)));
        }
        let (rank, open) = (&rank, &open);
        let job = Job { config, factory, rank, size, port, advertised, open, worker, status_file };
        return block_on(job.run());
    };
    worker.join = Join::Etcd(etcd.clone());
    let lease = election::lease(arguments)?;
    if rank.local > 0 {
        return block_on(worker.keep());
    }
    let site = open(port.unwrap_or(0), advertised)?;
    let scheduler = async {
        let result = standby::run(config, factory, site, (etcd, lease), size).await;
        write_status(status_file, &result);
        result
    };
    block_on(both(scheduler, pin!(worker.keep())))
}

/// Leaves the run's exit status for a script, which may not get it from the job's launcher.
fn write_status(file: Option<&Path>, result: &Result<(), Error>) {
    let status = result.as_ref().map_or_else(|error| error.kind().exit_status(), |()| 0);
    if let Some(file) = file
        && let Err(error) = std::fs::write(file, format!("{status}\n"))
    {
        tracing::warn!("cannot write {} (--{STATUS_FILE}): {error}", file.display());
    }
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

/// Runs a scheduler and a worker. The scheduler outlasts a worker that leaves, and not one that
/// fails, since it might wait for workers without end.
async fn both(
    scheduler: impl Future<Output = Result<(), Error>>,
    mut worker: Pin<&mut impl Future<Output = Result<(), Error>>>,
) -> Result<(), Error> {
    tokio::pin!(scheduler);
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
