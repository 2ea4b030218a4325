//! The other systems that the tests of stores and clusters start.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::conda;

pub(crate) struct Server {
    /// The variable by which the tests find the program.
    pub(crate) variable: &'static str,
    /// Its package on conda-forge.
    package: &'static str,
    name: &'static str,
}

pub(crate) const ETCD: Server =
    Server { variable: "TEST_ETCD", package: "etcd=3.4.16", name: "etcd" };

pub(crate) const ALL: [Server; 4] = [
    // The S3 server. The tests pass options that differ between its releases.
    Server { variable: "TEST_WEED", package: "seaweedfs=4.18", name: "weed" },
    ETCD,
    Server {
        variable: "TEST_KUBE_APISERVER",
        package: "kubernetes=1.34.3",
        name: "kube-apiserver",
    },
    Server { variable: "TEST_MPIRUN_5", package: "openmpi=5", name: "mpirun" },
];

impl Server {
    /// The program that the user has named, or else conda-forge's. `None` means that there is
    /// nothing to install it with.
    pub(crate) fn program(&self) -> Result<Option<PathBuf>> {
        conda::program(self.variable, self.package, self.name)
            .with_context(|| format!("cannot get {}", self.name))
    }

    pub(crate) fn how_to_get_it(&self) -> String {
        let Self { variable, package, name } = self;
        format!(
            "install micromamba, mamba or conda, or set {variable} to the `{name}` of {package}"
        )
    }
}
