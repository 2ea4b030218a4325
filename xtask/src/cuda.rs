//! Links Burn's CUDA backend, and starts it with no GPU in sight.
//!
//! Its build downloads an LLVM unless it finds one in the user's data folder. This gives it
//! conda-forge's, so that a package mirror is all that the check needs.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{conda, shell};

/// conda-forge has no LLVM 23 yet, and 22 has every symbol that is linked. NVRTC compiles the
/// kernels, so none of it runs.
const LLVM: [&str; 3] = ["llvmdev=22", "zlib", "libxml2-devel"];
/// Where `tracel-llvm-bundler` looks, and the file by which it knows that it need not download.
const FOLDER: &str = "tracel/tracel-llvm-23.1.0-4";
const INSTALLED: &str = ".tracel-llvm-installed";

pub(crate) fn run() -> Result<()> {
    let mut build = shell::cargo();
    build.args(["build", "--locked", "-p", "digits", "--features", "cuda"]);
    shell::run(with_llvm(&mut build)?)?;

    let folder = shell::target_dir().join("cuda-run");
    let mut digits = Command::new(shell::target_dir().join("debug/digits"));
    digits.args(["run", "--device", "cuda", "--run-dir"]).arg(folder);
    let output = digits.env("CUDA_VISIBLE_DEVICES", "").output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.code() == Some(2) && said.contains("check the NVIDIA driver"),
        "with no GPU it ended with {}, and said: {said}",
        output.status
    );
    eprintln!("It links and starts, and says: {said}");
    Ok(())
}

pub(crate) fn with_llvm(build: &mut Command) -> Result<&mut Command> {
    let data = shell::target_dir().join("data");
    let llvm = data.join(FOLDER);
    if !llvm.join(INSTALLED).exists() {
        conda::install(&llvm, &LLVM)?.context("install micromamba, mamba or conda")?;
        fs::write(llvm.join(INSTALLED), "")?;
    }
    Ok(build.env("XDG_DATA_HOME", data))
}
