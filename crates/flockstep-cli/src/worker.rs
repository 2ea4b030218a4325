//! The `worker` command: learn the run from its scheduler, and work until dismissed.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use clap::ArgMatches;
use flockstep_checkpoint::Store;
use flockstep_core::config::Python;
use flockstep_core::message::control::Ending;
use flockstep_core::{Config, Factory, WorkerId};
use flockstep_launch::launcher::{LAUNCHED_BY, LOCAL_RANK, SETTINGS_VARIABLE, WORKER_ID};
use flockstep_launch::node::Worker;
use flockstep_launch::restarts::FIRST_OUTSIDE_ID;
use flockstep_launch::signals::Signals;
use flockstep_launch::site::JOB;
use flockstep_rpc as rpc;
use flockstep_rpc::network::Network;
use flockstep_rpc::{Proxy, Remote, Reporter, RpcError, Target};
use flockstep_run::etcd::Finder;
use flockstep_run::run_dir::{Record, RunDirError};
use flockstep_run::settings::{self, Layer, SettingsError};
use flockstep_run::{Cause, Error, os};
use toml::Value;

use super::{access, arguments, election, flag, launch, progress, site};

/// How long a worker waits for its scheduler before it says that it does.
const QUIET_WAIT: Duration = Duration::from_secs(1);

pub(super) async fn run(
    factory: Factory,
    defaults: Config,
    arguments: &ArgMatches,
) -> Result<(), Error> {
    let mut signals = Signals::install()?;
    let numbered = arguments.get_one::<u32>(WORKER_ID).copied();
    let mut layers = own_settings(arguments)?;
    let own = settings::resolve(defaults, &layers)?;
    let (target, mut join_timeout) = (target(arguments, &own.run_dir)?, own.join_timeout);
    let rank = arguments.contains_id(JOB).then(settings_of_rank).transpose()?;
    // A job's scheduler listens only once its store has answered.
    if let Some(rank) = rank.filter(|it| it.store_location().starts_with("s3://")) {
        join_timeout = join_timeout.saturating_add(rank.checkpoint_timeout);
    }
    let (security, advertised) = (access::given(arguments)?.security, site::advertised(arguments)?);
    let listen = arguments.get_one::<SocketAddr>("listen").copied();
    if advertised.is_some_and(|advertised| advertised.port.is_some()) && listen.is_none() {
        let expected = "a port needs --listen too, with the one that it leads to".into();
        return Err(SettingsError::Value { given: "--advertise".into(), expected }.into());
    }
    let say_why = async {
        tokio::time::sleep(QUIET_WAIT).await;
        progress::print(&format!("waiting for a scheduler at {target}"));
        std::future::pending().await
    };
    let (description, scheduler) = tokio::select! {
        never = say_why => never,
        described = rpc::describe(&target, &security, join_timeout) => described?,
        _ = signals.next() => return Err(Cause::Left.into()),
    };

    // A job's election may also have standbys that were started by hand.
    let jobless_standby = description.job.is_none() && matches!(target, Target::Etcd(_));
    if let Some(job) = arguments
        .get_one(JOB)
        .filter(|job| description.job.as_ref() != Some(job) && !jobless_standby)
    {
        return Err(RpcError::WrongJob { target: target.to_string(), job: job.clone() }.into());
    }
    let route = rpc::local_address(scheduler).map_err(os("find a route to the scheduler"))?;
    let network =
        Network::towards(description.address, route, listen, advertised, security.clone())?;
    security.check_listen(network.listen.ip())?;

    let mut config = settings::from_toml("the scheduler's settings", &description.settings)?;
    if let Target::RunDir { path, .. } | Target::Job { dir: path, first: None, .. } = &target {
        config.run_dir.clone_from(path);
    }
    layers.iter_mut().for_each(|layer| anchor_paths(layer, &config));
    let (run_python, run_init) = (config.python.clone(), config.init.clone());
    let mut config = settings::resolve(config, &layers)?;
    anchor_python(&mut config.python, &run_python);
    if config.init != run_init {
        config.init = config.init.map(|own| std::path::absolute(&own).unwrap_or(own));
    }
    config.run_dir = std::path::absolute(&config.run_dir).map_err(os("find the run directory"))?;
    let run = description.run;
    let has_run_dir = matches!(Record::read(&config.run_dir), Ok(Some(found)) if found.run == run);
    if has_run_dir {
        // It shares the scheduler's files, so the run's relative paths should mean the same here.
        // If that folder is out of reach, the workload will name the file that it misses.
        drop(std::env::set_current_dir(&description.working_directory));
    }
    if let Some(&local) = arguments.get_one(LOCAL_RANK) {
        config.device = launch::like_the_runs(&config, local, &factory)?;
    }

    let id =
        WorkerId(numbered.unwrap_or_else(|| fastrand::u32(FIRST_OUTSIDE_ID..=i32::MAX as u32)));
    let apart = if has_run_dir { "" } else { ", without access to its run directory" };
    progress::print(&format!("{id} joins run {run} at {scheduler}{apart}"));
    // Only a launcher's own workers are sure to see what their scheduler sees.
    let store = if numbered.is_some() {
        Store::open(&config).map_err(RunDirError::from)?
    } else {
        let (target, security, timeout) =
            (target.clone(), security.clone(), config.checkpoint_timeout);
        Remote { target, security, run: Some(run), timeout }.store().or_direct(&config)
    };
    let reporter =
        description.measures.then(|| Reporter::start(target.clone(), security.clone(), run, id));
    let proxy = Proxy::new(target, security);
    let worker =
        Worker { config, factory, run, id, network, has_run_dir, store, scheduler: proxy.port() };
    let (drain, abort) = signals.split();
    let ending = tokio::select! {
        ending = worker.run(drain) => ending,
        () = abort => return Err(Cause::Left.into()),
    };
    let report = async {
        if let Some(reporter) = reporter {
            reporter.flush().await;
        }
    };
    tokio::join!(proxy.flush(), report);
    match ending {
        Ending::Finished => {
            progress::print("the run is finished");
            Ok(())
        }
        Ending::Drained => Err(Cause::Left.into()),
        Ending::Refused(cause) => Err(Cause::Refused(cause).into()),
        Ending::Failed(cause) => Err(Cause::Failed(cause).into()),
    }
}

/// What this worker lays over the run's settings.
fn own_settings(arguments: &ArgMatches) -> Result<[Layer; 2], SettingsError> {
    // A launcher has read the variables already, and its flags may have overridden them.
    let is_launched = arguments.contains_id(LAUNCHED_BY);
    let mut layers =
        arguments::worker_layers(arguments, std::env::vars_os().filter(|_| !is_launched))?;
    if let Some(text) = std::env::var(SETTINGS_VARIABLE).ok().filter(|_| is_launched) {
        layers[0] = Layer::from_toml("the launcher's settings", &text)?;
        layers[0].keep_per_worker();
    }
    Ok(layers)
}

/// `--join` or `--etcd`. Of the two, a flag beats a variable. A rank's worker also follows its job's
/// run directory.
fn target(arguments: &ArgMatches, run_dir: &Path) -> Result<Target, Error> {
    let [join, etcd] =
        ["join", "etcd"].map(|name| flag::text(arguments, name).and(arguments.value_source(name)));
    if join.is_some() && join == etcd {
        return Err(
            SettingsError::Exclusive { first: "--join".into(), second: "--etcd".into() }.into()
        );
    }
    if etcd > join
        && let Some(etcd) = election::etcd(arguments, run_dir)?
    {
        return Ok(Target::Etcd(Finder::start(etcd)));
    }
    let join = flag::text(arguments, "join");
    let Some(job) = arguments.get_one::<String>(JOB).cloned() else {
        return Target::parse(join.unwrap_or_default());
    };
    Ok(Target::Job { job, dir: settings_of_rank()?.run_dir, first: join.map(Into::into) })
}

/// All the settings of the rank that has started this worker.
fn settings_of_rank() -> Result<Config, SettingsError> {
    let text = std::env::var(SETTINGS_VARIABLE).unwrap_or_default();
    settings::from_toml("the launcher's settings", &text)
}

/// Makes absolute each of the worker's own `--set` values that names a file here, so that it still
/// does in the scheduler's working directory. A value that the run has too is left as the run's.
fn anchor_paths(layer: &mut Layer, run: &Config) {
    for (key, value) in &mut layer.set {
        if run.set.get(key) != Some(value)
            && let Value::String(text) = value
            && Path::new(text).exists()
            && let Ok(path) = std::path::absolute(&text)
        {
            *text = path.display().to_string();
        }
    }
}

/// The same for its own `--python` and `--python-exe`. A module or a bare command is left as it is.
fn anchor_python(own: &mut Python, run: &Python) {
    if own.target != run.target
        && let Some((file, function)) = own.target.as_ref().and_then(|text| text.rsplit_once(':'))
        && Path::new(file).is_file()
        && let Ok(file) = std::path::absolute(file)
    {
        own.target = Some(format!("{}:{function}", file.display()));
    }
    if own.exe != run.exe
        && let Some(exe) = own.exe.as_ref().filter(|exe| exe.components().count() > 1)
        && let Ok(exe) = std::path::absolute(exe)
    {
        own.exe = Some(exe);
    }
}
