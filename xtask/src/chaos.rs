//! Runs the `chaos` binary of `integration-tests`, which shares the tests' harness, or the long
//! form of the PyTorch test that strikes collectives.

use std::process::Command;

use anyhow::Result;

use crate::{python, shell};

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    if arguments == ["gloo"] {
        shell::run(shell::cargo().args(["build", "-p", "flockstep"]))?;
        let test = ["crates/flockstep-python/tests/test_groups.py", "-k", "every_phase", "-rP"];
        return shell::run(python::pytest(&[])?.args(test).env("TEST_STRIKES", "100"));
    }
    // The dev profile, as its overflow checks and debug assertions catch more.
    shell::run(shell::cargo().args(["build", "-p", "integration-tests", "--bins"]))?;
    shell::run(Command::new(shell::target_dir().join("debug/chaos")).args(arguments))
}
