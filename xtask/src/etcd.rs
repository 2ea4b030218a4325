//! The etcd that the tests of failover start.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::conda;

/// The variable by which the tests find the program.
pub(crate) const VARIABLE: &str = "TEST_ETCD";
pub(crate) const HOW_TO_GET_IT: &str = "install micromamba, mamba or conda, with which `cargo xtask \
    test --all` fetches it, or set TEST_ETCD to the program `etcd`, 3.4 or later";

/// The program that the user has named, or else conda-forge's. `None` means that there is nothing
/// to install it with.
pub(crate) fn server() -> Result<Option<PathBuf>> {
    conda::program(VARIABLE, "etcd=3.4.16", "etcd").context("cannot get etcd")
}
