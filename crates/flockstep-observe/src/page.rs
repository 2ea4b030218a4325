//! The page, and the data that it draws.
//!
//! Invariant: what a run says reaches the page only as JSON, and the script sets it only as text.

use std::time::Duration;

use flockstep_core::message::admin::Status;
use serde::Serialize;

use crate::metrics::Usage;
use crate::source::Inventory;
use crate::view::{Checkpoint, Note, View};

pub(crate) const HTML: &str = include_str!("../assets/index.html");
pub(crate) const STYLE: &str = include_str!("../assets/style.css");
/// Each file uses only those before it.
pub(crate) const SCRIPT: &str = concat!(
    include_str!("../assets/format.js"),
    include_str!("../assets/dom.js"),
    include_str!("../assets/axis.js"),
    include_str!("../assets/chart.js"),
    include_str!("../assets/checkpoints.js"),
    include_str!("../assets/curves.js"),
    include_str!("../assets/workers.js"),
    include_str!("../assets/lists.js"),
    include_str!("../assets/health.js"),
    include_str!("../assets/draw.js"),
    include_str!("../assets/live.js"),
);

/// A worker that is not heard for this long is shown as silent.
const SILENT_AFTER: Duration = Duration::from_secs(5);

/// One run, as the script gets it.
#[derive(Serialize)]
pub(crate) struct Data<'a> {
    name: &'a str,
    #[serde(flatten)]
    view: &'a View,
    checkpoints: Vec<Checkpoint>,
    /// Why the store does not say which of them still exist.
    store_error: Option<&'a String>,
    patches: Vec<&'a Note>,
    usage: Usage,
    live: Option<Live>,
}

/// What a dashboard knows, and a report does not.
#[derive(Serialize)]
pub(crate) struct Live {
    /// By the scheduler's clock.
    pub now: f64,
    pub status: Option<PublicStatus>,
    /// Whether the launch is over, and this dashboard about to close.
    pub is_last: bool,
}

impl<'a> Data<'a> {
    pub(crate) fn new(
        name: &'a str,
        view: &'a View,
        inventory: &'a Inventory,
        usage: Usage,
        live: Option<Live>,
    ) -> Self {
        let (checkpoints, patches) = (view.checkpoints(inventory), view.patches(inventory));
        let store_error = inventory.checkpoints.as_ref().err();
        Self { name, view, checkpoints, store_error, patches, usage, live }
    }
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
