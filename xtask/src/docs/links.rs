//! Relative links lead to a file and a heading, and the README leads to every page.

use std::collections::BTreeSet;
use std::path::Path;

use pulldown_cmark::{Event, Tag, TagEnd};

use super::page::Page;

pub(super) fn check(root: &Path, pages: &[Page]) -> Vec<String> {
    let locate = |page: &Page| root.join(&page.name).canonicalize().ok();
    let (mut problems, mut listed) = (Vec::new(), BTreeSet::from(["README.md"]));
    for page in pages {
        for link in links(page).filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let own = root.join(&page.name);
            let path = if file.is_empty() { own } else { own.with_file_name(file) };
            let Ok(path) = path.canonicalize() else {
                problems.push(format!("{}: the link {link} leads to no file", page.name));
                continue;
            };
            let target = pages.iter().find(|page| locate(page).as_ref() == Some(&path));
            if !anchor.is_empty() && !target.is_some_and(|page| anchors(page).contains(anchor)) {
                problems.push(format!("{}: the link {link} leads to no heading", page.name));
            }
            listed.extend(target.filter(|_| page.name == "README.md").map(|page| &*page.name));
        }
    }
    let unlisted = pages.iter().map(|page| &*page.name).filter(|name| !listed.contains(name));
    let unlisted = unlisted.filter(|name| name.starts_with("docs/"));
    problems.extend(unlisted.map(|name| format!("README.md: no link leads to {name}")));
    problems
}

fn links(page: &Page) -> impl Iterator<Item = String> {
    page.events().filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some(dest_url.into_string())
        }
        _ => None,
    })
}

/// The anchors that GitHub makes of the page's headings.
fn anchors(page: &Page) -> BTreeSet<String> {
    let (mut anchors, mut words) = (BTreeSet::new(), String::new());
    for event in page.events() {
        match event {
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::Text(text) | Event::Code(text) => words.push_str(&text),
            Event::End(TagEnd::Heading(_)) => {
                let mut anchor = words.to_lowercase().replace(' ', "-");
                anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                anchors.insert(anchor);
            }
            _ => {}
        }
    }
    anchors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_links_and_unlisted_pages_are_named() {
        let root = tempfile::tempdir().unwrap();
        let pages = [
            ("README.md", "[a](docs/a.md#rounds-local) [b](docs/a.md#gone) ![c](c.png)"),
            ("docs/a.md", "# Rounds: `local`\n[a](#rounds-local) [b](b.md) [c](https://c.test)"),
            ("docs/b.md", "[a](../README.md)"),
        ];
        let pages = pages.map(|(name, text)| Page::of(root.path(), name, text));
        let expected = [
            "README.md: the link docs/a.md#gone leads to no heading",
            "README.md: the link c.png leads to no file",
            "README.md: no link leads to docs/b.md",
        ];
        assert_eq!(check(root.path(), &pages), expected);
    }
}
