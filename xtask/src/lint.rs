//! Formatting, lints, types and docs.

use anyhow::Result;

use crate::python;
use crate::shell::{self, cargo};

/// The fuzz targets are a workspace of their own.
const MANIFESTS: [&str; 2] = ["Cargo.toml", "fuzz/Cargo.toml"];

pub(crate) fn run() -> Result<()> {
    for manifest in MANIFESTS {
        shell::run(cargo().args(["fmt", "--all", "--check", "--manifest-path", manifest]))?;
        let clippy = [
            "clippy",
            "--workspace",
            "--all-targets",
            "--manifest-path",
            manifest,
            "--",
            "-D",
            "warnings",
        ];
        shell::run(cargo().args(clippy).env("CARGO_TARGET_DIR", shell::target_dir()))?;
    }
    // With this variable, CUDA's build scripts download nothing and need no toolkit.
    let mut gpus = shell::cargo_for_burn("clippy", &["wgpu", "cuda"]);
    shell::run(gpus.args(["--all-targets", "--", "-D", "warnings"]).env("DOCS_RS", "1"))?;
    shell::run(
        cargo()
            .args(["doc", "--locked", "--workspace", "--no-deps"])
            .env("RUSTDOCFLAGS", "-D warnings"),
    )?;

    python::lint()
}
