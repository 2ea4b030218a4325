//! The secret and the certificates on the command line: where they are needed, and where they go.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::{assert_mentions, cluster, endless};

fn files_with(text: &str, path: &Path) -> Vec<String> {
    let inside = fs::read_dir(path).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(inside.flat_map(|entry| files_with(text, &entry.path())));
    let bytes = if path.is_file() { fs::read(path).unwrap_or_default() } else { Vec::new() };
    found
        .extend(String::from_utf8_lossy(&bytes).contains(text).then(|| path.display().to_string()));
    found
}

#[test]
fn nothing_listens_off_loopback_without_a_secret() {
    let mut cluster = cluster("");
    for command in ["run --run-dir run", "scheduler --run-dir run", "coordinator"] {
        let refusal = cluster.start(&format!("{command} --listen 0.0.0.0:0")).exits(2);
        assert_mentions(&refusal, &["--credentials", "FLOCKSTEP_SECRET", "--insecure"]);
    }
    for rank in ["RANK=0", "RANK=1"] {
        let refusal = cluster.through(["env", rank, "WORLD_SIZE=2"]).lead("launch", "").exits(2);
        assert_mentions(&refusal, &["--insecure"]);
    }
    assert!(!cluster.path("").exists());
}

#[test]
fn a_mistake_in_a_secret_or_a_certificate_is_named_and_the_secret_is_not() {
    let mut cluster = cluster("");
    cluster.start("credentials keys").exits(0);
    assert_mentions(&cluster.start("credentials keys").exits(2), &["never overwritten"]);
    for (flags, words) in [
        ("--secret-file missing", "missing"),
        ("--tls-dir keys", "needs the run's secret"),
        ("--secret-file keys/secret --tls-ca keys/ca.pem", "--tls-cert and --tls-key"),
        ("--credentials keys --tls-key keys/ca.pem", "ca.pem"),
    ] {
        assert_mentions(&cluster.run(flags).exits(2), &[words]);
    }
    cluster.variables.push(("FLOCKSTEP_SECRET", "hunter2".into()));
    let short = cluster.run("").exits(2);
    assert!(short.contains("FLOCKSTEP_SECRET: ") && !short.contains("hunter2"), "{short}");
    assert!(!cluster.path("").exists());
}

#[test]
fn every_command_needs_the_runs_credentials_and_the_secret_stays_in_its_file() {
    let mut cluster = endless("--checkpoint-every 7");
    for folder in ["keys", "other"] {
        cluster.start(&format!("credentials {folder}")).exits(0);
    }
    let keys = cluster.home().join("keys");
    for name in ["", "secret", "key.pem"] {
        assert_eq!(keys.join(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
    cluster.variables.push(("RUST_LOG", "flockstep=debug".into()));
    let run = cluster.run("--workers 2 --transport tcp --credentials keys");
    let (address, _) = cluster.journal.scheduler();
    cluster.journal.ready(2);

    let tools =
        ["status {}", "patch {} eval-every=9999999", "checkpoint save {}", "checkpoint list {}"];
    for command in tools.into_iter().chain(["worker --join {}"]) {
        for (flags, words) in [
            ("", "requires"),
            ("--credentials keys --secret-file other/secret", "another secret"),
            ("--credentials other --secret-file keys/secret", "certificate"),
        ] {
            let command = format!("{} {flags}", command.replace("{}", &address));
            assert_mentions(&cluster.start(&command).exits(2), &[words]);
        }
    }
    let secret = fs::read_to_string(keys.join("secret")).unwrap().trim().to_owned();
    cluster
        .variables
        .extend([("FLOCKSTEP_SECRET", secret.clone()), ("FLOCKSTEP_TLS_DIR", "keys".into())]);
    for command in tools {
        cluster.start(&command.replace("{}", &address)).exits(0);
    }
    let _joiner = cluster.worker("");
    cluster.journal.ready(3);

    for pid in cluster.pids() {
        assert_eq!(files_with(&secret, Path::new(&format!("/proc/{pid}/cmdline"))), [""; 0]);
    }
    cluster.stop_and_verify(run);
    assert_eq!(files_with(&secret, cluster.home()), [keys.join("secret").display().to_string()]);
}
