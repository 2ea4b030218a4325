//! Enforces the [limits](crate::limits) on the connections of one port.
//!
//! A connection is a stranger from when it is accepted until it is [admitted](Ticket::admit).

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Timeout, timeout};

use crate::limits::{MAX_CONNECTIONS, MAX_STRANGERS};

#[derive(Debug, Clone, Default)]
pub(super) struct Admission(Arc<Mutex<Counts>>);

#[derive(Debug, Default)]
struct Counts {
    /// Oldest first. To send admits one, and to drop the sender expels it.
    strangers: BTreeMap<u64, oneshot::Sender<()>>,
    open: usize,
    accepted: u64,
}

/// A connection's place, which is free again when this is dropped.
#[derive(Debug)]
pub(super) struct Ticket {
    admission: Admission,
    number: u64,
}

/// Is ready from when its connection must close. For one that is admitted, that is never.
#[derive(Debug)]
pub(super) enum Expulsion {
    Undecided(Pin<Box<Timeout<oneshot::Receiver<()>>>>),
    Never,
    Due,
}

impl Admission {
    /// A place for a new connection, unless the port is full. It may be a stranger for `patience`.
    pub(super) fn enter(&self, patience: Duration) -> Option<(Ticket, Expulsion)> {
        let mut counts = self.0.lock();
        if counts.open >= MAX_CONNECTIONS {
            return None;
        }
        if counts.strangers.len() >= MAX_STRANGERS {
            counts.strangers.pop_first();
        }
        let (number, (admit, admitted)) = (counts.accepted, oneshot::channel());
        counts.strangers.insert(number, admit);
        (counts.open, counts.accepted) = (counts.open + 1, number + 1);
        let expulsion = Expulsion::Undecided(Box::pin(timeout(patience, admitted)));
        Some((Ticket { admission: self.clone(), number }, expulsion))
    }
}

impl Ticket {
    pub(super) fn admit(&self) {
        if let Some(admit) = self.admission.0.lock().strangers.remove(&self.number) {
            let _ = admit.send(());
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut counts = self.admission.0.lock();
        counts.strangers.remove(&self.number);
        counts.open -= 1;
    }
}

impl Future for Expulsion {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if let Self::Undecided(admitted) = &mut *self {
            let is_admitted = matches!(ready!(admitted.as_mut().poll(context)), Ok(Ok(())));
            *self = if is_admitted { Self::Never } else { Self::Due };
        }
        if matches!(*self, Self::Due) { Poll::Ready(()) } else { Poll::Pending }
    }
}

#[cfg(test)]
mod tests {
    use super::{Admission, Duration, MAX_CONNECTIONS};

    #[tokio::test]
    async fn a_full_port_turns_connections_away_until_one_closes() {
        let admission = Admission::default();
        let enter = || admission.enter(Duration::ZERO).inspect(|(ticket, _)| ticket.admit());
        let mut open: Vec<_> = std::iter::from_fn(enter).take(2 * MAX_CONNECTIONS).collect();
        assert_eq!(open.len(), MAX_CONNECTIONS);
        open.pop();
        assert!(enter().is_some());
    }
}
