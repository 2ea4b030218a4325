use std::collections::BTreeSet;

use flockstep_core::config::Length;

use super::*;

/// Every setting but `epochs` and those of [`OTHER_MODES`], at a value that is not its default.
const UNUSUAL: &str = r#"
python = "a b.py:workload"
python-exe = "venv/bin/python"
precision = "bf16"
deterministic = "off"
loader-workers = 2
run-dir = "a dir/\"é\""
workers = 5
device = "cuda:1"
steps = 77
allow-change = ["seed", "set.lr"]
drop-patches-from = 0
micro-batches = 3
micro-batch-size = 9
seed = 9223372036854775807
threads = 2
mode = "diloco"
window = 50
quorum = 2
round-timeout = "30s"
merge = "trimmed:0.25"
root-ema = 0.5
outer-lr = 1
outer-momentum = 0.8
overlap = true
reconcile = "blend:0.5"
on-non-finite = "skip"
schedule-length = "2epochs"
checkpoint-every = 50
keep-best = "max:accuracy"
    store = "s3://bucket/run"
    checkpoint-timeout = "1m"
    workload = "second"
    init = "first.safetensors"
    keep-checkpoints = 1
eval-every = "90s"
check-every = 4
min-workers = 2
max-restarts = 0
heartbeat-timeout = "1.5s"
compute-timeout = "1h"
drain-timeout = "250ms"
join-timeout = "2m"
transport = "tcp"
compression = "bf16"
bandwidth-limit = "1.5Mbit"

[set]
lr = 1e-3
"odd key" = ["a", 1]
nested = { depth = 2 }
"#;

const OTHER_MODES: [&str; 2] = ["mode = 'async'\nstaleness = 0", "mode = 'gossip'\nfanout = 2"];

fn error(text: &str) -> String {
    from_toml("a.toml", text).unwrap_err().to_string()
}

fn file(bytes: &[u8]) -> Result<Config, SettingsError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    resolve(Config::default(), [&Layer::from_file(file.path())?])
}

#[test]
fn the_table_covers_every_field_of_the_config() {
    let debug = format!("{:#?}", Config::default());
    let fields = debug.lines().filter_map(|line| line.strip_prefix("    ")?.split_once(':'));
    let fields = fields.map(|(field, _)| field).filter(|field| !field.starts_with(' '));
    let covered = Setting::all().map(|setting| setting.field.split('.').next().unwrap());
    let covered = covered.chain(["set", "grows"]);
    assert_eq!(fields.collect::<BTreeSet<_>>(), covered.collect());
}

#[test]
fn written_settings_read_back() {
    let in_sync = "shard = 'optimizer'\nshard-copies = 3\naccumulate = 2\nexchange = 'host'\nexchange-without-tls = true\nworkers = 'auto'\ncompile = true\nedition = 1\nkeep-best = 'max:f1'\neval-every = 'epoch'\npatience = 3\nmin-delta = 0.01\naudits = false\naudit-every = 9";
    let unusual = [UNUSUAL, OTHER_MODES[0], OTHER_MODES[1], in_sync];
    let unusual = unusual.map(|text| from_toml("unusual", text).unwrap());
    for setting in Setting::all() {
        let default = (setting.write)(&Config::default());
        let exercised = unusual.iter().any(|config| (setting.write)(config) != default);
        assert!(exercised, "{} is not exercised", setting.key);
    }
    for config in unusual {
        assert_eq!(from_toml("written", &to_toml(&config)).unwrap(), config);
    }
}

#[test]
fn a_modes_setting_is_refused_out_of_its_range_and_where_it_would_be_ignored() {
    for (mode, setting, message) in [
        ("sync", "window = 5", "window = 5: must be left out under --mode sync"),
        ("local", "accumulate = 2", "must be left out under --mode local"),
        ("diloco", "shard = 'optimizer'", "must be none under --mode diloco"),
        ("sync", "accumulate = 9", "must be at most 8"),
        ("local", "window = 0", "must be at least 1"),
        ("local", "quorum = 0", "must be at least 1"),
        ("async", "quorum = 2", "must be left out under --mode async"),
        ("gossip", "round-timeout = '0s'", "must be between 1ms and 365 days"),
        ("local", "merge = 'median'", "expected mean, clipped[:NORM]"),
        ("local", "merge = 'trimmed:0.6'", "trimmed[:SHARE up to 0.5]"),
        ("local", "merge = 'clipped:nan'", "expected mean, clipped[:NORM]"),
        ("async", "merge = 'trimmed'", "async merges one update at a time"),
        ("local", "root-ema = 1.5", "must be above 0 and at most 1"),
        ("local", "outer-lr = 1", "must be left out under --mode local"),
        ("diloco", "outer-lr = inf", "must be above 0"),
        ("diloco", "outer-momentum = 1", "must be from 0 to below 1"),
        ("diloco", "overlap = 'yes'", "expected true or false"),
        ("diloco", "reconcile = 'blend:0'", "expected replace, or blend:WEIGHT"),
        ("diloco", "staleness = 3", "must be left out under --mode diloco"),
        ("gossip", "fanout = 0", "must be from 1 to 255"),
        ("gossip", "compression = 'int8'", "gossip sends whole models"),
        ("sync", "bandwidth-limit = 20", "expected a rate such as"),
    ] {
        let error = error(&format!("mode = '{mode}'\n{setting}"));
        assert!(error.starts_with("a.toml, line 2") && error.contains(message), "{error}");
    }
}

#[test]
fn written_settings_override_a_workloads_defaults() {
    let under = Layer::from_toml("defaults", "steps = 9\neval-every = 2\ncheck-every = 3").unwrap();
    let written = Layer::from_toml("written", &to_toml(&Config::default())).unwrap();
    assert_eq!(resolve(Config::default(), [&under, &written]).unwrap(), Config::default());
}

#[test]
fn an_error_names_the_source_the_key_and_the_value() {
    for (text, message) in [
        ("workers = 0", "a.toml, line 1: workers = 0: must be at least 1"),
        (
            "workers = 2.5",
            "a.toml, line 1: workers = 2.5: expected a whole number that is not negative",
        ),
        (
            "workers = 9999999999",
            "a.toml, line 1: workers = 9999999999: expected at most 4294967295",
        ),
        ("transport = 'udp'", "a.toml, line 1: transport = udp: expected auto or shm or tcp"),
        ("wokers = 2", "a.toml, line 1: wokers is not a setting; did you mean workers?"),
        ("lr = 0.1", "a.toml, line 1: lr is not a setting; the workload's own settings belong in"),
        ("drain-timeout = 5", "a.toml, line 1: drain-timeout = 5: expected a time with its unit"),
        (
            "steps = 1\nepochs = 2",
            "a.toml, line 1: steps = 1 and a.toml, line 2: epochs = 2 exclude",
        ),
        ("min_workers = 1\nmin-workers = 2", "a.toml, line 1: min-workers = 1 and a.toml, line 2"),
        ("seed = 1\nworkers = two", "a.toml is not TOML at line 2, `workers = two`"),
    ] {
        assert!(error(text).starts_with(message), "{text}: {}", error(text));
    }
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let text = "# length\r\nsteps = 12\r\nmicro_batches = \"4\"\r\n";
    let wide = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
    for bytes in [
        text.as_bytes().to_vec(),
        format!("\u{feff}{text}").into_bytes(),
        wide().flat_map(u16::to_le_bytes).collect(),
        wide().flat_map(u16::to_be_bytes).collect(),
    ] {
        let config = file(&bytes).unwrap();
        assert_eq!((config.length, config.micro_batches), (Length::Steps(12), 4));
    }
    assert!(file(b"steps = 1 # \xe9").unwrap_err().to_string().contains("line 1 is not UTF-8"));
    assert!(file(&vec![b'\n'; 2 << 20]).unwrap_err().to_string().contains("it has over"));
}

#[test]
fn a_pair_is_typed_as_toml_would_type_it_or_is_a_string() {
    let mut layer = Layer::new(Source::Flags);
    for pair in ["a=1", "b=3e-4", "c=true", "d=[1, 2]", "e=\"7\"", "f=data/x.txt", "g=", "h=x=y"] {
        layer.insert_pair(pair).unwrap();
    }
    let expected = "a=1\nb=3e-4\nc=true\nd=[1,2]\ne='7'\nf='data/x.txt'\ng=''\nh='x=y'";
    assert_eq!(layer.set, expected.parse().unwrap());
    assert_eq!(layer.insert_pair("lr").unwrap_err().to_string(), "--set lr: expected KEY=VALUE");
}

/// The page lies outside the crate, so it is read when the test runs and not when it is built.
#[test]
fn the_manual_lists_the_table() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/settings.md");
    let page = std::fs::read_to_string(page).unwrap();
    let mut defaults = defaults(&flockstep_testing::factory().with_defaults("")).unwrap();
    defaults.run_dir = "runs/NAME".into();
    let mut expected = String::new();
    for (heading, settings) in GROUPS {
        expected += &format!("### {heading}\n\n| Flag | Default | Meaning |\n|---|---|---|\n");
        for setting in *settings {
            let default = setting.spell(&defaults).map(|text| format!("`{text}`"));
            let (default, value) = (default.unwrap_or_default(), setting.value_name);
            let flag = format!("--{} {}", setting.key, value.replace('|', "\\|"));
            expected += &format!("| `{flag}` | {default} | {} |\n", setting.help);
        }
        expected += "\n";
    }
    assert!(page.contains(&(expected.clone() + "## ")), "the page should have:\n{expected}");
}
