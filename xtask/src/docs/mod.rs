//! The test of the manual: its commands and code are run, and its flags and links must exist.
//!
//! Invariant: a fenced block is run, or has a [mark](crate::markdown) that says why not.
//!
//! | Mark | The block |
//! |---|---|
//! | None | Is run, if it is `sh` or `python`. A page's blocks share a shell and a folder |
//! | `before=NAME`, `after=NAME` | Is run with that function of `stage.sh`, which prepares or judges it |
//! | `file=NAME` | Is saved under that name, for a later block to use |
//! | `from=PATH` | Quotes a file that a test runs |
//! | `install=PARTS` | Is run by `cargo xtask check-install` |
//! | `skip=REASON` | Cannot be run. Its flags are checked all the same |

mod commands;
mod crates;
mod links;
mod page;
mod stage;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use commands::Commands;
use page::Page;
use stage::Stage;

use crate::shell;

#[derive(clap::Args, Default)]
pub(crate) struct Options {
    /// Run the blocks of only these pages, such as docs/start.md
    pages: Vec<String>,
    /// Do not run the pages that need Burn
    #[arg(long)]
    no_burn: bool,
    /// Do not run the pages that need Python
    #[arg(long)]
    no_python: bool,
    /// Take the programs from this folder, and build nothing
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let root = shell::root();
    let pages = read_pages(&root)?;
    for name in &options.pages {
        ensure!(pages.iter().any(|page| page.name == *name), "the manual has no page {name}");
    }
    let wanted = |page: &&Page| options.pages.is_empty() || options.pages.contains(&page.name);
    let (left_out, played): (Vec<_>, Vec<_>) = pages.iter().filter(wanted).partition(|page| {
        (options.no_burn && page.needs_burn()) || (options.no_python && page.needs_python())
    });
    let stage = Stage::new(options.programs.as_deref(), &pages, &played)?;

    let commands = Commands::ask(&stage.programs())?;
    let mut problems = links::check(&root, &pages);
    problems.extend(crates::check(&root)?);
    for page in &pages {
        problems.extend(page.check_marks(&root));
        problems.extend(commands.check(page));
    }
    problems.extend(stage.play(&played));

    for page in left_out {
        eprintln!("SKIPPED: running the blocks of {}", page.name);
    }
    ensure!(problems.is_empty(), "the manual is wrong:\n{}", problems.join("\n"));
    Ok(())
}

fn read_pages(root: &Path) -> Result<Vec<Page>> {
    let mut names = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "deploy/README.md"]
        .map(String::from)
        .to_vec();
    for folder in ["docs", "docs/reference", "docs/internals"] {
        for entry in fs::read_dir(root.join(folder))? {
            names.push(format!("{folder}/{}", entry?.file_name().display()));
        }
    }
    names.retain(|name| name.ends_with(".md"));
    names.sort();
    names.iter().map(|name| Page::read(root, name)).collect()
}
