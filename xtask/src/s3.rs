//! The S3 server that the store's tests start: SeaweedFS.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::conda;

/// The variable by which the tests find the program.
pub(crate) const VARIABLE: &str = "TEST_WEED";
/// The tests pass options that differ between its releases.
const PACKAGE: &str = "seaweedfs=4.18";
pub(crate) const HOW_TO_GET_IT: &str = "install micromamba, mamba or conda, with which `cargo xtask \
    test --all` fetches it, or set TEST_WEED to the `weed` program of SeaweedFS 4.18";

/// The program that the user has named, or else conda-forge's, installed under the target
/// directory. `None` means that there is nothing to install it with.
pub(crate) fn server() -> Result<Option<PathBuf>> {
    conda::program(VARIABLE, PACKAGE, "weed").context("cannot get the S3 server")
}
