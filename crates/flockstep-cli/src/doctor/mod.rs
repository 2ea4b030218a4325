//! The `doctor` command: checks the devices, the libraries and the links that a run would use.
//!
//! Under a launcher each process is one rank, and finds the others as `launch` does. Otherwise this
//! process has a rank for each of its host's devices.

mod checkup;
mod device;
mod findings;
mod meeting;
mod speed;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::Instant;

use checkup::Checkup;
use clap::{ArgMatches, Command};
use findings::{Findings, Station};
use flockstep_comm::{CommConfig, Communicator};
use flockstep_core::config::Placement;
use flockstep_core::{Config, Factory, RunId, WorkerId};
use flockstep_device::STACK_BYTES;
use flockstep_launch::rank::{Meeting as Place, Rank, RankError};
use flockstep_launch::wording::counted;
use flockstep_rpc::network::{self, Advertised, Network};
use flockstep_run::{Cause, Error, ErrorKind, os};
use meeting::{Invitation, Meeting};

use super::tool::print;
use super::{access, launch, site};

/// The settings that matter here. The others are taken too, so that a launch's own flags work.
const SHOWN: [&str; 5] = ["python-exe", "device", "exchange", "exchange-without-tls", "workers"];

/// Makes a `command` that has the flags of `launch` into this one.
pub(super) fn command(launch: Command) -> Command {
    let about = "Check the devices, libraries and links of this host, or of a launcher's job";
    let is_own = |arg: &clap::Arg| arg.get_help_heading().is_none_or(|it| it == "Security");
    launch.name("doctor").about(about).after_help(None::<&str>).mut_args(|arg| {
        let is_shown =
            (is_own(&arg) && !arg.is_positional()) || SHOWN.contains(&arg.get_id().as_str());
        let is_hidden = arg.is_hide_set() || !is_shown;
        arg.hide(is_hidden)
    })
}

/// How one rank finds the others.
enum Way {
    /// It listens, and others know it by this address.
    Host(TcpListener, Advertised),
    Guest {
        host: String,
        advertised: Option<Advertised>,
    },
}

pub(super) fn run(
    mut config: Config,
    factory: &Factory,
    arguments: &ArgMatches,
) -> Result<(), Error> {
    let security = access::given(arguments)?.security;
    if config.device == Placement::Unset {
        config.device = Placement::Auto;
    }
    let (rank, findings) = match launch::rank(&config, arguments) {
        Err(RankError::NoLauncher | RankError::NoStep) => {
            let invitation =
                Invitation { job: format!("{:x}", fastrand::u64(..)), size: 0, security };
            (0, on_this_host(config, factory, invitation)?)
        }
        rank => {
            let rank = rank?;
            config.device =
                launch::devices(&config.device, rank.local, || factory.hardware(&config))?;
            let size = rank.size.unwrap_or(config.workers) as usize;
            let invitation = Invitation { job: rank.job.clone(), size, security };
            let way = way(&rank, &invitation, arguments)?;
            (rank.index, examine(&config, factory, &invitation, rank.index as usize, way)?)
        }
    };
    // Only rank 0 fails, as a launcher may end it unheard when another rank does.
    if rank > 0 {
        return Ok(());
    }
    print(findings.tables() + "\n")?;
    let problems = findings.problems();
    if problems.is_empty() {
        return print(match findings.is_cut_short {
            true => "Nothing above is wrong, but there was no time to measure the rest.",
            false => "All is well.",
        });
    }
    print(problems.join("\n"))?;
    Err(Cause::Failed(format!("found {}", counted(problems.len() as u64, "problem", "problems")))
        .into())
}

fn way(rank: &Rank, invitation: &Invitation, arguments: &ArgMatches) -> Result<Way, Error> {
    let advertised = site::advertised(arguments)?;
    let loopback = launch::loopback(&rank.meeting, advertised);
    invitation.security.check_listen(loopback.unwrap_or(Ipv4Addr::UNSPECIFIED.into()))?;
    let port = arguments.get_one::<u16>("port").copied().unwrap_or(rank.port);
    if rank.meeting == Place::Unknown {
        let cause =
            format!("{} does not name the host of rank 0; give --scheduler-host", rank.launcher);
        return Err(Error::new(ErrorKind::Usage, cause));
    }
    if rank.index > 0 {
        return Ok(Way::Guest { host: launch::address(&rank.meeting, loopback, port), advertised });
    }
    let (listen, advertised) = launch::listening(rank, port, loopback, advertised)?;
    Ok(Way::Host(TcpListener::bind(listen).map_err(os("listen on --port"))?, advertised))
}

/// A rank for each device, and at least two, so that there is something to exchange.
fn on_this_host(
    mut config: Config,
    factory: &Factory,
    mut invitation: Invitation,
) -> Result<Findings, Error> {
    config.device = launch::devices(&config.device, 0, || factory.hardware(&config))?;
    let devices = if let Placement::On(devices) = &config.device { devices.len() } else { 1 };
    invitation.size = devices.max(config.workers as usize).max(2);
    let ip = IpAddr::from(Ipv4Addr::LOCALHOST);
    let listener = TcpListener::bind((ip, 0)).map_err(os("listen"))?;
    let host = listener.local_addr().map_err(os("listen"))?.to_string();
    let (invitation, config) = (&invitation, &config);
    let placed = |rank: usize| {
        let mut own = config.clone();
        own.device = config.device.of_worker(rank).into();
        own
    };
    thread::scope(|scope| {
        for rank in 1..invitation.size {
            let way = Way::Guest { host: host.clone(), advertised: None };
            let guest = move || drop(examine(&placed(rank), factory, invitation, rank, way));
            let thread = thread::Builder::new().stack_size(STACK_BYTES);
            thread.spawn_scoped(scope, guest).map_err(os("start a rank"))?;
        }
        examine(
            &placed(0),
            factory,
            invitation,
            0,
            Way::Host(listener, Advertised { ip, port: None }),
        )
    })
}

fn examine(
    config: &Config,
    factory: &Factory,
    invitation: &Invitation,
    rank: usize,
    way: Way,
) -> Result<Findings, Error> {
    let started = Instant::now();
    let (met, examined) = thread::scope(|scope| {
        let meeting = scope.spawn(|| meet(invitation, rank, way));
        let examined = device::examine(factory, config);
        (meeting.join().expect("it does not panic"), examined)
    });
    let (meeting, network) = met?;
    let (device, member) = match examined {
        Ok((description, member)) => (Ok(description), member),
        Err(error) => (Err(error.to_string()), None),
    };
    let mut comm = CommConfig::new(RunId(0), WorkerId(rank as u32));
    (comm.listen, comm.security, comm.transport) =
        (network.listen, network.security, config.transport);
    comm.advertise = network.advertise.map(|advertised| advertised.ip);
    let comm = Communicator::bind(comm).map_err(|error| Cause::Failed(error.to_string()))?;
    let own = Station { host: network::host_name(), peer: comm.peer(), device };
    let has_tls = invitation.security.has_tls();
    let checkup = Checkup { config, has_tls, started, rank, meeting, comm, member };
    checkup.run(own).map_err(os("hear from rank 0"))
}

fn meet(invitation: &Invitation, rank: usize, way: Way) -> Result<(Meeting, Network), Error> {
    let (meeting, [own, host], advertised) = match way {
        Way::Host(listener, advertised) => {
            let address = SocketAddr::new(advertised.ip, 0);
            (invitation.host(&listener).map_err(os("listen"))?, [address; 2], Some(advertised))
        }
        Way::Guest { host, advertised } => {
            let failed = |error| {
                Cause::Failed(format!("rank {rank} cannot reach rank 0 at {host}: {error}"))
            };
            let (meeting, ends) = invitation.join(&host, rank).map_err(failed)?;
            (meeting, ends, advertised)
        }
    };
    Ok((meeting, Network::towards(host, own.ip(), None, advertised, invitation.security.clone())?))
}
