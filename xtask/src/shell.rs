//! Running other programs.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The packages that need Burn. They are built together, and for the CPU only in release, so that
/// Burn is compiled once.
pub(crate) const BURN_PACKAGES: [&str; 4] = ["flockstep-burn", "digits", "gpt", "guide"];

/// The workspace's root.
pub(crate) fn root() -> PathBuf {
    // Read when running, not when compiling: checkouts may share one target directory.
    let manifest = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&manifest).parent().map(Path::to_owned).unwrap_or_default()
}

/// Cargo's target directory, which also holds what the chores set up.
pub(crate) fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Cargo, in the workspace's root.
pub(crate) fn cargo() -> Command {
    let mut command = command(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    command
}

/// A `program` that may run Cargo.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // Cargo gave these to this program. Build scripts that watch them would run again if they saw
    // them, and everything above those would be compiled again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command
}

/// Builds `packages` in release, and returns the folder of their binaries.
pub(crate) fn build_release(packages: &[&str]) -> Result<PathBuf> {
    run(cargo()
        .args(["build", "--release"])
        .args(packages.iter().flat_map(|package| ["-p", package])))?;
    Ok(target_dir().join("release"))
}

/// Cargo's `subcommand` for the packages that need Burn, with the GPU `backends` compiled in.
pub(crate) fn cargo_for_burn(subcommand: &str, backends: &[&str]) -> Command {
    let mut command = cargo();
    command.args([subcommand, "--locked"]);
    for package in BURN_PACKAGES {
        command.args(["-p", package]);
        command.args(backends.iter().map(|backend| format!("--features={package}/{backend}")));
    }
    command
}

/// Runs `command` to a successful end.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// Runs `command` to a successful end, and returns its standard output.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
