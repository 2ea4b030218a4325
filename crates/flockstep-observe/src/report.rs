//! The page of a run on disk, as one file.

use std::io;

use flockstep_core::Port;

use crate::Source;
use crate::journal::{Follower, Line, Skipped};
use crate::metrics::Usage;
use crate::page::{Data, HTML, SCRIPTS, STYLE};
use crate::view::View;

/// The dashboard of the run as it is on disk, as one HTML file that needs nothing else.
///
/// Lines of the journal that are not events are left out, with one warning. With no event, it fails.
pub fn report(source: &Source, warnings: &Port<String>) -> io::Result<String> {
    let (view, usage) = (read(source, warnings)?, Usage::read(&source.usage));
    let data = Data { name: &source.name, view: &view, usage, now: None, status: None };
    // With no `<`, no text can end the element that holds it.
    let data = serde_json::to_string(&data)?.replace('<', r"\u003c");

    let style = format!("<style>\n{STYLE}</style>");
    let mut html = HTML.replace(r#"<link rel="stylesheet" href="style.css">"#, &style);
    for (name, script) in SCRIPTS {
        html = html.replace(&format!(r#" src="{name}">"#), &format!(">\n{script}"));
    }
    Ok(html.replacen(r#"id="data">"#, &format!(r#"id="data">{data}"#), 1))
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
