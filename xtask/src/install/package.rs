//! `cargo package` for every crate that may be published, which builds each from its archive alone.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::shell;

/// The files of the checkout's root that every archive carries.
const CARRIED: [&str; 3] = ["README.md", "LICENSE-APACHE", "LICENSE-MIT"];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: String,
    /// An empty list for `publish = false`.
    publish: Option<Vec<String>>,
}

pub(super) fn check(checkout: &Path, scratch: &Path) -> Result<String> {
    let cargo = |arguments: &[&str]| {
        let mut cargo = shell::cargo();
        cargo.current_dir(checkout).args(arguments);
        cargo
    };
    let metadata = shell::output(&mut cargo(&["metadata", "--no-deps", "--format-version=1"]))?;
    let Metadata { mut packages } = serde_json::from_str(&metadata)?;
    packages.retain(|package| package.publish.as_ref().is_none_or(|to| !to.is_empty()));

    // The crates find each other in a registry under the target directory, and Cargo takes what it
    // once unpacked from a registry for final. So that directory is new, and only its builds last.
    let builds = shell::target_dir().join("check-install/debug");
    fs::create_dir_all(&builds)?;
    symlink(builds, scratch.join("debug"))?;
    let mut package = cargo(&["package", "--locked"]);
    package.args(packages.iter().flat_map(|package| ["-p", &package.name]));
    package.env("CARGO_TARGET_DIR", scratch);
    shell::run(package.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0"))?;

    for Package { name, version, .. } in &packages {
        let unpacked = scratch.join(format!("package/{name}-{version}"));
        for file in CARRIED {
            let carried = fs::read(unpacked.join(file)).ok();
            ensure!(carried == Some(fs::read(checkout.join(file))?), "{name} lacks {file}");
        }
    }
    Ok(format!("{} crates packaged and built", packages.len()))
}
