//! One measured figure, and how figures are printed.

use std::io::Write;

use anyhow::Result;

/// What the ratio of our figure to the peer's should be.
#[derive(Debug, Clone, Copy)]
pub(super) enum Bar {
    AtMost(f64),
    AtLeast(f64),
    /// The row is only for information.
    None,
}

/// Which figure wins.
#[derive(Debug, Clone, Copy)]
pub(super) enum Better {
    Lower,
    Higher,
}

#[derive(Debug)]
pub(super) struct Row {
    name: String,
    ours: f64,
    peer: f64,
    unit: &'static str,
    bar: Bar,
    /// The ratio in each round, in ascending order.
    rounds: Vec<f64>,
    /// Set if the peer is something to use in Flockstep's place, and not a limit or an ideal.
    rival: Option<Better>,
}

pub(super) const HEADINGS: [&str; 7] =
    ["Measurement", "Ours", "Peer", "Ratio", "Spread (rounds)", "Bar", "Result"];

impl Row {
    /// A row whose ratio is `ours / peer`.
    pub(super) fn new(
        name: impl Into<String>,
        ours: f64,
        peer: f64,
        unit: &'static str,
        bar: Bar,
    ) -> Self {
        Self { name: name.into(), ours, peer, unit, bar, rounds: Vec::new(), rival: None }
    }

    /// A row of the medians of `rounds`, each of which has our figure and the peer's.
    pub(super) fn of_rounds(
        name: impl Into<String>,
        rounds: impl IntoIterator<Item = (f64, f64)>,
        unit: &'static str,
        bar: Bar,
    ) -> Self {
        let rounds = Vec::from_iter(rounds);
        let (ours, peer): (Vec<_>, Vec<_>) = rounds.iter().copied().unzip();
        Self::new(name, super::median(ours), super::median(peer), unit, bar).with_spread(rounds)
    }

    /// A row of the one of `rounds` whose ratio is the median. This suits rounds that differ from
    /// each other by more than their two sides do.
    pub(super) fn of_middle_round(
        name: impl Into<String>,
        mut rounds: Vec<(f64, f64)>,
        unit: &'static str,
        bar: Bar,
    ) -> Self {
        rounds.sort_by(|one, other| (one.0 / one.1).total_cmp(&(other.0 / other.1)));
        let (ours, peer) = rounds.get(rounds.len() / 2).copied().unwrap_or((f64::NAN, f64::NAN));
        Self::new(name, ours, peer, unit, bar).with_spread(rounds)
    }

    pub(super) fn with_spread(mut self, rounds: impl IntoIterator<Item = (f64, f64)>) -> Self {
        self.rounds = rounds.into_iter().map(|(ours, peer)| ours / peer).collect();
        self.rounds.sort_by(f64::total_cmp);
        self
    }

    /// Marks the peer as one that Flockstep can lose to.
    pub(super) fn against_rival(self, better: Better) -> Self {
        Self { rival: Some(better), ..self }
    }

    /// The bar as text, and whether the ratio meets it.
    fn verdict(&self) -> Option<(String, bool)> {
        let ratio = self.ours / self.peer;
        match self.bar {
            Bar::AtMost(bar) => Some((format!("<= {}", figure(bar)), ratio <= bar)),
            Bar::AtLeast(bar) => Some((format!(">= {}", figure(bar)), ratio >= bar)),
            Bar::None => None,
        }
    }

    fn lost(&self) -> Option<bool> {
        self.rival.map(|better| match better {
            Better::Lower => self.ours > self.peer,
            Better::Higher => self.ours < self.peer,
        })
    }

    fn spread(&self) -> Option<[f64; 2]> {
        let [least, .., most] = self.rounds[..] else { return None };
        Some([least, most])
    }

    /// The Markdown under [`HEADINGS`].
    pub(super) fn cells(&self) -> [String; 7] {
        let (bar, met) = self.verdict().unzip();
        let result = match (self.lost(), met) {
            (Some(true), Some(false)) => "**Lost, bar missed**",
            (Some(true), Some(true)) => "**Lost**, bar met",
            (Some(true), None) => "**Lost**",
            (_, Some(false)) => "**Bar missed**",
            (_, Some(true)) => "Bar met",
            (_, None) => "",
        };
        let spread = self.spread().map_or("One run".into(), |[least, most]| {
            format!("{} to {} ({})", figure(least), figure(most), self.rounds.len())
        });
        let [ours, peer] = [self.ours, self.peer].map(|it| format!("{} {}", figure(it), self.unit));
        let ratio = figure(self.ours / self.peer);
        [self.name.clone(), ours, peer, ratio, spread, bar.unwrap_or_default(), result.into()]
    }
}

/// Prints `rows` as a Markdown table.
pub(super) fn print_table(rows: &[Row]) -> Result<()> {
    let headings = HEADINGS.map(String::from);
    let lines = Vec::from_iter([headings].into_iter().chain(rows.iter().map(Row::cells)));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let mut out = std::io::stdout().lock();
    writeln!(out)?;
    for (number, line) in lines.iter().enumerate() {
        let cells = line.iter().enumerate().map(|(at, cell)| format!("{cell:0$}", width(at)));
        writeln!(out, "| {} |", Vec::from_iter(cells).join(" | "))?;
        if number == 0 {
            let rules = (0..line.len()).map(|at| "-".repeat(width(at) + 2));
            writeln!(out, "|{}|", Vec::from_iter(rules).join("|"))?;
        }
    }
    Ok(())
}

/// Prints one object for each of `rows`.
pub(super) fn print_json(rows: &[Row]) -> Result<()> {
    for row @ Row { name, ours, peer, unit, .. } in rows {
        let (bar, met) = row.verdict().unzip();
        let object = serde_json::json!({
            "name": name, "ours": ours, "peer": peer, "unit": unit, "ratio": ours / peer,
            "bar": bar, "met": met, "spread": row.spread(), "lost": row.lost(),
        });
        writeln!(std::io::stdout(), "{object}")?;
    }
    Ok(())
}

/// `value` to three significant digits, or as a whole number if it has more.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.*}", if value == 0.0 { 0 } else { decimals })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_shows_its_medians_its_spread_and_what_it_lost() {
        let rounds = [(3.0, 2.0), (5.0, 2.5), (2.0, 4.0)];
        let row = |bar| Row::of_rounds("a", rounds, "ms", bar);
        let cells = row(Bar::AtMost(1.25)).against_rival(Better::Lower).cells();
        assert_eq!(cells[1..6], ["3.00 ms", "2.50 ms", "1.20", "0.500 to 2.00 (3)", "<= 1.25"]);
        assert_eq!(cells[6], "**Lost**, bar met");
        assert_eq!(
            row(Bar::AtLeast(2.0)).against_rival(Better::Higher).cells()[6],
            "**Bar missed**"
        );
        assert_eq!(row(Bar::None).cells()[6], "");
        assert_eq!(Row::of_middle_round("a", rounds.into(), "ms", Bar::None).cells()[3], "1.50");
    }
}
