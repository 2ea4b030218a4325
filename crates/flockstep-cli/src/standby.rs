//! A scheduler under `--etcd`: it stands by, leads when it is elected, and stands by again if it
//! loses its lease. Only while it leads does it write the run directory or change the store.

use std::time::Duration;

use flockstep_core::{Config, Factory, Port};
use flockstep_launch::node::{Leadership, Scheduler};
use flockstep_launch::restarts::RestartBudget;
use flockstep_launch::serving::{is_deposed, observe, serve, warn_of_patches, watchdog};
use flockstep_launch::signals::{Request, Signals};
use flockstep_launch::site::Site;
use flockstep_run::etcd::{Candidate, Election, Etcd, Tenure};
use flockstep_run::run_dir::{Lock, Record};
use flockstep_run::{Cause, Claim, Error, Notice, outcome};
use tokio::sync::watch;

use super::progress;

/// Returns when the run has ended, under this scheduler or another.
pub(super) async fn run(
    config: Config,
    factory: &Factory,
    site: Site,
    (etcd, lease): (Etcd, Duration),
    expected_workers: u32,
) -> Result<(), Error> {
    Lock::stand_for_election();
    let (mut signals, (ask, asked)) = (Signals::install()?, watch::channel(None));
    tokio::spawn(async move {
        loop {
            let request = Some(signals.next().await);
            ask.send_modify(|asked| *asked = request.max(*asked));
        }
    });
    let notices = progress::show(config.run_dir.clone());
    site.warn_if_open(&notices);
    let patience = config.join_timeout;
    let mut candidate =
        Candidate::new(etcd.clone(), site.address, lease, patience, notices.clone());
    let mut standby = Standby {
        config,
        factory,
        site,
        etcd,
        lease,
        expected_workers,
        notices,
        asked,
        lock: None,
        vetted: false,
        has_seen_run: false,
    };
    let result = standby.run(&mut candidate).await;
    candidate.resign().await;
    result
}

struct Standby<'a> {
    config: Config,
    factory: &'a Factory,
    site: Site,
    etcd: Etcd,
    lease: Duration,
    expected_workers: u32,
    notices: Port<Notice>,
    asked: watch::Receiver<Option<Request>>,
    /// It keeps the run directory live between two leaders.
    lock: Option<Lock>,
    /// Whether its settings are known to be the run's.
    vetted: bool,
    has_seen_run: bool,
}

impl Standby<'_> {
    async fn run(&mut self, candidate: &mut Candidate) -> Result<(), Error> {
        // Terms in a row that ended before they could begin, as when etcd takes no more data.
        let mut failed_starts = RestartBudget::new(&self.config);
        loop {
            let stop = self.asked_to(Request::Drain);
            let (tenure, election) = tokio::select! {
                biased;
                () = stop => return Err(Cause::StoodDown.into()),
                elected = self.stand_by(candidate) => match elected? {
                    Some(elected) => elected,
                    None => return Ok(()),
                },
            };
            let mut began = false;
            let error = match self.lead(&tenure, election.record, &mut began).await {
                Err(error) if is_deposed(&error) => error,
                result => return result,
            };
            if began {
                failed_starts.refill();
            } else if failed_starts.spend().is_err() {
                return Err(error);
            }
            self.notices.send(Notice::Warning(error.to_string()));
        }
    }

    /// Waits to be elected. It gives `None` if another scheduler finishes the run.
    async fn stand_by(
        &mut self,
        candidate: &mut Candidate,
    ) -> Result<Option<(Tenure, Election)>, Error> {
        let mut told = None;
        loop {
            let election = candidate.look().await?;
            if let Some(result) = election.ended.as_ref().and_then(outcome) {
                return result.map(|_| progress::print("the run is finished")).map(|()| None);
            }
            if let Some(record) = election.record.as_ref().filter(|_| !self.vetted) {
                self.lock = Claim::stand_by(&self.config, record, &self.etcd)?;
                (self.vetted, self.has_seen_run) = (!record.revisions.is_empty(), true);
            }
            let Some(leader) = election.leader else {
                match candidate.stand(&election).await? {
                    Some(tenure) => return Ok(Some((tenure, election))),
                    None => continue,
                }
            };
            self.config.keep_patches();
            if told.replace(leader) != Some(leader) {
                progress::print(&format!("standing by, as the scheduler at {leader} leads"));
            }
            candidate.wait(&election).await;
        }
    }

    async fn lead(
        &mut self,
        tenure: &Tenure,
        inherited: Option<Record>,
        began: &mut bool,
    ) -> Result<(), Error> {
        let mut claim =
            Claim::elected(self.config.clone(), inherited, !self.has_seen_run, tenure.clone())?;
        let placed = claim.place(self.factory)?;
        placed.into_iter().for_each(|placed| self.notices.send(Notice::Note(placed)));
        let leadership = Leadership { tenure: tenure.clone(), has_journal: claim.has_journal() };
        tenure.check()?;
        let (lock, config) = claim.commit()?;
        (self.lock, self.has_seen_run) = (Some(lock), true);
        let _observer = observe(self.factory, &config)?;
        warn_of_patches(&config, &self.notices)?;
        let (address, notices) = (self.site.address, self.notices.clone());
        let mut scheduler =
            Scheduler::start_elected(&config, address, self.expected_workers, notices, leadership)
                .await?;
        *began = true;
        self.config.keep_patches();

        let (signed, within) = (tenure.clone(), config.heartbeat_timeout.max(self.lease));
        let alive = watchdog(&scheduler, &config, move || signed.sign(within));
        let (drain, abort) = (self.asked_to(Request::Drain), self.asked_to(Request::Abort));
        // An actor's death records no end of the run, so a standby takes over.
        tokio::select! {
            result = serve(&mut scheduler, &config, &self.site, drain, abort) => result.map(drop),
            never = alive => match never {},
        }
    }

    fn asked_to(&self, request: Request) -> impl Future<Output = ()> + use<> {
        let mut asked = self.asked.clone();
        async move { drop(asked.wait_for(|asked| *asked >= Some(request)).await) }
    }
}
