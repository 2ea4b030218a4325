//! An operation before it starts, and while it runs.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use flockstep_core::config::Compression;
use flockstep_core::message::comm::{CommError, CommMsg, Operation, Priority, Tag, Task};
use flockstep_core::{Buffer, Port};
use futures_timer::Delay;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::group::Series;
use super::{Communicator, Group};
use crate::driver::lock;
use crate::engine::Command;
use crate::task::Answer;

/// An operation that has not started. Set its options, and then [`wait`](Self::wait) for it,
/// `.await` it, or [`start`](Self::start) it.
///
/// While the queue is full, each of these first waits for room.
#[derive(Debug)]
#[must_use = "nothing is sent until the call is waited for, awaited or started"]
pub struct Call<T> {
    group: Group,
    series: Series,
    task: Result<Task, CommError>,
    finish: fn(Arc<Buffer>) -> T,
}

impl<T> Call<T> {
    pub(super) fn new(
        group: &Group,
        series: Series,
        operation: Result<Operation, CommError>,
        finish: fn(Arc<Buffer>) -> T,
    ) -> Self {
        let task = operation.map(|it| Task::new(Tag::default(), it, Priority::Normal));
        Self { group: group.clone(), series, task, finish }
    }

    fn with(mut self, set: impl FnOnce(&mut Task)) -> Self {
        self.task.iter_mut().next().map(set);
        self
    }

    /// Matches it with the peers' calls of the same `id`, in whatever order they start. A group
    /// uses each id once.
    pub fn id(self, id: u64) -> Self {
        Self { series: Series::Named(id), ..self }
    }

    /// How urgent it is on this worker. The default is `Normal`.
    pub fn priority(self, priority: Priority) -> Self {
        self.with(|task| task.priority = priority)
    }

    /// Fails it, here and on its peers, if it has not finished this long after it was made.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|task| task.timeout = Some(timeout))
    }

    /// How long it should take, for the policies that ask.
    pub fn estimate(self, estimate: Duration) -> Self {
        self.with(|task| task.estimate = Some(estimate))
    }

    /// How `f32` values are encoded on their way. All members must choose the same.
    ///
    /// With int8, what a sum or a mean loses to rounding is added to the group's next one of the
    /// same length. So give each tensor that is reduced again and again a group of its own.
    pub fn compression(self, compression: Compression) -> Self {
        self.with(|task| task.compression = compression)
    }

    /// Keeps the last `elements` from being compressed.
    pub fn exact_tail(self, elements: usize) -> Self {
        self.with(|task| task.exact_tail = elements)
    }

    /// Runs it, and blocks until it ends. This has the least latency.
    pub fn wait(self) -> Result<T, CommError> {
        let (pending, command) = self.queue();
        pending.drive(command)
    }

    /// Starts it in the background.
    pub fn start(self) -> Pending<T> {
        let (pending, command) = self.queue();
        command.into_iter().for_each(|command| pending.communicator.driver().send(command));
        pending
    }

    /// Gives it its tag.
    fn number(self) -> (Pending<T>, Option<Task>) {
        let Self { group, series, task, finish } = self;
        let communicator = group.communicator().clone();
        let mut pending = Pending { communicator, tag: None, completion: Arc::default(), finish };
        let tag = group.tag(series);
        match task {
            Ok(mut task) => {
                task.tag = tag.unwrap_or_default();
                pending.tag = tag;
                (pending, Some(task))
            }
            // It uses its tag up all the same, so that later calls still match their peers'.
            Err(error) => {
                if let Some(tag) = tag {
                    pending.communicator.driver().send(Command::Abandon(tag, error.clone()));
                }
                lock(&pending.completion).answer = Some(Err(error));
                (pending, None)
            }
        }
    }

    /// Gives it its tag and its place in the queue.
    fn queue(self) -> (Pending<T>, Option<Command>) {
        let (pending, task) = self.number();
        let command = task.map(|task| {
            let room = &pending.communicator.driver().room;
            let place = (Arc::clone(room).try_acquire_owned().ok())
                .or_else(|| block_on(place(room, &task)));
            pending.submission(task, place)
        });
        (pending, command)
    }
}

impl<T: 'static> IntoFuture for Call<T> {
    type Output = Result<T, CommError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let (pending, task) = self.number();
        Box::pin(async move {
            if let Some(task) = task {
                let driver = pending.communicator.driver();
                let place = place(&driver.room, &task).await;
                driver.send(pending.submission(task, place));
            }
            pending.await
        })
    }
}

/// Waits for a place in the queue. With none, `task` is past its timeout or the endpoint has
/// stopped. It is submitted all the same, and fails at once in a way that its peers hear of.
async fn place(room: &Arc<Semaphore>, task: &Task) -> Option<OwnedSemaphorePermit> {
    let expiry = async {
        match task.timeout.and_then(|timeout| task.created.checked_add(timeout)) {
            Some(at) => Delay::new(at.saturating_duration_since(Instant::now())).await,
            None => std::future::pending().await,
        }
    };
    // Unconstrained, the semaphore pends only if the queue is full, so only then is a timer set.
    tokio::select! {
        biased;
        place = tokio::task::unconstrained(Arc::clone(room).acquire_owned()) => place.ok(),
        () = expiry => None,
    }
}

/// An operation that has started. [`wait`](Self::wait) for it or `.await` it.
#[derive(Debug)]
#[must_use = "dropping it cancels the operation"]
pub struct Pending<T> {
    communicator: Communicator,
    /// `None` once there is nothing to cancel.
    tag: Option<Tag>,
    completion: Arc<Mutex<Completion>>,
    finish: fn(Arc<Buffer>) -> T,
}

#[derive(Debug, Default)]
struct Completion {
    answer: Option<Answer>,
    waker: Option<Waker>,
}

impl<T> Pending<T> {
    /// Blocks until it ends.
    pub fn wait(self) -> Result<T, CommError> {
        self.drive(None)
    }

    /// Whether it has ended, so that waiting would not block.
    pub fn is_finished(&self) -> bool {
        lock(&self.completion).answer.is_some()
    }

    /// Ends it with [`CommError::Cancelled`], here and on its peers, unless it has ended.
    pub fn cancel(&self) {
        if let Some(tag) = self.tag.filter(|_| !self.is_finished()) {
            self.communicator.driver().tell(CommMsg::Cancel { tag });
        }
    }

    fn submission(&self, task: Task, place: Option<OwnedSemaphorePermit>) -> Command {
        let completion = Arc::clone(&self.completion);
        let reply = Port::new(move |answer| {
            let mut completion = lock(&completion);
            completion.answer = Some(answer);
            let waker = completion.waker.take();
            drop(completion);
            waker.into_iter().for_each(Waker::wake);
        });
        Command::Message(CommMsg::Submit { task, reply }, place)
    }

    fn drive(mut self, command: Option<Command>) -> Result<T, CommError> {
        if !self.is_finished() {
            self.communicator.driver().drive(command, || self.is_finished());
        }
        match Pin::new(&mut self).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => block_on(self),
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, CommError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!({
            let mut completion = lock(&self.completion);
            completion.waker = Some(context.waker().clone());
            completion.answer.take().map_or(Poll::Pending, Poll::Ready)
        });
        self.tag = None;
        Poll::Ready(answer.map(self.finish))
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Runs `future` on this thread.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // Within a Tokio task, its budget would otherwise make the future pend for ever.
    let mut future = pin!(tokio::task::unconstrained(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park();
    }
}
