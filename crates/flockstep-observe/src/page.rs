//! The page, and the data that it draws.
//!
//! Invariant: what a run says reaches the page only as JSON, and the script sets it only as text.

use std::{fs, io};

use flockstep_core::message::admin::Status;
use serde::Serialize;

use crate::Source;
use crate::journal::Follower;
use crate::metrics::Usage;
use crate::view::View;

pub(crate) const HTML: &str = include_str!("../assets/index.html");
pub(crate) const STYLE: &str = include_str!("../assets/style.css");
/// In the order in which the page loads them.
pub(crate) const SCRIPTS: [(&str, &str); 3] = [
    ("format.js", include_str!("../assets/format.js")),
    ("chart.js", include_str!("../assets/chart.js")),
    ("app.js", include_str!("../assets/app.js")),
];

#[derive(Serialize)]
pub(crate) struct Data<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub view: &'a View,
    pub usage: Usage,
    /// The time by the scheduler's clock, and what it says. A report has neither.
    pub now: Option<f64>,
    pub status: Option<Status>,
}

/// The dashboard of the run as it is on disk, as one HTML file that needs nothing else.
pub fn report(source: &Source) -> io::Result<String> {
    let (mut follower, mut view) = (Follower::new(source.journal.clone()), View::default());
    while let Some(lines) = follower.next()? {
        for line in &lines {
            view.apply(line, (source.describe)(&line.event, view.is_training()));
        }
    }
    let usage = fs::read(&source.usage).ok().and_then(|text| serde_json::from_slice(&text).ok());
    let usage = usage.unwrap_or_default();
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
