//! The code blocks of a Markdown page, for the checks that run them.
//!
//! A block is marked by the words after its language, which readers of the page do not see:
//! ` ```rust install=burn file=src/main.rs `. A mark is `KEY` or `KEY=VALUE`, with no spaces.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

/// One fenced code block.
pub(crate) struct Block {
    /// `PAGE:LINE` of the opening fence, for messages.
    pub(crate) place: String,
    /// The first word after the fence, or nothing.
    pub(crate) language: String,
    pub(crate) marks: Vec<String>,
    pub(crate) text: String,
}

impl Block {
    /// The value of the mark `key`, which is empty if the mark has none.
    pub(crate) fn mark(&self, key: &str) -> Option<&str> {
        self.marks.iter().find_map(|mark| {
            let (name, value) = mark.split_once('=').unwrap_or((mark, ""));
            (name == key).then_some(value)
        })
    }
}

/// The fenced blocks of `page`, a path under `root`, in order.
pub(crate) fn blocks(root: &Path, page: &str) -> Result<Vec<Block>> {
    let text =
        fs::read_to_string(root.join(page)).with_context(|| format!("cannot read {page}"))?;
    Ok(parse(page, &text))
}

fn parse(page: &str, text: &str) -> Vec<Block> {
    let (mut blocks, mut open) = (Vec::new(), None);
    for (event, range) in Parser::new(text).into_offset_iter() {
        match event {
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                let mut words = info.split_whitespace().map(str::to_owned);
                let line = text[..range.start].matches('\n').count() + 1;
                open = Some(Block {
                    place: format!("{page}:{line}"),
                    language: words.next().unwrap_or_default(),
                    marks: words.collect(),
                    text: String::new(),
                });
            }
            Event::Text(part) => {
                if let Some(block) = &mut open {
                    block.text.push_str(&part);
                }
            }
            Event::End(TagEnd::CodeBlock) => blocks.extend(open.take()),
            _ => {}
        }
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_block_has_its_place_marks_and_text() {
        let page =
            "# Title\n\n```sh a=b=c bare\none\n\ntwo\n```\n\n- item\n\n  ```\n  three\n  ```\n";
        let [first, second] = &parse("page.md", page)[..] else { panic!("not two blocks") };
        assert_eq!((&*first.place, &*first.language), ("page.md:3", "sh"));
        assert_eq!(first.text, "one\n\ntwo\n");
        assert_eq!(["a", "bare", "b"].map(|key| first.mark(key)), [Some("b=c"), Some(""), None]);
        assert_eq!((&*second.place, &*second.language), ("page.md:11", ""));
        assert_eq!(second.text, "three\n");
    }
}
