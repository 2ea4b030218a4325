//! The command line's grammar, with a flag for each entry of the table of settings.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use flockstep_core::config::Python;
use flockstep_core::{Config, WorkloadError};
use flockstep_launch::launcher::{
    EXPECTED_WORKERS, LAUNCHED_BY, LOCAL_RANK, SETTINGS_VARIABLE, WORKER_ID,
};
use flockstep_launch::site::JOB;
use flockstep_run::Error;
use flockstep_run::settings::{self, GROUPS, Layer, Setting, SettingsError, Source};

use super::flag::{LISTEN_VARIABLE, listen, option};
use super::{
    access, checkpoint, coordinator, credentials, debug, devices, doctor, election, launch,
    logging, patch, replay, report, rewind, site, status, token, watch,
};

const CONFIG_VARIABLE: &str = "FLOCKSTEP_CONFIG";
const JOIN_VARIABLE: &str = "FLOCKSTEP_JOIN";

const LAYERS: &str = "\
Settings come from flags, then FLOCKSTEP_* variables (FLOCKSTEP_SEED for --seed), then the
--config file, then the workload's defaults. The same command on the same directory resumes.";
const STATUSES: &str =
    "Exit status: 0 finished, 1 failed, 2 bad usage or settings, 75 stopped and ready to resume.";

/// The commands for the workload called `name`, whose help shows its `defaults`.
pub(super) fn command(name: &str, defaults: &Config) -> Command {
    let launched =
        Arg::new(LAUNCHED_BY).long(LAUNCHED_BY).value_parser(value_parser!(i32).range(1..));
    let numbered = |name| {
        Arg::new(name).long(name).value_parser(value_parser!(u32)).requires(LAUNCHED_BY).hide(true)
    };
    let job = Arg::new(JOB).long(JOB).requires(LAUNCHED_BY).hide(true);
    let run =
        Command::new("run").about("Train on a local cluster: a scheduler and worker processes");
    let scheduler = Command::new("scheduler")
        .about("Run only the scheduler, for workers that are started apart")
        .args([launched.clone().hide(true), numbered(EXPECTED_WORKERS), job.clone()]);
    let worker = Command::new("worker")
        .about("Run one worker, which takes the run's settings from its scheduler")
        .args([launched.hide(true), numbered(WORKER_ID), numbered(LOCAL_RANK), job]);
    let placed = |command: Command| command.arg(site::advertise()).args(access::arguments());
    let listening = |command: Command| {
        placed(command.arg(listen("Where the scheduler listens; port 0 picks a free one")))
    };
    let elected =
        |command: Command| command.args(election::arguments()).arg(election::lease_argument());
    let watched = |command| with_run_settings(command, defaults).args(watch::arguments());
    let commands = [
        watched(listening(run.arg(debug::argument()))),
        watched(elected(placed(launch::command()))),
        watched(elected(listening(scheduler))),
        with_worker_settings(placed(worker).args(election::arguments()), defaults),
        doctor::command(watched(elected(placed(launch::command())))),
    ];
    let commands = commands
        .into_iter()
        .map(|command| command.arg(logging::argument()))
        .chain([devices::command(|command| with_run_settings(listening(command), defaults))]);
    let hide = |arg: Arg| {
        let foreign = |s: &Setting| s.is_python() && arg.get_id() == s.key;
        if name != Python::FACTORY && Setting::all().any(foreign) { arg.hide(true) } else { arg }
    };
    let commands = commands.map(|command| command.mut_args(hide));
    let workload = match name {
        "default" => "a".into(),
        Python::FACTORY => format!("a {name}"),
        _ => format!("the {name}"),
    };
    Command::new(if name == Python::FACTORY { "flockstep" } else { name }.to_owned())
        .about(format!("Trains {workload} workload with Flockstep"))
        .version(concat!("(Flockstep ", env!("CARGO_PKG_VERSION"), ")"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .max_term_width(120)
        .after_help(STATUSES)
        .subcommands(commands.map(|command| command.args_override_self(true)))
        .subcommands([
            status::command(),
            report::command(),
            patch::command(),
            replay::command(),
            rewind::command(),
            checkpoint::command(),
            credentials::command(),
            token::command(),
            coordinator::command(),
        ])
}

fn with_run_settings(command: Command, defaults: &Config) -> Command {
    let file = option("config", "FILE", "A TOML file of settings, such as a run's config.toml");
    let pairs: Vec<_> = defaults.set.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let set = with_default("One of the workload's own settings; may be repeated", &pairs.join(" "));
    let mut command = command.after_help(format!("{LAYERS}\n\n{STATUSES}")).args([
        file.env(CONFIG_VARIABLE).value_parser(value_parser!(PathBuf)),
        option("set", "KEY=VALUE", set).action(ArgAction::Append),
    ]);
    for (heading, settings) in GROUPS {
        let flags = settings.iter().map(|setting| flag(setting, Some(defaults)));
        command = command.next_help_heading(heading).args(flags);
    }
    command
}

fn with_worker_settings(command: Command, defaults: &Config) -> Command {
    let join = option("join", "ADDR|DIR", "The scheduler's HOST:PORT, or the run directory");
    let listen = option(
        "listen",
        "IP:PORT",
        "Where peers connect [default: a free port, on the way to the scheduler]",
    );
    let set = "One of the workload's settings that does not affect the result, such as a path";
    // The run's own settings are known here too, so that they can be refused with a reason.
    let flags = Setting::all().map(|setting| {
        let defaults = (setting.key == "join-timeout").then_some(defaults);
        flag(setting, defaults).hide(!setting.is_per_worker())
    });
    command
        .arg(join.env(JOIN_VARIABLE).required_unless_present("etcd"))
        .arg(listen.value_parser(value_parser!(SocketAddr)))
        .next_help_heading("For this worker, in place of the run's")
        .arg(option("set", "KEY=VALUE", set).action(ArgAction::Append))
        .args(flags)
        .after_help(STATUSES)
}

fn flag(setting: &Setting, defaults: Option<&Config>) -> Arg {
    let default = defaults.and_then(|defaults| setting.spell(defaults)).unwrap_or_default();
    let action = if setting.key == "allow-change" { ArgAction::Append } else { ArgAction::Set };
    let flag = option(setting.key, setting.value_name, with_default(setting.help, &default));
    match setting.value_name {
        "BOOL" => flag.num_args(0..=1).default_missing_value("true"),
        _ => flag.action(action),
    }
}

fn with_default(help: &str, default: &str) -> String {
    if default.is_empty() { help.into() } else { format!("{help} [default: {default}]") }
}

/// The settings of `run` or `scheduler`, from every layer.
pub(super) fn run_settings(
    defaults: Config,
    arguments: &ArgMatches,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<Config, SettingsError> {
    let file = arguments.get_one::<PathBuf>("config").map(|path| Layer::from_file(path));
    let layers = [file.transpose()?, Some(variables(environment)?), Some(flags(arguments)?)];
    settings::resolve(defaults, layers.iter().flatten())
}

/// Adds to a workload's refusal of a `--set` key where that key was set.
pub(super) fn locate(
    error: Error,
    arguments: &ArgMatches,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Error {
    let refusal = error.to_string();
    if !error.is_usage() || !refusal.starts_with("--set ") {
        return error;
    }
    // A pipe cannot be read again.
    let file = arguments.get_one::<PathBuf>("config").filter(|path| path.is_file());
    let layers = [flags(arguments), variables(environment)];
    let mut layers = layers.into_iter().chain(file.map(|path| Layer::from_file(path))).flatten();
    let place = layers.find_map(|layer| Some(layer.place_of(layer.refused_key(&refusal)?)));
    place
        .flatten()
        .map_or(error, |place| WorkloadError::usage(format!("{refusal} ({place})")).into())
}

/// What a worker lays over the run's settings. Variables for the whole run are left out without
/// complaint, because every node of a cluster tends to have the same.
pub(super) fn worker_layers(
    arguments: &ArgMatches,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<[Layer; 2], SettingsError> {
    if let Some(setting) =
        Setting::all().find(|s| !s.is_per_worker() && arguments.contains_id(s.key))
    {
        return Err(SettingsError::NotPerWorker { key: setting.key });
    }
    let mut variables = variables(environment)?;
    variables.keep_per_worker();
    Ok([variables, flags(arguments)?])
}

fn variables(
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<Layer, SettingsError> {
    let options = launch::command().arg(site::advertise()).args(access::arguments());
    let options = options.args(election::arguments()).arg(election::lease_argument());
    let options = options.args(watch::arguments()).args([logging::argument(), debug::argument()]);
    let mut others =
        Vec::from_iter(options.get_arguments().filter_map(|arg| arg.get_env()?.to_str()));
    others.extend([CONFIG_VARIABLE, LISTEN_VARIABLE, JOIN_VARIABLE, SETTINGS_VARIABLE]);
    others.push(access::SECRET_VARIABLE);
    Layer::from_variables(environment, &others)
}

fn flags(arguments: &ArgMatches) -> Result<Layer, SettingsError> {
    let values = |name| arguments.get_many::<String>(name).into_iter().flatten();
    let mut layer = Layer::new(Source::Flags);
    for setting in Setting::all().filter(|setting| arguments.contains_id(setting.key)) {
        layer.insert(setting, values(setting.key).cloned().collect::<Vec<_>>().join(","))?;
    }
    values("set").try_for_each(|pair| layer.insert_pair(pair))?;
    Ok(layer)
}
