//! The browser tabs that show a run, and the port that they ask on.
//!
//! A tab outlives the process that it talks to, so both are kept in a file. The run's next
//! dashboard takes the same port, and knows whom to tell if the run has ended. To lose the file
//! costs only that, so its errors are ignored.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

/// A tab that is open asks again well within this time.
const CLOSED_AFTER: Duration = Duration::from_secs(8);
const MAX_TABS: usize = 64;

/// The number that a tab has drawn for itself.
pub(super) type TabId = u32;

/// Where a run's last dashboard listened, and who was looking.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Audience {
    port: Option<u16>,
    tabs: Vec<TabId>,
    #[serde(skip)]
    path: PathBuf,
}

impl Audience {
    /// The one that is kept at `path`. A run that has had no dashboard has an empty one.
    pub fn read(path: &Path) -> Self {
        let kept: Self = crate::read_json(path).unwrap_or_default();
        Self { path: path.into(), ..kept }
    }

    /// The port that its tabs ask on.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// Whether a tab was open, and has not been told of the run's end.
    pub fn is_waiting(&self) -> bool {
        !self.tabs.is_empty()
    }
}

/// The tabs of a dashboard that is being served.
#[derive(Debug)]
pub(super) struct Tabs {
    path: PathBuf,
    port: u16,
    last_seen: watch::Sender<BTreeMap<TabId, Instant>>,
}

impl Tabs {
    pub(super) fn new(Audience { port: earlier, tabs, path }: Audience, port: u16) -> Self {
        let tabs = tabs.into_iter().filter(|_| earlier == Some(port)).take(MAX_TABS);
        let last_seen = watch::Sender::new(tabs.map(|id| (id, Instant::now())).collect());
        path.parent().map(fs::create_dir);
        let tabs = Self { path, port, last_seen };
        tabs.save();
        tabs
    }

    pub(super) fn see(&self, tab: TabId) {
        self.change(|tabs| _ = (tabs.len() < MAX_TABS).then(|| tabs.insert(tab, Instant::now())));
    }

    pub(super) fn forget(&self, tab: TabId) {
        self.change(|tabs| _ = tabs.remove(&tab));
    }

    pub(super) fn forget_all(&self) {
        self.change(BTreeMap::clear);
    }

    /// Forgets the tabs that have stopped asking.
    pub(super) fn sweep(&self) {
        self.change(|tabs| tabs.retain(|_, seen| seen.elapsed() < CLOSED_AFTER));
    }

    pub(super) async fn all_forgotten(&self) {
        drop(self.last_seen.subscribe().wait_for(BTreeMap::is_empty).await);
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<TabId, Instant>)) {
        let has_changed = self.last_seen.send_if_modified(|tabs| {
            let before = tabs.len();
            change(tabs);
            tabs.len() != before
        });
        if has_changed {
            self.save();
        }
    }

    fn save(&self) {
        let tabs = self.last_seen.borrow().keys().copied().collect();
        let audience = Audience { port: Some(self.port), tabs, path: PathBuf::new() };
        crate::write_json(&self.path, &audience).ok();
    }
}
