//! Programs from conda-forge, for the tests to use.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

/// The program that `variable` names, or else the one called `name` of `package`, installed under
/// the target directory. `None` means that there is nothing to install it with.
pub(crate) fn program(variable: &str, package: &str, name: &str) -> Result<Option<PathBuf>> {
    if let Some(named) = env::var_os(variable) {
        let missing = || format!("{variable} is {}", named.display());
        return std::fs::canonicalize(&named).map(Some).with_context(missing);
    }
    let prefix = shell::target_dir().join(package.replace('=', "-"));
    let program = prefix.join("bin").join(name);
    if program.exists() {
        return Ok(Some(program));
    }
    Ok(install(&prefix, &[package])?.map(|()| program))
}

/// Installs `packages` in `prefix`. `None` means that there is nothing to install them with.
pub(crate) fn install(prefix: &Path, packages: &[&str]) -> Result<Option<()>> {
    let works = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let Some(installer) = ["micromamba", "mamba", "conda"].into_iter().find(works) else {
        return Ok(None);
    };
    eprintln!("Installing {} in {}", packages.join(" "), prefix.display());
    let mut create = Command::new(installer);
    create.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]);
    shell::run(create.arg("-p").arg(prefix).args(packages)).map(Some)
}
