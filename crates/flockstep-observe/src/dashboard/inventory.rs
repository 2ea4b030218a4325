//! The run's checkpoints and patches, read only while someone looks and never twice at once.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::now;
use crate::source::{Holdings, Inventory};

/// No answer waits longer for the store.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
/// A pin has no event, so the store is read this often though nothing has happened.
const READ_EVERY: Duration = Duration::from_secs(5);
/// After each read, the store is left alone for this many times as long as it took.
const REST: u32 = 20;

pub(super) struct Cache {
    holdings: Arc<dyn Holdings>,
    latest: Arc<Mutex<Arc<Inventory>>>,
    /// It is held for as long as the store is read.
    last_read: Arc<tokio::sync::Mutex<Option<Read>>>,
}

struct Read {
    changes: u64,
    ended: Instant,
    took: Duration,
}

impl Cache {
    pub(super) fn new(holdings: Arc<dyn Holdings>) -> Self {
        let latest = Arc::new(Mutex::new(Arc::new(Inventory::missing())));
        Self { holdings, latest, last_read: Arc::default() }
    }

    /// The inventory after so many `changes`, or an earlier one if the store is slow. For the
    /// run's last answer, the store gets no rest.
    pub(super) async fn get(&self, changes: u64, is_last: bool) -> Arc<Inventory> {
        let refresh = async {
            let mut last_read = Arc::clone(&self.last_read).lock_owned().await;
            let is_due = last_read.as_ref().is_none_or(|read| {
                let (age, has_changed) = (read.ended.elapsed(), read.changes != changes);
                (has_changed || age >= READ_EVERY) && (is_last || age >= REST * read.took)
            });
            let (holdings, latest) = (Arc::clone(&self.holdings), Arc::clone(&self.latest));
            let read = move || {
                let began = Instant::now();
                let inventory = Arc::new(Inventory::take(&*holdings, now()));
                *latest.lock() = inventory;
                *last_read = Some(Read { changes, ended: Instant::now(), took: began.elapsed() });
            };
            if is_due {
                tokio::task::spawn_blocking(read).await.ok();
            }
        };
        timeout(ANSWER_WITHIN, refresh).await.ok();
        Arc::clone(&self.latest.lock())
    }
}
