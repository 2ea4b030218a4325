use std::ffi::OsString;
use std::path::Path;

use flockstep_core::config::{Device, Length};
use flockstep_testing as testing;

use super::*;

fn parse(line: &str) -> (Config, ArgMatches) {
    let defaults = "steps = 5\nseed = 1\nthreads = 1\nworkers = 1\nmicro-batches = 1\n[set]\na = 1";
    let defaults = settings::defaults(&testing::factory().with_defaults(defaults)).unwrap();
    let words = ["mean"].into_iter().chain(line.split(' '));
    let mut matches = arguments::command("mean", &defaults).try_get_matches_from(words).unwrap();
    (defaults, matches.remove_subcommand().unwrap().1)
}

fn environment(variables: &[(&str, &str)]) -> Vec<(OsString, OsString)> {
    variables.iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn resolve(line: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let (defaults, matches) = parse(line);
    arguments::run_settings(defaults, &matches, environment(variables)).map_err(|e| e.to_string())
}

#[test]
fn flags_beat_variables_which_beat_the_file_which_beats_the_defaults() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "seed = 2\nthreads = 2\nworkers = 2\n[set]\nb = 2\nc = 2\nd = 2")
        .unwrap();
    let line = format!("run --config {} --seed 9 --seed 4 --set d=4", file.path().display());
    let variables =
        [("FLOCKSTEP_SEED", "3"), ("FLOCKSTEP_THREADS", "3"), ("FLOCKSTEP_SET", "c=3; d=3")];
    let config = resolve(&line, &variables).unwrap();
    assert_eq!((config.micro_batches, config.workers, config.threads, config.seed), (1, 2, 3, 4));
    assert_eq!(config.set, "a=1\nb=2\nc=3\nd=4".parse().unwrap());
    assert_eq!(config.run_dir, Path::new("runs/mean"));
}

#[test]
fn steps_and_epochs_exclude_each_other_only_within_a_layer() {
    let steps = [("FLOCKSTEP_STEPS", "7")];
    assert_eq!(resolve("run --epochs 2", &steps).unwrap().length, Length::Epochs(2));
    assert_eq!(
        resolve("run --epochs 2 --steps 3", &[]).unwrap_err(),
        "--steps 3 and --epochs 2 exclude each other; give one of them"
    );
    assert!(resolve("run", &[steps[0], ("FLOCKSTEP_EPOCHS", "2")]).is_err());
}

#[test]
fn an_error_blames_the_layer_that_gave_the_value() {
    let zero = [("FLOCKSTEP_WORKERS", "0")];
    assert_eq!(resolve("run", &zero).unwrap_err(), "FLOCKSTEP_WORKERS=0: must be at least 1");
    assert_eq!(resolve("run --workers 0", &zero).unwrap_err(), "--workers 0: must be at least 1");
    assert!(resolve("run --workers 2", &zero).is_ok());
    assert!(resolve("run --seed -1", &[]).unwrap_err().starts_with("--seed -1: expected"));
    assert!(resolve("run --config /no/such.toml", &[]).unwrap_err().contains("/no/such.toml"));
}

#[test]
fn a_misspelt_variable_is_refused_and_an_unrelated_one_is_not() {
    assert_eq!(
        resolve("run", &[("FLOCKSTEP_MICROBATCHES", "2")]).unwrap_err(),
        "FLOCKSTEP_MICROBATCHES is not a setting; did you mean FLOCKSTEP_MICRO_BATCHES?"
    );
    let unrelated =
        [("FLOCKSTEP_SERVICE_HOST", "x"), ("FLOCKSTEP_PORT", "1"), ("FLOCKSTEP_SEED", "")];
    assert_eq!(resolve("run", &unrelated), resolve("run", &[]));
}

#[test]
fn allowed_changes_add_up() {
    let config = resolve("run --allow-change seed,lr --allow-change model", &[]).unwrap();
    assert_eq!(config.allow_change, ["seed", "lr", "model"]);
}

#[test]
fn a_worker_takes_only_its_own_settings() {
    let variables = environment(&[("FLOCKSTEP_SEED", "3"), ("FLOCKSTEP_DEVICE", "cuda:1")]);
    let layers = arguments::worker_layers(&parse("worker --join a:1").1, variables).unwrap();
    let config = settings::resolve(Config::default(), &layers).unwrap();
    assert_eq!((config.seed, config.device), (0, Device::Cuda(Some(1)).into()));

    let refused = arguments::worker_layers(&parse("worker --join a:1 --seed 3").1, []);
    assert!(refused.unwrap_err().to_string().starts_with("--seed is set for the whole run"));
}

#[test]
fn help_shows_the_workloads_defaults() {
    let mut command = arguments::command("mean", &parse("run").0).term_width(0);
    command.clone().debug_assert();
    let help = command.find_subcommand_mut("run").unwrap().render_help().to_string();
    for shown in ["[default: runs/mean]", "[default: 5]", "[default: a=1]"] {
        assert!(help.replace(char::is_whitespace, "").contains(&shown.replace(' ', "")), "{help}");
    }
    assert!(!help.contains(LAUNCHED_BY));
}

#[test]
fn only_a_pytorch_workload_takes_the_python_settings() {
    let config = resolve("run --loader-workers 2", &[]).unwrap();
    let refusal = settings::check_fit(&config, &testing::factory()).unwrap_err().to_string();
    assert!(refusal.starts_with("--loader-workers is for PyTorch"), "{refusal}");
    assert!(settings::check_fit(&resolve("run", &[]).unwrap(), &testing::factory()).is_ok());
}

#[test]
fn a_workloads_refusal_says_where_its_key_was_set() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "seed = 2\n[set]\nb = 2\nc = 2\nd = 2\nsteps = 2").unwrap();
    let (_, matches) = parse(&format!("run --config {} --set d=4", file.path().display()));
    let located = |key: &str| {
        let refusal = flockstep_core::WorkloadError::usage(format!("--set {key}: no")).into();
        arguments::locate(refusal, &matches, environment(&[("FLOCKSTEP_SET", "c=3")])).to_string()
    };
    assert_eq!(
        located("b"),
        format!("--set b: no (b is set in {}, line 3)", file.path().display())
    );
    assert_eq!(located("c"), "--set c: no (c is set in FLOCKSTEP_SET)");
    assert_eq!(located("d"), "--set d: no");
    assert!(located("steps").ends_with("line 6; the run's settings belong above [set])"));
}
