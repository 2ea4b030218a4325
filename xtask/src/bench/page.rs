//! The parts of `docs/benchmarks.md` that the benchmarks write: the table, and each case's method
//! and hardware. Every line there starts with its case, so one case is replaced at a time, and a
//! case that this machine cannot measure keeps the figures and the hardware that it had.

use std::fs;

use anyhow::{Context, Result};

use super::row::{HEADINGS, Row};
use crate::shell;

pub(super) const PATH: &str = "docs/benchmarks.md";
const METHOD_HEADINGS: [&str; 2] = ["Measured on", "Method"];

/// Puts `rows` in the place of those that `case` had. `order` lists all the cases.
pub(super) fn write(case: &str, order: &[String], method: &str, rows: &[Row]) -> Result<()> {
    let path = shell::root().join(PATH);
    let page = fs::read_to_string(&path).with_context(|| format!("cannot read {PATH}"))?;
    let figures = Vec::from_iter(rows.iter().map(|row| row.cells().join(" | ")));
    let page = Table { name: "figures", headings: &HEADINGS, order }.put(&page, case, &figures)?;
    let method = [format!("{} | {method}", hardware()?)];
    let page =
        Table { name: "methods", headings: &METHOD_HEADINGS, order }.put(&page, case, &method)?;
    Ok(fs::write(path, page)?)
}

/// What stands between `<!-- NAME -->` and `<!-- /NAME -->`.
struct Table<'a> {
    name: &'a str,
    headings: &'a [&'a str],
    order: &'a [String],
}

impl Table<'_> {
    fn put(&self, page: &str, case: &str, rows: &[String]) -> Result<String> {
        let [open, close] = ["", "/"].map(|slash| format!("<!-- {slash}{} -->\n", self.name));
        let lacks = |mark: &str| format!("{PATH} has lost its line {}", mark.trim());
        let (before, rest) = page.split_once(&open).with_context(|| lacks(&open))?;
        let (old, after) = rest.split_once(&close).with_context(|| lacks(&close))?;

        let rule = "---|".repeat(self.headings.len() + 1);
        let mut lines =
            vec![format!("| Case | {} |", self.headings.join(" | ")), format!("|{rule}")];
        for each in self.order {
            let start = format!("| `{each}` |");
            if each == case {
                lines.extend(rows.iter().map(|row| format!("{start} {row} |")));
            } else {
                lines.extend(old.lines().filter(|line| line.starts_with(&start)).map(String::from));
            }
        }
        Ok(format!("{before}{open}\n{}\n\n{close}{after}", lines.join("\n")))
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

    #[test]
    fn a_case_replaces_its_own_rows_and_nothing_else() {
        let order = ["a", "b"].map(String::from);
        let table = Table { name: "t", headings: &["X"], order: &order };
        let mut page = "before\n<!-- t -->\n<!-- /t -->\nafter\n".to_owned();
        for (case, rows) in [("b", vec!["1"]), ("a", vec!["2", "3"]), ("a", vec!["4"])] {
            page = table
                .put(&page, case, &Vec::from_iter(rows.into_iter().map(String::from)))
                .unwrap();
        }
        let table_lines = "| Case | X |\n|---|---|\n| `a` | 4 |\n| `b` | 1 |";
        assert_eq!(page, format!("before\n<!-- t -->\n\n{table_lines}\n\n<!-- /t -->\nafter\n"));
        assert!(table.put("before", "a", &[]).unwrap_err().to_string().contains("<!-- t -->"));
    }
}
