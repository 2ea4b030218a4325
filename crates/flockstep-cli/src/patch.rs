//! The `patch` command.

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_core::message::admin::{Applied, PatchKind, Refusal};
use flockstep_core::patch::{CLIP_NORM, INTERVALS, Settings, WORKLOAD};
use flockstep_rpc::{Question, Verdict};
use flockstep_run::Error;
use flockstep_run::settings::{Setting, SettingsError};

use super::tool::{self, Run};

const ABOUT: &str = "\
A patch can set lr, clip-norm, checkpoint-every, eval-every, check-every, the settings that the
workload declares as hot or warm, and workload. It is applied whole or not at all, and is recorded.

Exit status: 0 applied, 2 requires restart or rejected, 1 no answer.";

pub(super) fn command() -> Command {
    let pairs =
        Arg::new("KEY=VALUE").required(true).num_args(1..).help("A new value, such as lr=3e-4");
    let after = Arg::new("after").long("after").value_name("STEP").value_parser(value_parser!(u64));
    let after = after.help("The last step with the old values [default: the one in flight]");
    let command = Command::new("patch").about("Change a live run").after_help(ABOUT);
    command.args(tool::run_arguments("10m")).args([pairs, after])
}

pub(super) async fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let settings = parse(arguments.get_many::<String>("KEY=VALUE").into_iter().flatten())?;
    let is_flag = |key: &&String| Setting::all().any(|setting| setting.key == *key);
    let is_live = |key: &str| key == WORKLOAD || INTERVALS.contains(&key);
    let flag = settings.keys().filter(is_flag).find(|key| !is_live(key)).cloned();
    let question = Question::Patch { settings, after: arguments.get_one("after").copied() };
    let verdict: Verdict = Run::named(arguments)?.remote()?.ask(&question).await?;
    // The workload may have a setting of a flag's name, so it is asked first.
    let Applied { step, kind, .. } = verdict.map_err(|refusal| match flag {
        Some(flag) => Refusal::RequiresRestart(format!("--{flag} is read when a run is launched")),
        None => refusal,
    })?;
    tool::print(match kind {
        PatchKind::Switch { tensors, inherited } => {
            format!(
                "applied: the workload is switched after the checkpoint of step {step}; \
                 {inherited} of the new model's {tensors} tensors start from the old one's"
            )
        }
        PatchKind::Warm => {
            format!("applied (warm): the workers rebuild the workload after step {step}")
        }
        _ => format!("applied (hot): it holds after step {step}"),
    })
}

fn parse<'a>(pairs: impl Iterator<Item = &'a String>) -> Result<Settings, SettingsError> {
    let mut settings = Settings::new();
    for pair in pairs {
        let bad = |expected: &str| SettingsError::Value {
            given: pair.clone(),
            expected: expected.into(),
        };
        let split = pair.split_once('=').filter(|(key, _)| !key.trim().is_empty());
        let (key, value) = split.ok_or_else(|| bad("expected KEY=VALUE"))?;
        let key = key.trim().strip_prefix("set.").unwrap_or(key.trim());
        // As in a config file, the runtime's keys may be spelled with underscores.
        let mut own = Setting::all().map(|setting| setting.key).chain([CLIP_NORM]);
        let key = own.find(|own| *own == key.replace('_', "-")).unwrap_or(key);
        if settings.insert(key.into(), value.trim().into()).is_some() {
            return Err(bad("its key is given twice"));
        }
    }
    Ok(settings)
}
