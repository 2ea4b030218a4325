//! Installs the committed `HEAD` as a new user would.
//!
//! # Invariants
//!
//! 1. Every part has a new clone of `HEAD`, so no uncommitted or ignored file can help it.
//! 2. Every part works in an empty folder outside the checkout, which goes before the next begins.
//! 3. Only compiled dependencies are shared with the checkout, through the target directory.

mod outcome;
mod package;
mod readme;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::shell;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The parts to check. By default, all
    parts: Vec<Part>,
    /// Keep each part's temporary folder
    #[arg(long)]
    keep: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// A new Cargo project that depends on Flockstep by git URL trains a Burn model
    Burn,
    /// A wheel trains a PyTorch model in a new virtual environment
    Wheel,
    /// So does `pip install` from a git URL
    Git,
    /// `cargo package` packages and builds every library crate
    Package,
}

impl Part {
    fn name(self) -> &'static str {
        match self {
            Self::Burn => "burn",
            Self::Wheel => "wheel",
            Self::Git => "git",
            Self::Package => "package",
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let root = shell::root();
    let head = shell::output(git(&root).args(["rev-parse", "HEAD"]))?.trim().to_owned();
    let mut report = format!("Checked the committed HEAD, {head}");
    eprintln!("Checking the committed HEAD, {head}");
    if !shell::output(git(&root).args(["status", "--porcelain"]))?.is_empty() {
        eprintln!("The checkout has uncommitted changes, which are NOT checked");
    }

    let parts = if options.parts.is_empty() { Part::value_variants() } else { &options.parts };
    let mut failed = Vec::new();
    for &part in parts {
        let start = Instant::now();
        let line = match check(part, &head, options.keep) {
            Ok(found) => format!("ok in {} s: {found}", start.elapsed().as_secs()),
            Err(error) => {
                failed.push(part.name());
                format!("FAILED: {error:#}")
            }
        };
        report += &format!("\n{:>9}  {line}", part.name());
    }
    println!("{report}");
    ensure!(failed.is_empty(), "these parts failed: {}", failed.join(" "));
    Ok(())
}

/// Checks one part, and says what it found.
fn check(part: Part, head: &str, keep: bool) -> Result<String> {
    let mut scratch = TempDir::with_prefix("flockstep-install-")?;
    ensure!(
        !scratch.path().canonicalize()?.starts_with(shell::root().canonicalize()?),
        "{} is inside the checkout: set TMPDIR to a folder outside it",
        scratch.path().display()
    );
    scratch.disable_cleanup(keep);
    eprintln!("Checking `{}` in {}", part.name(), scratch.path().display());

    let checkout = Checkout::of(head)?;
    match part {
        Part::Package => package::check(&checkout.0, scratch.path()),
        _ => readme::follow(part, &checkout.0, scratch.path()),
    }
}

/// A clone, which is deleted when it is dropped.
struct Checkout(PathBuf);

impl Checkout {
    fn of(commit: &str) -> Result<Self> {
        // Always the same path: Cargo keeps a copy and a build for every git URL that it has seen.
        let path = shell::target_dir().join("check-install/checkout");
        if path.exists() {
            fs::remove_dir_all(&path)
                .with_context(|| format!("cannot delete {}", path.display()))?;
        }
        let checkout = Self(path);
        let clone = ["clone", "--quiet", "--no-checkout", "."];
        shell::run(git(&shell::root()).args(clone).arg(&checkout.0))?;
        shell::run(git(&checkout.0).args(["checkout", "--quiet", "-B", "checked", commit]))?;
        Ok(checkout)
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        // The next check deletes whatever is left.
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn git(folder: &Path) -> Command {
    let mut command = Command::new("git");
    command.current_dir(folder);
    command
}
