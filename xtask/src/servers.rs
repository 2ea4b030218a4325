//! The other systems that the tests of clusters start.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::conda;

/// The variable by which the tests find each program, its package on conda-forge, and its name.
const PROGRAMS: [(&str, &str, &str); 2] = [
    ("TEST_KUBE_APISERVER", "kubernetes=1.34.3", "kube-apiserver"),
    ("TEST_MPIRUN_5", "openmpi=5", "mpirun"),
];

/// Each variable, with the program that the user has named in it, or else conda-forge's.
pub(crate) fn variables() -> Result<Vec<(&'static str, PathBuf)>> {
    let get = |(variable, package, name)| {
        let advice = || {
            format!(
                "install micromamba, mamba or conda, or set {variable} to the `{name}` of {package}"
            )
        };
        Ok((variable, conda::program(variable, package, name)?.with_context(advice)?))
    };
    PROGRAMS.into_iter().map(get).collect()
}
