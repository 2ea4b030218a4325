//! The page, and the data that it draws.
//!
//! Invariant: what a run says reaches the page only as JSON, and the script sets it only as text.

use std::time::Duration;

use flockstep_core::message::admin::Status;
use serde::Serialize;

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

/// A worker that is not heard for this long is shown as silent.
const SILENT_AFTER: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub(crate) struct Data<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub view: &'a View,
    pub usage: Usage,
    /// The time by the scheduler's clock, and what it says. A report has neither.
    pub now: Option<f64>,
    pub status: Option<PublicStatus>,
}

/// All that a viewer is told of the scheduler's [`Status`], which also has addresses and paths.
#[derive(Serialize)]
pub(crate) struct PublicStatus {
    state: String,
    silent: Vec<u32>,
}

impl From<Status> for PublicStatus {
    fn from(status: Status) -> Self {
        let silent = status.workers.iter().filter(|member| member.last_seen >= SILENT_AFTER);
        Self { silent: silent.map(|member| member.peer.id.0).collect(), state: status.state }
    }
}
