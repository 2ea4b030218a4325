//! Builds what `gpu_checks.py` runs, into one folder that a machine with no Rust can be given.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::{cuda, shell};

/// Cargo's targets, each with its place in the folder.
const PROGRAMS: [(&str, &str); 6] = [
    ("gpt", "gpt"),
    ("digits", "digits"),
    ("predict", "predict"),
    ("plain_loop", "examples/plain_loop"),
    ("burn", "tests/burn"),
    ("processes", "tests/processes"),
];

pub(crate) fn run() -> Result<()> {
    let folder = shell::target_dir().join("gathered");
    copy(&shell::build_release(&["flockstep"])?.join("flockstep"), &folder.join("flockstep"))?;
    let mut build = shell::cargo_for_burn("build", &["cuda", "wgpu"]);
    build.args(["--release", "--bins", "--examples", "--tests"]);
    build.arg("--message-format=json-render-diagnostics");
    for line in shell::output(cuda::with_llvm(&mut build)?)?.lines() {
        let built: Value = serde_json::from_str(line)?;
        let is_harness = built["profile"]["test"] == true;
        let is_wanted = |&&(name, place): &&(&str, &str)| {
            built["target"]["name"] == name && is_harness == place.starts_with("tests/")
        };
        if let (Some(program), Some((_, place))) =
            (built["executable"].as_str(), PROGRAMS.iter().find(is_wanted))
        {
            copy(program.as_ref(), &folder.join(place))?;
        }
    }
    println!("{}", folder.display());
    Ok(())
}

fn copy(program: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    shell::run(Command::new("strip").arg(program).arg("-o").arg(to))
}
