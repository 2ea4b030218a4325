//! Follows the README: its blocks for one part run unchanged, in order, in one shell.
//!
//! | Mark | The block |
//! |---|---|
//! | `install=PART,...` | Belongs to these parts |
//! | `file=PATH` | Is saved there |
//! | `in-checkout` | Runs in the checkout, and not in the empty folder |

use std::path::Path;
use std::process::Stdio;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::{Part, outcome};
use crate::markdown::{self, Block};
use crate::shell;

const PAGE: &str = "README.md";
/// The binary brings a copy of the Python package, so training does not show that it is installed.
const IMPORT: &str = "python -I -c 'import flockstep.data; flockstep.Workload'\n";

pub(super) fn follow(part: Part, checkout: &Path, scratch: &Path) -> Result<String> {
    let mut script = script(part, &markdown::blocks(checkout, PAGE)?)?;
    let (steps, run_dir) = promised(&script)?;
    if matches!(part, Part::Wheel | Part::Git) {
        script += IMPORT;
    }
    let [empty, temporary, run] = ["empty", "tmp", "run"].map(|name| scratch.join(name));
    script += &format!("mv {run_dir} \"$2\"\n");
    fs::create_dir(&empty)?;
    fs::create_dir(&temporary)?;
    let file = scratch.join("readme.sh");
    fs::write(&file, script)?;

    let mut bash = shell::command("bash");
    bash.args(["-evo", "pipefail"]).arg(file).arg(checkout).arg(&run);
    bash.current_dir(empty).stdin(Stdio::null()).env("TMPDIR", temporary);
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("FLOCKSTEP_") || name == "PYTHONPATH")
        {
            bash.env_remove(name);
        }
    }
    // The wrapper does nothing, but Cargo names a workspace's own artifacts after it. The clone's
    // would otherwise replace the checkout's, and pass for fresh there.
    bash.env("CARGO_TARGET_DIR", shell::target_dir()).env("RUSTC_WORKSPACE_WRAPPER", "env");
    let status = bash.status().context("cannot start bash")?;
    ensure!(status.success(), "the last command shown of {PAGE} ended with {status}");
    outcome::check(&run, steps)
}

/// A Bash script whose first argument is the checkout.
fn script(part: Part, blocks: &[Block]) -> Result<String> {
    let mut script = String::new();
    for block in blocks {
        let Block { place, text, .. } = block;
        let parts = block.mark("install").into_iter().flat_map(|parts| parts.split(','));
        let mut wanted = false;
        for name in parts {
            let known = <Part as clap::ValueEnum>::from_str(name, false).is_ok();
            ensure!(known, "{place}: there is no part `{name}`");
            wanted |= name == part.name();
        }
        if !wanted {
            continue;
        }
        script += &format!("# {place}\n");
        if let Some(path) = block.mark("file") {
            script += &format!("cat > {path} <<'END_OF_BLOCK'\n{text}END_OF_BLOCK\n");
            continue;
        }
        ensure!(block.language == "sh", "{place}: a block that is not `sh` needs `file=PATH`");
        match block.mark("in-checkout") {
            Some(_) => script += &format!("pushd \"$1\" >/dev/null\n{text}popd >/dev/null\n"),
            None => script += text,
        }
    }
    Ok(script)
}

/// The steps that `script` asks for, and its run directory.
fn promised(script: &str) -> Result<(u64, String)> {
    let value = |flag| {
        let value = script.split_whitespace().skip_while(|&word| word != flag).nth(1);
        value.with_context(|| format!("{PAGE} has no command with {flag} for this part"))
    };
    Ok((value("--steps")?.parse().context("--steps is no number")?, value("--run-dir")?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_readme_has_each_way_to_install_and_no_other_in_its_part() {
        let blocks = markdown::blocks(&shell::root(), PAGE).unwrap();
        let ways = [(Part::Burn, "cargo add --git"), (Part::Wheel, ".whl"), (Part::Git, "git+")];
        for (part, own) in ways {
            let script = script(part, &blocks).unwrap();
            promised(&script).unwrap();
            for (_, way) in ways {
                assert_eq!(script.contains(way), way == own, "{way} in {script}");
            }
        }
    }
}
