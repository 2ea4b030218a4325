//! The page of one or more runs on disk, as one file.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use flockstep_core::Port;

use crate::Source;
use crate::journal::{Follower, Line, Skipped};
use crate::metrics::Usage;
use crate::page::{Data, HTML, SCRIPT, STYLE};
use crate::source::Inventory;
use crate::view::View;

/// A report is made without a store that takes longer.
const STORE_WITHIN: Duration = Duration::from_secs(20);

/// The dashboard of runs as they are on disk, as one HTML file that needs nothing else. Several
/// runs are drawn in the same charts.
///
/// Lines of a journal that are not events are left out, with one warning. With no event, it fails.
pub fn report(sources: &[Source], warnings: &Port<String>) -> io::Result<String> {
    let data = |source: &Source| {
        let view = read(source, warnings).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", source.journal.display()))
        })?;
        let (usage, inventory) = (Usage::read(&source.usage), inventory(source)?);
        Ok(serde_json::to_string(&Data::new(&source.name, &view, &inventory, usage, None))?)
    };
    let runs = sources.iter().map(data).collect::<io::Result<Vec<_>>>()?;
    // With no `<`, no text can end the element that holds it.
    let runs = runs.join(",").replace('<', r"\u003c");

    let style = format!("<style>\n{STYLE}</style>");
    Ok(HTML
        .replace(r#"<link rel="stylesheet" href="style.css">"#, &style)
        .replace(r#" src="app.js">"#, &format!(">\n{SCRIPT}"))
        .replacen(r#"id="data">"#, &format!(r#"id="data">[{runs}]"#), 1))
}

fn inventory(source: &Source) -> io::Result<Inventory> {
    let (holdings, (answer, answered)) = (Arc::clone(&source.holdings), mpsc::channel());
    // The journal has been read by now, whichever clock wrote it.
    let take = move || drop(answer.send(Inventory::take(&*holdings, f64::INFINITY)));
    thread::Builder::new().spawn(take)?;
    Ok(answered.recv_timeout(STORE_WITHIN).unwrap_or_else(|_| Inventory::missing()))
}

fn read(source: &Source, warnings: &Port<String>) -> io::Result<View> {
    // To open a pipe would wait for ever.
    if !source.journal.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (mut follower, mut view) = (Follower::new(source.journal.clone()), View::default());
    let mut events = 0;
    let mut apply = |lines: Vec<Line>| {
        events += lines.len();
        lines.iter().for_each(|line| drop(view.apply(line, source.describe)));
    };
    while let Some(lines) = follower.next()? {
        apply(lines);
    }
    apply(follower.rest()?);
    if events == 0 {
        let why = "it has no event: each is a JSON object on a line of its own, in UTF-8";
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    if let Some(Skipped { count, first }) = follower.skipped {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        warnings.send(format!(
            "the report leaves out line {first}{more} of {}: damaged, or from a newer release",
            source.journal.display()
        ));
    }
    Ok(view)
}
