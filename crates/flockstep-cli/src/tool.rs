//! What the commands that work on an existing run share: finding it, and printing.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use clap::{Arg, ArgMatches};
use flockstep_checkpoint::Store;
use flockstep_rpc::{Remote, Target};
use flockstep_run::etcd::Finder;
use flockstep_run::run_dir::{Lock, Record, RunDirError};
use flockstep_run::{Error, os, stored_config};
use flockstep_security::Security;

use super::{access, election};

/// The arguments that name a run, and say how long to wait for its scheduler.
pub(super) fn run_arguments(timeout: &'static str) -> impl Iterator<Item = Arg> {
    let wait = Arg::new("timeout").long("timeout").value_name("TIME").default_value(timeout);
    let named = "A run directory, a scheduler's HOST:PORT, or with --etcd the run's name there";
    let own = [
        Arg::new("RUN").required(true).help(named),
        wait.value_parser(humantime::parse_duration).help("How long a live run may take to answer"),
    ];
    own.into_iter().chain(access::arguments()).chain(election::arguments())
}

/// The run that a command names.
pub(super) struct Run {
    target: Target,
    /// The run's leader, if it has an election.
    leader: Option<Finder>,
    security: Security,
    timeout: Duration,
}

impl Run {
    pub(super) fn named(arguments: &ArgMatches) -> Result<Self, Error> {
        let given = arguments.get_one::<String>("RUN").map_or("", String::as_str);
        let leader = election::etcd(arguments, Path::new(given))?.map(Finder::start);
        let target =
            Target::parse(given).or_else(|error| leader.clone().map(Target::Etcd).ok_or(error))?;
        let timeout = arguments.get_one("timeout").copied().unwrap_or_default();
        Ok(Self { target, leader, security: access::given(arguments)?.security, timeout })
    }

    /// Its directory, if it was named by that.
    pub(super) fn dir(&self) -> Option<&Path> {
        match &self.target {
            Target::RunDir { path, .. } => Some(path),
            Target::Address(_) | Target::Job { .. } | Target::Etcd(_) => None,
        }
    }

    /// Its scheduler.
    pub(super) fn remote(&self) -> Result<Remote, RunDirError> {
        let (security, timeout) = (self.security.clone(), self.timeout);
        let remote = |target, run| Remote { target, security, run, timeout };
        let Target::RunDir { path, run } = &self.target else {
            return Ok(remote(self.target.clone(), None));
        };
        let out_of_reach = |why| Err(RunDirError::OutOfReach { path: path.clone(), why });
        if !Lock::is_held(path) {
            out_of_reach("is not live")
        } else if let Some(leader) = &self.leader {
            Ok(remote(Target::Etcd(leader.clone()), Some(*run)))
        } else if Record::read(path)?.and_then(|record| record.address).is_none() {
            out_of_reach("has no scheduler that listens: it is starting, or serves jobs")
        } else {
            Ok(remote(self.target.clone(), Some(*run)))
        }
    }

    /// Runs `work` on its store. Only the holder of the run's lock `changes` that, so the work goes
    /// through a live run's scheduler, and otherwise has the lock meanwhile.
    pub(super) async fn with_store<T: Send + 'static>(
        &self,
        changes: bool,
        work: impl FnOnce(Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (store, _lock) = match self.dir().filter(|dir| !(changes && Lock::is_held(dir))) {
            Some(dir) => {
                let lock = changes.then(|| Lock::take(dir)).transpose()?;
                (Store::open(&stored_config(dir)?).map_err(RunDirError::from)?, lock)
            }
            None => {
                let remote = self.remote()?;
                remote.greet().await?;
                (remote.store(), None)
            }
        };
        on_store(store, work).await
    }
}

/// Runs `work` off this thread, as a store's methods block.
pub(super) async fn on_store<T: Send + 'static>(
    store: Store,
    work: impl FnOnce(Store) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(move || work(store)).await.map_err(os("use the store"))?
}

/// Prints a command's result. A reader that has seen enough, such as `head`, is no error.
pub(super) fn print(text: impl std::fmt::Display) -> Result<(), Error> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(os("print")(error)),
        _ => Ok(()),
    }
}
