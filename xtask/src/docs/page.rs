//! One page of the manual, and what becomes of each of its blocks.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pulldown_cmark::{Event, Options, Parser};

use crate::markdown::{self, Block};

const MARKS: [&str; 6] = ["before", "after", "file", "from", "install", "skip"];

pub(super) struct Page {
    /// Its path in the workspace.
    pub(super) name: String,
    pub(super) text: String,
    pub(super) blocks: Vec<Block>,
}

impl Page {
    pub(super) fn read(root: &Path, name: &str) -> Result<Self> {
        let blocks = markdown::blocks(root, name)?;
        Ok(Self { name: name.into(), text: fs::read_to_string(root.join(name))?, blocks })
    }

    pub(super) fn events(&self) -> impl Iterator<Item = Event<'_>> {
        Parser::new_ext(&self.text, Options::ENABLE_TABLES)
    }

    /// The blocks that are saved, each with its file's name.
    pub(super) fn files(&self) -> impl Iterator<Item = (&str, &Block)> {
        let own = self.blocks.iter().filter(|block| block.mark("install").is_none());
        own.filter_map(|block| Some((block.mark("file")?, block)))
    }

    /// The blocks that are run.
    pub(super) fn steps(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| is_step(block))
    }

    pub(super) fn needs_burn(&self) -> bool {
        self.steps().any(|block| block.text.contains("digits"))
    }

    pub(super) fn needs_python(&self) -> bool {
        let mut used = self.steps().chain(self.files().map(|(_, block)| block));
        used.any(|block| block.language == "python" || block.text.contains(".py"))
    }

    /// A problem for each block that nothing tests.
    pub(super) fn check_marks(&self, root: &Path) -> impl Iterator<Item = String> {
        self.blocks.iter().filter_map(move |block| {
            self.check(block, root).err().map(|cause| format!("{}: {cause:#}", block.place))
        })
    }

    fn check(&self, block: &Block, root: &Path) -> Result<()> {
        if block.mark("install").is_some() {
            ensure!(self.name == "README.md", "check-install runs only the README's blocks");
            return Ok(());
        }
        for mark in &block.marks {
            let (key, value) = mark.split_once('=').unwrap_or_default();
            ensure!(
                MARKS.contains(&key) && !value.is_empty(),
                "{mark} is not KEY=VALUE, with a key of {MARKS:?}"
            );
        }
        if block.language == "json" {
            serde_json::from_str::<serde_json::Value>(&block.text).context("it is not JSON")?;
        }
        if let Some(path) = block.mark("from") {
            let source = fs::read_to_string(root.join(path)).context(path.to_owned())?;
            if let Some(paragraph) = first_not_quoted(&block.text, &source) {
                bail!("{path} does not have these lines:\n{paragraph}");
            }
        } else if let Some(name) = block.mark("file") {
            ensure!(self.steps().any(|step| step.text.contains(name)), "nothing uses {name}");
        } else if block.mark("skip").is_none() {
            ensure!(is_step(block), "nothing runs this block: mark it file=, from= or skip=");
        }
        Ok(())
    }
}

fn is_step(block: &Block) -> bool {
    ["sh", "python"].contains(&&*block.language)
        && ["file", "from", "install", "skip"].iter().all(|key| block.mark(key).is_none())
}

/// The first paragraph of `excerpt` that is not in `source` after the one before, indentation aside.
fn first_not_quoted<'a>(excerpt: &'a str, source: &str) -> Option<&'a str> {
    let source = Vec::from_iter(source.lines().map(str::trim));
    let mut rest = &source[..];
    excerpt.split("\n\n").filter(|paragraph| !paragraph.is_empty()).find(|paragraph| {
        let lines = Vec::from_iter(paragraph.lines().map(str::trim));
        let found = rest.windows(lines.len()).position(|window| window == lines);
        found.inspect(|start| rest = &rest[start + lines.len()..]).is_none()
    })
}

#[cfg(test)]
impl Page {
    pub(super) fn of(root: &Path, name: &str, text: &str) -> Self {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), text).unwrap();
        Self::read(root, name).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_that_nothing_tests_is_a_problem() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("a.rs"), "one\n    two\nthree\nfour\n").unwrap();
        for (fence, text, problem) in [
            ("sh", "true", None),
            ("rust skip=needs-a-GPU", "", None),
            ("rust from=a.rs", "one\ntwo\n\nfour", None),
            ("rust from=a.rs", "one\nthree", Some("does not have")),
            ("rust from=a.rs", "four\n\none", Some("does not have")),
            ("rust", "one", Some("nothing runs")),
            ("rust skip", "one", Some("KEY=VALUE")),
            ("sh skipped=slow", "true", Some("KEY=VALUE")),
            ("toml file=a.toml", "", Some("nothing uses")),
            ("json skip=sample-output", "{", Some("not JSON")),
        ] {
            let page = Page::of(root.path(), "a.md", &format!("```{fence}\n{text}\n```\n"));
            match (page.check_marks(root.path()).next(), problem) {
                (Some(found), Some(expected)) => assert!(found.contains(expected), "{found}"),
                (found, expected) => assert_eq!(found.as_deref(), expected, "{fence}"),
            }
        }
    }
}
