//! A job with no etcd: rank 0 leads it, and if that is lost, the rank that gets the run directory.
//!
//! To *lead* is to hold the directory's lock, and to keep a scheduler running. One rank of each host
//! stands by for that, beside its worker. The workers find the new scheduler in the directory, and
//! keep their state.
//!
//! Invariants:
//! - A rank stands by only once it has seen its job renew the lease. So ranks that have directories
//!   of their own under one name never lead two runs.
//! - No rank takes over a run that its last scheduler has ended. Only a new rank 0 resumes one that
//!   was stopped.

use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use flockstep_core::{Config, Event, Factory};
use flockstep_launch::launcher::{self, Crew, RemoteHost};
use flockstep_launch::rank::Rank;
use flockstep_launch::serving;
use flockstep_launch::signals::Signals;
use flockstep_launch::site::Site;
use flockstep_rpc::network::Advertised;
use flockstep_run::run_dir::{Fence, Guard, Holder, Journal, Record, RunDirError, beat_of};
use flockstep_run::{Cause, Claim, Error, ErrorKind, Notice, os};

use super::{GRACE, write_status};
use crate::progress;

/// How often a standby looks at the run directory.
const POLL: Duration = Duration::from_millis(250);

/// One rank's part in its job.
pub(super) struct Job<'a> {
    pub config: Config,
    pub factory: &'a Factory,
    pub rank: &'a Rank,
    pub size: u32,
    pub port: u16,
    pub advertised: Option<Advertised>,
    /// Listens on a port, for a scheduler that tells others an address.
    pub open: &'a dyn Fn(u16, Option<Advertised>) -> Result<Site, Error>,
    pub worker: RemoteHost,
    pub status_file: Option<&'a Path>,
}

/// How a rank's turn as the leader has ended.
enum Turn {
    Over(Result<(), Error>),
    /// Another rank has the run directory.
    Lost,
}

impl Job<'_> {
    pub(super) async fn run(&self) -> Result<(), Error> {
        Holder::join(&self.rank.job, self.config.heartbeat_timeout);
        // It keeps a signal that comes while this rank changes its part.
        let mut signals = Signals::install()?;
        if self.rank.index == 0 {
            if let Turn::Over(result) = self.lead_first().await {
                return result;
            }
            if tokio::time::timeout(Duration::ZERO, signals.next()).await.is_ok() {
                return Err(Cause::Left.into());
            }
        }
        // Rank 1 is there for a job on one host.
        if self.rank.local > 0 && self.rank.index > 1 {
            return self.worker.clone().keep().await;
        }
        self.work_and_stand_by().await
    }

    /// Rank 0's start. It does not build the workload first, as `run` does, because the others are
    /// waiting.
    async fn lead_first(&self) -> Turn {
        let led = async {
            let mut signals = Signals::install()?;
            let claim = tokio::select! {
                claim = claim(self.config.clone()) => claim?,
                _ = signals.next() => return Err(Cause::Unstarted.into()),
            };
            self.lead(claim, (self.open)(self.port, self.advertised)?, 1, signals).await
        };
        match led.await {
            // It replaces a rank 0 that the job has outlived.
            Err(error)
                if is_in_use(&error)
                    && self.rank.is_replaced_alone()
                    && self.beat().await.is_some() =>
            {
                Turn::Lost
            }
            Err(error) | Ok(Err(error)) if is_deposed(&error) => Turn::Lost,
            // If this rank has failed and the run has not, another takes over.
            Ok(Err(error))
                if has_handed_over(&error)
                    || error.kind() == ErrorKind::Failed
                        && !self.look(Journal::has_ended).await =>
            {
                Turn::Over(Err(error))
            }
            result => {
                let result = result.flatten();
                write_status(self.status_file, &result);
                Turn::Over(result)
            }
        }
    }

    async fn work_and_stand_by(&self) -> Result<(), Error> {
        let mut worker = pin!(self.worker.clone().keep());
        loop {
            let mut signals = Signals::install()?;
            let claim = tokio::select! {
                biased;
                result = &mut worker => return result,
                _ = signals.next() => return worker.await,
                claim = self.stand_by() => claim,
            };
            let mut leading = pin!(self.take_over(claim, signals));
            tokio::select! {
                turn = &mut leading => if let Turn::Over(result) = turn {
                    drop(tokio::time::timeout(GRACE, worker).await);
                    return result;
                },
                result = &mut worker => {
                    // The scheduler outlasts a worker that leaves. After any other end it must not
                    // wait for workers that may never come.
                    let has_left = result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Stopped);
                    let patience = if has_left { Duration::MAX } else { self.config.drain_timeout };
                    return match tokio::time::timeout(patience, leading).await {
                        Ok(Turn::Over(result)) => result,
                        Ok(Turn::Lost) | Err(_) => result,
                    };
                }
            }
        }
    }

    /// Returns once this rank has the directory of a run that has lost its leader.
    async fn stand_by(&self) -> Claim {
        let mut first = None;
        // Rank 0's directory is the job's.
        while self.rank.index > 0
            && self.beat().await.is_none_or(|beat| *first.get_or_insert(beat) == beat)
        {
            tokio::time::sleep(POLL).await;
        }
        progress::print("standing by, in case the scheduler's host is lost");
        let mut config = self.config.clone();
        config.keep_patches();
        let (mut warned, mut wanted): (_, fn(&Path) -> bool) = (false, wants_leader);
        loop {
            match claim(config.clone()).await {
                Ok(claim) if self.look(wanted).await => return claim,
                Ok(claim) => {
                    drop(claim);
                    // Its worker is about to end, unless a new rank 0 resumes the run.
                    while !self.look(wanted).await {
                        tokio::time::sleep(GRACE).await;
                        // This is the new one, as its worker has not heard of the stop.
                        if self.rank.index == 0 && self.rank.is_replaced_alone() {
                            wanted = |dir| wants_leader(dir) || has_stopped(dir);
                        }
                    }
                }
                Err(error) if is_in_use(&error) || std::mem::replace(&mut warned, true) => {}
                Err(error) => tracing::warn!("this rank cannot take the run over: {error}"),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn take_over(&self, claim: Claim, signals: Signals) -> Turn {
        progress::print("the rank that had the scheduler is gone, and this one takes its place");
        let led = async {
            // Its address on the way to its predecessor is the one that its worker has.
            let last = Record::read(&self.config.run_dir)?.and_then(|record| record.address);
            let last = last.filter(|last| !last.ip().is_loopback());
            let route = last.and_then(|last| flockstep_rpc::local_address(last).ok());
            let advertised = self.advertised.or(route.map(|ip| Advertised { ip, port: None }));
            let open = |port| (self.open)(port, advertised);
            self.lead(claim, open(self.port).or_else(|_| open(0))?, 0, signals).await
        };
        let result = led.await.flatten();
        if result.as_ref().is_err_and(is_deposed) {
            return Turn::Lost;
        }
        // If this rank has failed and the run has not, another takes over.
        if self.look(Journal::has_ended).await {
            write_status(self.status_file, &result);
        }
        Turn::Over(result)
    }

    /// Keeps a scheduler and so many `own` workers running. The outer error is one of the start.
    async fn lead(
        &self,
        mut claim: Claim,
        site: Site,
        own: u32,
        signals: Signals,
    ) -> Result<Result<(), Error>, Error> {
        let notices = progress::show(self.config.run_dir.clone());
        claim.place(self.factory)?.into_iter().for_each(|it| notices.send(Notice::Note(it)));
        let (_lock, config) = claim.commit()?;
        let _observer = serving::observe(self.factory, &config)?;
        site.warn_if_open(&notices);
        serving::warn_of_patches(&config, &notices)?;
        let (elsewhere, hands_over) = (self.size - own, self.rank.is_replaced_alone());
        let (crew, guard) =
            (Crew { own, elsewhere, growth: None, hands_over }, Guard::new(&config.run_dir));
        let result = launcher::launch_with(config, site, crew, signals, notices).await;
        // A scheduler that has lost the directory fails, in words only.
        if let (Err(_), Err(lost)) = (&result, guard.check()) {
            tracing::warn!("this rank leads no more: {lost}");
            return Ok(Err(Error::new(ErrorKind::Failed, lost)));
        }
        Ok(result.map(drop))
    }

    async fn beat(&self) -> Option<u64> {
        let job = self.rank.job.clone();
        self.look(move |dir| beat_of(dir, &job)).await
    }

    /// Reads the run directory off this thread, as its file system may stall.
    async fn look<T: Default + Send + 'static>(
        &self,
        read: impl FnOnce(&Path) -> T + Send + 'static,
    ) -> T {
        let dir = self.config.run_dir.clone();
        tokio::task::spawn_blocking(move || read(&dir)).await.unwrap_or_default()
    }
}

/// It may have to wait for a whole lease.
async fn claim(config: Config) -> Result<Claim, Error> {
    tokio::task::spawn_blocking(|| Claim::new(config))
        .await
        .map_err(os("take the run directory"))?
}

fn wants_leader(dir: &Path) -> bool {
    matches!(Record::read(dir), Ok(Some(_))) && !Journal::has_ended(dir)
}

fn has_stopped(dir: &Path) -> bool {
    Journal::latest(dir, |event| Some(matches!(event, Event::RunStopped { .. }))) == Some(true)
}

fn is_deposed(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(RunDirError::Taken { .. }))
}

fn has_handed_over(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(Cause::HandedOver))
}

fn is_in_use(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(RunDirError::InUse { .. }))
}
