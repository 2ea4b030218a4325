//! The parts of `docs/reference/benchmarks.md` that the benchmarks write: the table, and each case's method
//! and hardware. Every line there starts with its case, so one case is replaced at a time, and a
//! case that this machine cannot measure keeps the figures and the hardware that it had. So does
//! each row of `gpu`, which names its own device.

use std::fs;

use anyhow::{Context, Result};

use super::row::{HEADINGS, Row};
use crate::shell;

pub(super) const PATH: &str = "docs/reference/benchmarks.md";
const METHOD_HEADINGS: [&str; 2] = ["Measured on", "Method"];

/// Fails if there is no place for figures, which should be known before they are measured.
pub(super) fn check() -> Result<()> {
    let page = read()?;
    ["figures", "methods"].into_iter().try_for_each(|name| split(&page, name).map(drop))
}

fn read() -> Result<String> {
    fs::read_to_string(shell::root().join(PATH)).with_context(|| format!("cannot read {PATH}"))
}

/// `page` up to `<!-- NAME -->`, what follows that, and the rest from `<!-- /NAME -->`.
fn split<'a>(page: &'a str, name: &str) -> Result<[&'a str; 3]> {
    let [open, close] = ["", "/"].map(|slash| format!("<!-- {slash}{name} -->"));
    let lacks = |mark| format!("{PATH} has lost its line {mark}");
    let (before, rest) = page.split_at(page.find(&open).context(lacks(&open))? + open.len());
    let (inside, after) = rest.split_at(rest.find(&close).context(lacks(&close))?);
    Ok([before, inside, after])
}

/// Puts `rows` in the place of those that `case` had, or `by_row` only of those with their names.
/// `order` lists all the cases.
pub(super) fn write(
    case: &str,
    order: &[String],
    method: &str,
    rows: &[Row],
    by_row: bool,
) -> Result<()> {
    let figures = Vec::from_iter(rows.iter().map(|row| row.cells().join(" | ")));
    let table = Table { name: "figures", headings: &HEADINGS, order, by_row };
    let page = table.put(&read()?, case, &figures)?;
    let table = Table { name: "methods", headings: &METHOD_HEADINGS, order, by_row: false };
    let page = table.put(&page, case, &[format!("{} | {method}", hardware()?)])?;
    Ok(fs::write(shell::root().join(PATH), page)?)
}

struct Table<'a> {
    name: &'a str,
    headings: &'a [&'a str],
    order: &'a [String],
    /// Whether the case keeps those of its rows that have no successor of the same name.
    by_row: bool,
}

impl Table<'_> {
    fn put(&self, page: &str, case: &str, rows: &[String]) -> Result<String> {
        let [before, old, after] = split(page, self.name)?;
        let headings = format!("| Case | {} |", self.headings.join(" | "));
        let mut lines = vec![headings, format!("|{}", "---|".repeat(self.headings.len() + 1))];
        let succeeded =
            |old: &str| rows.iter().any(|new| new.split(" |").next() == old.split(" |").next());
        for each in self.order {
            let start = format!("| `{each}` | ");
            let had = old.lines().filter_map(|line| line.strip_prefix(&start));
            let kept = had.filter(|row| each != case || (self.by_row && !succeeded(row)));
            lines.extend(kept.map(|row| format!("{start}{row}")));
            lines.extend(rows.iter().filter(|_| each == case).map(|row| format!("{start}{row} |")));
        }
        Ok(format!("{before}\n\n{}\n\n{after}", lines.join("\n")))
    }
}

fn hardware() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let kind = if cpus.contains(" hypervisor") { "virtual cores" } else { "cores" };
    Ok(format!("{} {kind} of {model}", std::thread::available_parallelism()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(by_row: bool, writes: &[(&str, &[&str])]) -> String {
        let order = ["a", "b"].map(String::from);
        let table = Table { name: "t", headings: &["X", "Y"], order: &order, by_row };
        writes.iter().fold("before\n<!-- t -->\n<!-- /t -->\nafter".into(), |page, (case, rows)| {
            table.put(&page, case, &Vec::from_iter(rows.iter().map(|&row| row.into()))).unwrap()
        })
    }

    #[test]
    fn a_case_replaces_its_own_rows_and_nothing_else() {
        let writes = [("b", &["p | 1"][..]), ("a", &["p | 2", "q | 3"]), ("a", &["p | 4"])];
        let table = "| Case | X | Y |\n|---|---|---|\n| `a` | p | 4 |\n| `b` | p | 1 |";
        assert_eq!(
            after(false, &writes),
            format!("before\n<!-- t -->\n\n{table}\n\n<!-- /t -->\nafter")
        );
        assert!(after(true, &writes).contains("-|\n| `a` | q | 3 |\n| `a` | p | 4 |\n| `b`"));
    }

    #[test]
    fn the_page_has_a_place_for_the_figures() {
        check().unwrap();
        assert!(split("<!-- t -->", "t").unwrap_err().to_string().contains("<!-- /t -->"));
    }
}
