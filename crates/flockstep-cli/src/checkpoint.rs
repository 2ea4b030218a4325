//! The `checkpoint` commands.

mod listing;

use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_checkpoint::{ArtifactId, Collected, Kind, Store, best_of};
use flockstep_core::Config;
use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_launch::wording::counted;
use flockstep_rpc::Question;
use flockstep_run::run_dir::{Record, RunDirError, Tenancy, check_output};
use flockstep_run::{Cause, Error, stored_config};
use indicatif::BinaryBytes;

use super::flag::switch;
use super::tool::{self, Run};

pub(super) fn command() -> Command {
    let changing = |name, about| Command::new(name).about(about).args(tool::run_arguments("10m"));
    let anywhere = "A run directory, a scheduler's HOST:PORT, or a store's folder or s3:// URL";
    let reading = |name, about| changing(name, about).mut_arg("RUN", |run| run.help(anywhere));
    let artifact = |default: &str| {
        let step = Arg::new("step").long("step").value_name("STEP|ID");
        let help = format!("A step, or an id such as serve-500{default}");
        step.value_parser(value_parser!(ArtifactId)).help(help)
    };
    let newest = || artifact(" [default: the newest checkpoint]");
    let json = || switch("json", "Print one JSON object a line");
    let output = Arg::new("output").long("output").short('o').value_name("FILE");
    let output = output.value_parser(value_parser!(PathBuf));
    let kind = Arg::new("KIND").required(true).value_parser(["serve", "delta"]);
    let step = |name| Arg::new(name).long(name).value_name("STEP").value_parser(value_parser!(u64));

    let save = Command::new("save").about("Save a live run now, and wait until that is durable");
    Command::new("checkpoint")
        .about("Work with a run's checkpoints")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            save.args(tool::run_arguments("30m")),
            reading("list", "Show the checkpoints and other artifacts").arg(json()),
            reading("verify", "Check every hash, and name what is damaged")
                .args([artifact(" [default: all]"), json()]),
            reading("export", "Write a model as safetensors")
                .args([newest(), output.help("The file, or a new FOLDER/ for files of up to 5 GB [default: model-STEP.safetensors]")]),
            changing("derive", "Make a pinned artifact from a checkpoint, and copy no tensor")
                .args([
                    kind.help("The weights only, or what has changed since --base"),
                    step("step").help("The checkpoint [default: the newest]"),
                    step("base")
                        .required_if_eq("KIND", "delta")
                        .help("A delta's earlier checkpoint"),
                ]),
            changing("pin", "Keep an artifact however old it gets").arg(newest()),
            changing("unpin", "Let an artifact be collected").arg(artifact("").required(true)),
            changing("gc", "Delete what is no longer kept, and what killed writers left"),
        ])
}

type Tool = fn(&Store, &ArgMatches) -> Result<(), Error>;

pub(super) async fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let Some((name, arguments)) = arguments.subcommand() else { return Ok(()) };
    let (changes, tool): (_, Tool) = match name {
        "save" => return save(&Run::named(arguments)?).await,
        "list" => (false, list),
        "verify" => (false, verify),
        "export" => (false, export),
        "derive" => (true, derive),
        "pin" => (true, |store, arguments| pin(store, arguments, true)),
        "unpin" => (true, |store, arguments| pin(store, arguments, false)),
        "gc" => (true, gc),
        other => unreachable!("the grammar has no command {other}"),
    };
    let own = arguments.clone();
    let work = move |store| tool(&store, &own);
    match arguments.get_one::<String>("RUN").filter(|given| is_store(given)) {
        None => Run::named(arguments)?.with_store(changes, work).await,
        Some(given) if changes => Err(Cause::Refused(format!(
            "{given} is a store, which only its run may change: name the run directory"
        ))
        .into()),
        Some(given) => {
            let mut config = Config::default();
            config.store = Some(given.clone());
            tool::on_store(Store::open(&config).map_err(failed)?, work).await
        }
    }
}

fn is_store(given: &str) -> bool {
    let has = |name| Path::new(given).join(name).exists();
    given.contains("://") || (has("chunks") && !has("config.toml"))
}

/// Asking for what cannot be is bad usage. The rest is a failure of the store.
fn failed(error: CheckpointError) -> Error {
    match error {
        CheckpointError::Damaged { .. } => Cause::Failed(error.to_string()).into(),
        _ => RunDirError::from(error).into(),
    }
}

async fn save(run: &Run) -> Result<(), Error> {
    let saved: Result<u64, String> = run.remote()?.ask(&Question::Save).await?;
    let step = saved.map_err(|cause| Cause::Failed(format!("no checkpoint was saved: {cause}")))?;
    tool::print(format_args!("saved the checkpoint of step {step}"))
}

fn list(store: &Store, arguments: &ArgMatches) -> Result<(), Error> {
    let artifacts = store.list().map_err(failed)?;
    // Only a run directory says which metric its run goes by.
    let dir = Path::new(arguments.get_one::<String>("RUN").map_or("", String::as_str));
    let by = stored_config(dir).ok().and_then(|config| config.keep_best);
    let best = by.and_then(|by| Some(ArtifactId::full(best_of(&by, &artifacts)?.head.step)));
    listing::print(store, &artifacts, best, "complete", arguments.get_flag("json"))
}

fn verify(store: &Store, arguments: &ArgMatches) -> Result<(), Error> {
    let artifacts = store.verify(arguments.get_one("step").copied()).map_err(failed)?;
    if artifacts.is_empty() {
        return Err(no_checkpoint(store));
    }
    listing::print(store, &artifacts, None, "intact", arguments.get_flag("json"))?;
    let damaged = artifacts.iter().filter(|artifact| !artifact.damage.is_empty());
    match Vec::from_iter(damaged.map(|artifact| artifact.id.to_string())).join(", ") {
        damaged if damaged.is_empty() => Ok(()),
        damaged => Err(Cause::Failed(format!("found damage in {damaged}")).into()),
    }
}

fn no_checkpoint(store: &Store) -> Error {
    failed(CheckpointError::NotFound { path: store.location().into(), what: "checkpoint".into() })
}

/// Damaged or not, so that a command never settles for an older model in silence.
/// Of a run directory it is that run's own, though another may have gone on in its store.
fn newest_step(store: &Store, arguments: &ArgMatches) -> Result<u64, Error> {
    let dir = Path::new(arguments.get_one::<String>("RUN").map_or("", String::as_str));
    let mut newest = store.latest_step().map_err(failed)?;
    if let Ok(Some(record)) = Record::read(dir) {
        let tenancy = Tenancy::read(&stored_config(dir)?, store, Some(&record), false)?;
        newest = tenancy.overtaken().map_or(newest, |(own, _)| Some(own).filter(|&own| own > 0));
    }
    newest.ok_or_else(|| no_checkpoint(store))
}

fn chosen(store: &Store, arguments: &ArgMatches) -> Result<ArtifactId, Error> {
    let given = arguments.get_one("step").copied();
    given.map_or_else(|| newest_step(store, arguments).map(ArtifactId::full), Ok)
}

fn export(store: &Store, arguments: &ArgMatches) -> Result<(), Error> {
    let mut id = chosen(store, arguments)?;
    let named = arguments.get_one::<PathBuf>("output").cloned();
    let path = named.unwrap_or_else(|| format!("model-{}.safetensors", id.step).into());
    check_output(&path)?;
    let mut exported = store.export(id, &path);
    // Once a step's checkpoint is gone, any artifact of that step has the same weights.
    if let (Kind::Full, Err(CheckpointError::NotFound { .. })) = (id.kind, &exported)
        && let Some(other) = store.list().map_err(failed)?.iter().find(|a| a.id.step == id.step)
    {
        id = other.id;
        exported = store.export(id, &path);
    }
    exported.map_err(failed)?;
    tool::print(format_args!("exported {id} to {}", path.display()))
}

fn derive(store: &Store, arguments: &ArgMatches) -> Result<(), Error> {
    let is_serve = arguments.get_one::<String>("KIND").is_some_and(|kind| kind == "serve");
    let kind = match arguments.get_one("base") {
        Some(_) if is_serve => {
            return Err(Cause::Refused("only a delta has a --base".into()).into());
        }
        Some(&base) => Kind::Delta { base },
        None => Kind::Serve,
    };
    let step =
        arguments.get_one("step").copied().map_or_else(|| newest_step(store, arguments), Ok)?;
    let id = ArtifactId { step, kind };
    store.derive(id).map_err(failed)?;
    tool::print(format_args!("made {id}, which is kept until it is unpinned"))
}

fn pin(store: &Store, arguments: &ArgMatches, pinned: bool) -> Result<(), Error> {
    let id = chosen(store, arguments)?;
    store.pin(id, pinned).map_err(failed)?;
    tool::print(format_args!("{} {id}", if pinned { "pinned" } else { "unpinned" }))
}

fn gc(store: &Store, _: &ArgMatches) -> Result<(), Error> {
    let Collected { artifacts, files, bytes, deferred, .. } = store.gc().map_err(failed)?;
    let artifacts = counted(artifacts, "artifact", "artifacts");
    let files = counted(files, "unused file", "unused files");
    let rest = if deferred { "; the save under way collects the rest when it ends" } else { "" };
    tool::print(format_args!("deleted {artifacts} and {files}, {}{rest}", BinaryBytes(bytes)))
}
