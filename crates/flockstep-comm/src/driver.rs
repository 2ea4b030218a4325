//! Which thread turns the engine.
//!
//! Normally it is the endpoint's own. But a thread that blocks on a task takes the engine over for
//! that long, which spares a small operation two wake-ups that would cost more than it does. The
//! own thread then stands by, and comes back when there is work left or the caller stays away.
//!
//! Invariants:
//! - While a command or a task is pending, some thread is turning or has been woken to.
//! - After a panic in a turn, on any thread, the endpoint stops and answers every task.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use flockstep_core::message::comm::{CommError, CommMsg};
use flockstep_core::panic::panic_text;
use tokio::sync::{Semaphore, TryAcquireError};

use crate::engine::{Command, Engine, Poller};
use crate::{CommConfig, Endpoint, EndpointError};

/// How long the own thread leaves the engine to a caller that may be about to come back.
const STANDBY: Duration = Duration::from_millis(2);
/// How long the own thread keeps its core for tasks that are not urgent. A thread of the program
/// that wakes with something urgent could otherwise wait a whole time slice to submit it.
const COURTESY: Duration = Duration::from_micros(500);
/// A yield that takes this long has lost the core to a thread that does not yield. Sleeping is then
/// the quicker way to wait, and so many waits do not spin.
const CROWDED: (Duration, u32) = (Duration::from_millis(1), 32);

#[derive(Debug)]
pub(crate) struct Driver {
    pub(crate) config: CommConfig,
    /// A permit for each task that the queue has room for.
    pub(crate) room: Arc<Semaphore>,
    /// `None` once it has stopped.
    engine: Mutex<Option<Engine>>,
    /// `None` once it has stopped.
    inbox: Mutex<Option<VecDeque<Command>>>,
    poller: Arc<Poller>,
    thread: OnceLock<Thread>,
    /// A caller has the engine.
    taken: AtomicBool,
    /// How many times that has happened.
    takeovers: AtomicU64,
    /// The waits that are still to go without spinning.
    crowded: AtomicU32,
    /// The own thread is wanted at once.
    summoned: AtomicBool,
    /// The own thread sleeps until the caller leaves.
    dormant: AtomicBool,
    stopping: AtomicBool,
    panic: OnceLock<String>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Driver {
    /// Starts the own thread, which calls `on_exit` last of all.
    pub(crate) fn start(
        endpoint: Endpoint,
        on_exit: impl FnOnce() + Send + 'static,
    ) -> Result<(Arc<Self>, JoinHandle<()>), EndpointError> {
        let config = endpoint.config.clone();
        let poller = Arc::new(Poller::new().map_err(EndpointError::Start)?);
        let engine = Engine::new(endpoint, Arc::clone(&poller)).map_err(EndpointError::Start)?;
        let driver = Arc::new(Self {
            room: Arc::new(Semaphore::new(config.queue_limit)),
            config,
            engine: Mutex::new(Some(engine)),
            inbox: Mutex::new(Some(VecDeque::new())),
            poller,
            thread: OnceLock::new(),
            taken: AtomicBool::new(false),
            takeovers: AtomicU64::new(0),
            crowded: AtomicU32::new(0),
            summoned: AtomicBool::new(false),
            dormant: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            panic: OnceLock::new(),
        });
        let own = Arc::clone(&driver);
        let handle = thread::Builder::new().name("flockstep-comm".into()).spawn(move || {
            own.run();
            own.guard(|| own.shut_down());
            on_exit();
        });
        let handle = handle.map_err(EndpointError::Start)?;
        driver.thread.get_or_init(|| handle.thread().clone());
        Ok((driver, handle))
    }

    /// Takes a message without waiting. A task for which the queue has no room is refused.
    pub(crate) fn tell(&self, message: CommMsg) {
        let CommMsg::Submit { task, reply } = message else {
            return self.send(Command::Message(message, None));
        };
        match Arc::clone(&self.room).try_acquire_owned() {
            Err(TryAcquireError::NoPermits) => {
                drop(task);
                let CommConfig { id: on, queue_limit: limit, .. } = self.config;
                reply.send(Err(CommError::QueueFull { on, limit }));
            }
            place => self.send(Command::Message(CommMsg::Submit { task, reply }, place.ok())),
        }
    }

    pub(crate) fn send(&self, command: Command) {
        self.post(command);
        self.summon();
    }

    /// Leaves a command for the next turn, and wakes nobody.
    fn post(&self, command: Command) {
        let mut inbox = lock(&self.inbox);
        match &mut *inbox {
            Some(inbox) => inbox.push_back(command),
            None => {
                drop(inbox);
                self.refuse(command);
            }
        }
    }

    fn refuse(&self, command: Command) {
        if let Command::Message(CommMsg::Submit { task, reply }, _) = command {
            drop(task);
            reply.send(Err(CommError::Stopped { on: self.config.id }));
        }
    }

    /// Wakes whichever thread should turn next.
    fn summon(&self) {
        self.poller.ring();
        // A caller that has the engine hears the bell, and looks in the inbox as it leaves.
        if !self.taken.load(SeqCst) {
            self.summoned.store(true, SeqCst);
            self.unpark();
        }
    }

    fn unpark(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Asks the own thread to stop the endpoint.
    pub(crate) fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.poller.ring();
        self.unpark();
    }

    /// The message of the panic that stopped the endpoint.
    pub(crate) fn panic(&self) -> Option<&str> {
        self.panic.get().map(String::as_str)
    }

    /// Posts `command`, and turns the engine on this thread until `done`. Returns sooner if another
    /// caller has the engine or the endpoint stops; the answer then comes from another thread.
    pub(crate) fn drive(&self, command: Option<Command>, mut done: impl FnMut() -> bool) {
        if self.taken.swap(true, SeqCst) {
            return command.into_iter().for_each(|command| self.send(command));
        }
        self.takeovers.fetch_add(1, SeqCst);
        command.into_iter().for_each(|command| self.post(command));

        let mut has_work = false;
        if let Some(engine) = &mut *lock(&self.engine) {
            let mut idle_since = None;
            let mut crowded = self.crowded.load(SeqCst).saturating_sub(1);
            while !done() && !self.stopping.load(SeqCst) {
                if self.turn(engine) {
                    idle_since = None;
                } else if crowded == 0
                    && idle_since.get_or_insert_with(Instant::now).elapsed() < self.config.spin
                {
                    // With more ranks than cores, the peer that is awaited may need this one.
                    let before = Instant::now();
                    thread::yield_now();
                    if before.elapsed() > CROWDED.0 {
                        crowded = CROWDED.1;
                    }
                } else if !self.stopping.load(SeqCst) {
                    self.sleep(engine.wakes_at());
                }
            }
            self.crowded.store(crowded, SeqCst);
            has_work = engine.has_work();
        }

        self.taken.store(false, SeqCst);
        if has_work || lock(&self.inbox).as_ref().is_some_and(|inbox| !inbox.is_empty()) {
            self.summon();
        } else if self.dormant.load(SeqCst) {
            self.unpark();
        }
    }

    /// The own thread's loop.
    fn run(&self) {
        let (mut seen, mut rested) = (0, Instant::now());
        while !self.stopping.load(SeqCst) {
            let takeovers = self.takeovers.load(SeqCst);
            let lately = std::mem::replace(&mut seen, takeovers) != takeovers;
            let taken = self.taken.load(SeqCst);
            if taken && !lately {
                self.dormant.store(true, SeqCst);
                if self.taken.load(SeqCst) {
                    thread::park();
                }
                self.dormant.store(false, SeqCst);
            } else if taken || (!self.summoned.swap(false, SeqCst) && lately) {
                thread::park_timeout(STANDBY);
            } else {
                let mut guard = lock(&self.engine);
                let Some(engine) = guard.as_mut().filter(|_| !self.stopping.load(SeqCst)) else {
                    return;
                };
                if !self.turn(engine) && !self.stopping.load(SeqCst) {
                    let until = engine.wakes_at();
                    drop(guard);
                    self.sleep(until);
                    rested = Instant::now();
                } else if rested.elapsed() > COURTESY
                    && !self.stopping.load(SeqCst)
                    && !engine.is_urgent()
                {
                    drop(guard);
                    thread::yield_now();
                    rested = Instant::now();
                }
            }
        }
    }

    fn turn(&self, engine: &mut Engine) -> bool {
        self.guard(|| engine.turn(|| lock(&self.inbox).as_mut()?.pop_front())).unwrap_or(true)
    }

    fn sleep(&self, until: Option<Instant>) {
        self.poller.sleep(until.map(|at| at.saturating_duration_since(Instant::now())));
    }

    /// Runs `work`, and stops the endpoint if it panics.
    fn guard<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let payload = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(value) => return Some(value),
            Err(payload) => payload,
        };
        self.panic.get_or_init(|| panic_text(&*payload).into());
        self.stop();
        None
    }

    fn shut_down(&self) {
        self.room.close();
        let engine = lock(&self.engine).take();
        let unread = lock(&self.inbox).take();
        self.guard(|| unread.into_iter().flatten().for_each(|command| self.refuse(command)));
        if let Some(mut engine) = engine {
            if self.panic().is_none() {
                self.guard(|| engine.take_leave());
            }
            engine.stop();
        }
    }
}
