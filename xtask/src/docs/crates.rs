//! The architecture page against the code: its crates use what it says, and its files exist.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Result;

const PAGE: &str = "docs/internals/architecture.md";

/// What the page has wrong.
pub(super) fn check(root: &Path) -> Result<Vec<String>> {
    let page = fs::read_to_string(root.join(PAGE))?;
    let (listed, mut problems) = (uses_by_crate(&page), Vec::new());
    for entry in fs::read_dir(root.join("crates"))? {
        let folder = entry?;
        let name = folder.file_name().display().to_string();
        let manifest: toml::Table =
            fs::read_to_string(folder.path().join("Cargo.toml"))?.parse()?;
        let all =
            manifest.get("dependencies").and_then(toml::Value::as_table).into_iter().flatten();
        let ours = BTreeSet::from_iter(all.filter_map(|(name, _)| name.strip_prefix("flockstep-")));
        if listed.get(name.as_str()) != Some(&ours) {
            problems
                .push(format!("{PAGE}: the table of crates should say that {name} uses {ours:?}"));
        }
    }

    for name in [PAGE, "CONTRIBUTING.md"] {
        let text = fs::read_to_string(root.join(name))?;
        let quoted = text.split('`').filter(|it| it.starts_with("flockstep") && it.contains('/'));
        let missing = quoted
            .chain(listed.keys().copied())
            .filter(|it| !root.join("crates").join(it).exists());
        problems.extend(missing.map(|path| format!("{name}: there is no crates/{path}")));
    }
    Ok(problems)
}

fn uses_by_crate(page: &str) -> BTreeMap<&str, BTreeSet<&str>> {
    let rows = page.lines().filter(|line| line.starts_with("| `flockstep")).filter_map(|line| {
        let uses = line.rsplit('|').nth(1)?.split([',', ' ']).filter(|name| !name.is_empty());
        Some((line.split('`').nth(1)?, uses.collect()))
    });
    rows.collect()
}
