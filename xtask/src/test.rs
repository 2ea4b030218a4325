//! Every test, with Burn compiled once.

use anyhow::Result;

use crate::shell::{self, BURN_PACKAGES};
use crate::{docs, etcd, mutants, peers, python, s3};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave out the packages that need Burn, which is slow to compile
    #[arg(long)]
    no_burn: bool,
    /// Leave out the PyTorch tests, which install torch under the target directory
    #[arg(long)]
    no_python: bool,
    /// Leave out the S3 test, which installs SeaweedFS under the target directory
    #[arg(long)]
    no_s3: bool,
    /// Run only the tests of Burn on wgpu. They need a Vulkan driver, and Mesa's software one will do
    #[arg(long, exclusive = true)]
    gpu: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.gpu {
        // Unoptimised, which builds in a fraction of the time. The models are tiny.
        return shell::run(shell::cargo_for_burn("test", &["wgpu"]).args(["--tests", "gpu::"]));
    }
    let each = |flag| BURN_PACKAGES.into_iter().flat_map(move |package| [flag, package]);
    let server = if options.no_s3 { None } else { s3::server()? };
    let mut tests = shell::cargo();
    tests.env_remove(s3::VARIABLE).envs(server.iter().map(|weed| (s3::VARIABLE, weed)));
    let etcd = etcd::server()?;
    tests.env_remove(etcd::VARIABLE).envs(etcd.iter().map(|program| (etcd::VARIABLE, program)));
    if !options.no_python {
        tests.env("TEST_TORCHRUN", peers::bin()?.join("torchrun"));
        let reader = peers::environment("tensorboard", &["tensorboard==2.*"])?;
        tests.env("TEST_TENSORBOARD", reader.join("python"));
    }
    shell::run(tests.args(["test", "--locked", "--workspace"]).args(each("--exclude")))?;
    mutants::run()?;
    if !options.no_burn {
        shell::run(shell::cargo_for_burn("test", &[]).arg("--release"))?;
    }
    if !options.no_python {
        python::test()?;
    }
    docs::run(&docs::Options::all_pages(options.no_burn, options.no_python))?;
    if server.is_none() && !options.no_s3 {
        eprintln!("SKIPPED: the S3 test. To run it, {}", s3::HOW_TO_GET_IT);
    }
    if etcd.is_none() {
        eprintln!("SKIPPED: the etcd tests. To run them, {}", etcd::HOW_TO_GET_IT);
    }
    Ok(())
}
