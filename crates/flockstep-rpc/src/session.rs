//! What both ends of a session share: a bounded queue out, and a reader in.

use std::sync::Arc;

use flockstep_core::codec;
use flockstep_security::grpc::root_cause;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::LINGER;
use super::proto::Frame;
use super::proto::frame::Body;

/// The messages that may wait for a peer which does not read.
pub(super) const QUEUE: usize = 4096;

/// Why a session ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum End {
    /// The actor at this end closed it, and needs no word of that.
    Closed,
    /// It broke, or the other end closed it.
    Lost(String),
}

/// The sending half of a session.
#[derive(Debug)]
pub(super) struct Outbox {
    queue: Mutex<Option<mpsc::Sender<Frame>>>,
    end: watch::Sender<Option<End>>,
}

impl Outbox {
    /// An outbox, and the frames that it will send.
    pub(super) fn new() -> (Arc<Self>, ReceiverStream<Frame>) {
        let (queue, frames) = mpsc::channel(QUEUE);
        let outbox = Self { queue: Mutex::new(Some(queue)), end: watch::Sender::new(None) };
        (Arc::new(outbox), ReceiverStream::new(frames))
    }

    pub(super) fn send(&self, message: &impl Serialize) {
        let failure = match codec::encode(message).map(|bytes| self.push(Body::Message(bytes))) {
            Ok(true) => return,
            Ok(false) => format!("the other end has left {QUEUE} messages unread"),
            Err(error) => error.to_string(),
        };
        self.end(End::Lost(failure));
    }

    /// Ends the session behind what is queued, and tells the other end the `reason`.
    pub(super) fn close(&self, reason: String) {
        self.push(Body::Closed(reason));
        self.end(End::Closed);
    }

    /// Ends the session behind what is queued. Only the first call counts.
    pub(super) fn end(&self, end: End) {
        if self.queue.lock().take().is_some() {
            self.end.send_replace(Some(end));
        }
    }

    pub(super) async fn ended(&self) -> End {
        let mut end = self.end.subscribe();
        let end = end.wait_for(Option::is_some).await;
        end.ok().and_then(|end| end.clone()).unwrap_or(End::Closed)
    }

    /// Drives `connection` until it is over, or for [`LINGER`] after the session ends here.
    /// `lost` hears at once of any end that this side's actor did not ask for.
    pub(super) async fn drive(
        &self,
        connection: impl Future<Output = String>,
        lost: impl FnOnce(String),
    ) {
        tokio::pin!(connection);
        let over = tokio::select! {
            biased;
            _ = self.ended() => false,
            cause = &mut connection => {
                self.end(End::Lost(cause));
                true
            }
        };
        if let End::Lost(cause) = self.ended().await {
            lost(cause);
        }
        if !over {
            drop(tokio::time::timeout(LINGER, connection).await);
        }
    }

    /// Passes on the messages of `frames` while the session is open, and says why they ended.
    pub(super) async fn read<T: DeserializeOwned>(
        &self,
        mut frames: Streaming<Frame>,
        deliver: impl Fn(T),
    ) -> String {
        loop {
            match frames.message().await.map(|frame| frame.and_then(|frame| frame.body)) {
                Ok(Some(Body::Message(_))) if self.end.borrow().is_some() => {}
                Ok(Some(Body::Message(bytes))) => match codec::decode(&bytes) {
                    Ok(message) => deliver(message),
                    Err(error) => return error.to_string(),
                },
                Ok(Some(Body::Closed(reason))) => return reason,
                Ok(None) => return "the connection was closed".into(),
                Err(status) => return format!("the connection broke: {}", root_cause(&status)),
            }
        }
    }

    /// Whether there was room. A session that is over takes anything, and drops it.
    fn push(&self, body: Body) -> bool {
        let queue = self.queue.lock();
        let sent = queue.as_ref().map(|queue| queue.try_send(Frame { body: Some(body) }));
        !matches!(sent, Some(Err(mpsc::error::TrySendError::Full(_))))
    }
}

/// Counts the sessions that are still sending, so that a process can wait for its last words.
#[derive(Debug, Clone, Default)]
pub(super) struct InFlight(watch::Sender<()>);

impl InFlight {
    /// Counts one session for as long as the result lives.
    pub(super) fn enter(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }

    pub(super) async fn flush(&self) {
        drop(tokio::time::timeout(LINGER, self.0.closed()).await);
    }
}
