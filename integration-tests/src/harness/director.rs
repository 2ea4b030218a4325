//! The other end of the toy's script: it sees every call of every worker, and decides its fate.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::eventually;
use crate::toy::{Call, Verdict};

type Rule = Box<dyn FnMut(&Call) -> Option<Verdict> + Send>;
type Filter = Box<dyn FnMut(&Call) -> bool + Send>;

/// Logs the calls of a cluster's workers, holds them at gates, and gives them faults.
pub struct Director {
    socket: PathBuf,
    shared: Arc<Shared>,
}

/// Holds the calls that it matches until it is opened or dropped.
pub struct Gate {
    shared: Arc<Shared>,
    index: usize,
}

/// Slows the run down until it is dropped, so that its end cannot come before a test's faults.
pub struct Pace {
    _alive: Arc<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    rules: Vec<Rule>,
    /// Each gate's filter while it is shut, and the calls that it has caught.
    gates: Vec<(Option<Filter>, Vec<Call>)>,
    ended: bool,
}

impl Director {
    pub(super) fn listen(socket: PathBuf) -> Self {
        let listener = UnixListener::bind(&socket).unwrap();
        let director = Self { socket, shared: Arc::default() };
        let shared = Arc::clone(&director.shared);
        thread::spawn(move || {
            for worker in listener.incoming().flatten().take_while(|_| !shared.lock().ended) {
                let shared = Arc::clone(&shared);
                // It fails when the worker is killed, which is no fault of the director's.
                thread::spawn(move || shared.serve(&worker));
            }
        });
        director
    }

    /// Every call so far, in the order of arrival.
    pub fn calls(&self) -> Vec<Call> {
        self.shared.lock().calls.clone()
    }

    /// Gives `verdict` to every later call that `matches`.
    pub fn inject(
        &self,
        verdict: Verdict,
        mut matches: impl FnMut(&Call) -> bool + Send + 'static,
    ) {
        self.shared.lock().rules.push(Box::new(move |call| matches(call).then_some(verdict)));
    }

    /// Lets ten calls a second go on.
    pub fn pace(&self) -> Pace {
        let _alive = Arc::new(());
        let is_on = Arc::downgrade(&_alive);
        self.inject(Verdict::Go, move |_| {
            is_on.upgrade().inspect(|_| thread::sleep(Duration::from_millis(100)));
            false
        });
        Pace { _alive }
    }

    /// Holds every later call that `matches`.
    pub fn gate(&self, matches: impl FnMut(&Call) -> bool + Send + 'static) -> Gate {
        let mut state = self.shared.lock();
        state.gates.push((Some(Box::new(matches)), Vec::new()));
        Gate { shared: Arc::clone(&self.shared), index: state.gates.len() - 1 }
    }

    /// Holds the first later call that `matches`, and no other.
    pub fn gate_once(&self, matches: impl Fn(&Call) -> bool + Send + 'static) -> Gate {
        let mut armed = true;
        self.gate(move |call| matches(call) && std::mem::take(&mut armed))
    }
}

impl Drop for Director {
    fn drop(&mut self) {
        self.shared.lock().ended = true;
        // Wakes the listener, so that it sees the end.
        let _ = UnixStream::connect(&self.socket);
    }
}

impl Gate {
    /// Waits until a call is held, and returns the first.
    #[track_caller]
    pub fn reached(&self) -> Call {
        eventually("a call at the gate", || self.shared.lock().gates[self.index].1.first().cloned())
    }

    /// Lets the held calls go on, and holds no more.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.shared.lock().gates[self.index].0 = None;
        self.shared.opened.notify_all();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, mut worker: &UnixStream) -> io::Result<()> {
        for line in BufReader::new(worker).lines() {
            let verdict = self.judge(&serde_json::from_str(&line?)?);
            worker.write_all((serde_json::to_string(&verdict)? + "\n").as_bytes())?;
        }
        Ok(())
    }

    fn judge(&self, call: &Call) -> Verdict {
        let mut state = self.lock();
        state.calls.push(call.clone());
        let catches =
            |(filter, _): &mut (Option<Filter>, _)| filter.as_mut().is_some_and(|f| f(call));
        if let Some(gate) = state.gates.iter_mut().position(catches) {
            state.gates[gate].1.push(call.clone());
            let woken = self.opened.wait_while(state, |state| state.gates[gate].0.is_some());
            state = woken.unwrap_or_else(PoisonError::into_inner);
        }
        state.rules.iter_mut().find_map(|rule| rule(call)).unwrap_or(Verdict::Go)
    }
}
