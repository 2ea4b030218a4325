//! Asynchronous requests, for callers that block.

use std::error::Error;
use std::io;
use std::sync::{OnceLock, mpsc};

use tokio::runtime::{Builder, Runtime};

/// Threads on which requests run, so that a caller may block whether or not it is in a runtime of
/// its own. Keep it in a `static`. They start with the first request.
#[derive(Debug)]
pub struct Requests {
    name: &'static str,
    threads: usize,
    runtime: OnceLock<io::Result<Runtime>>,
}

impl Requests {
    /// This many `threads`, called `name`.
    pub const fn new(name: &'static str, threads: usize) -> Self {
        Self { name, threads, runtime: OnceLock::new() }
    }

    /// Runs `request` to its end, which its client's timeout must bound.
    pub fn wait<T: Send + 'static>(
        &self,
        request: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<T> {
        let runtime = self.runtime.get_or_init(|| {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(self.threads).thread_name(self.name).enable_all().build()
        });
        let runtime = runtime.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        let (sender, receiver) = mpsc::channel();
        runtime.spawn(async move { sender.send(request.await).is_ok() });
        receiver.recv().map_err(|_| io::Error::other("the client panicked"))
    }
}

/// The root of `error`, which is what a user can act on. The layers above it repeat the URL, which
/// may hold a secret.
pub fn root_cause(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
