//! A scheduler that does not lead: it watches the election, and stands in it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use flockstep_core::{Event, Port};
use serde::de::DeserializeOwned;

use super::client::{Answer, Client, has_version};
use super::proto::{KeyValue, PutRequest};
use super::{Etcd, EtcdError, Leader, RETRY, State, Tenure};
use crate::run_dir::Record;
use crate::{Error, Notice, os};

pub struct Candidate {
    client: Client,
    address: SocketAddr,
    lease_length: Duration,
    /// The lease that it last asked for.
    lease: Option<i64>,
    /// The term whose end it found on arriving, which was an earlier launch's.
    past: Option<Option<u64>>,
    patience: Duration,
    failing_since: Option<Instant>,
    notices: Port<Notice>,
}

/// The election at one instant.
#[derive(Debug)]
pub struct Election {
    pub leader: Option<SocketAddr>,
    pub record: Option<Record>,
    /// The run's last event, if it has ended since this candidate first looked.
    pub ended: Option<Event>,
    revision: i64,
    state_version: i64,
}

impl Candidate {
    /// A candidate that listens at `address`. It gives up once etcd has failed for `patience`.
    pub fn new(
        etcd: Etcd,
        address: SocketAddr,
        lease_length: Duration,
        patience: Duration,
        notices: Port<Notice>,
    ) -> Self {
        let (client, lease, past, failing_since) = (Client::new(etcd), None, None, None);
        Self { client, address, lease_length, lease, past, patience, failing_since, notices }
    }

    pub async fn look(&mut self) -> Result<Election, EtcdError> {
        let keys = [self.client.etcd.leader_key(), self.client.etcd.state_key()];
        loop {
            let Answer { revision, found: [leader, state], .. } =
                match self.client.read(keys.clone()).await {
                    Ok(answer) => answer,
                    Err(cause) => {
                        self.suffer(cause).await?;
                        continue;
                    }
                };
            let leader: Option<Leader> = decode(&keys[0], leader.as_ref())?;
            // etcd keeps a lease through its own restart, so one that has lapsed here may stand.
            if let Some(own) = leader.filter(|leader| Some(leader.lease) == self.lease) {
                if let Err(cause) = self.client.revoke(own.lease).await {
                    self.suffer(cause).await?;
                }
                continue;
            }
            if leader.is_some() {
                self.failing_since = None;
            }
            let state_version = state.as_ref().map_or(0, |state| state.mod_revision);
            let state: Option<State> = decode(&keys[1], state.as_ref())?;
            let (record, ended) = state.map(|state| (state.record, state.ended)).unzip();
            let ended = ended.flatten();
            let last_term = ended.as_ref().and(record.as_ref()).map(|record| record.term);
            let is_news = *self.past.get_or_insert(last_term) != last_term;
            let (leader, ended) = (leader.map(|l| l.address), ended.filter(|_| is_news));
            return Ok(Election { leader, record, ended, revision, state_version });
        }
    }

    /// Returns when the leader may have changed since `election`.
    pub async fn wait(&mut self, election: &Election) {
        self.client.watch(self.client.etcd.leader_key(), election.revision).await;
    }

    /// Becomes the leader, unless the election has changed since `election`.
    pub async fn stand(&mut self, election: &Election) -> Result<Option<Tenure>, Error> {
        let (lease, asked) = (*self.lease.insert(fastrand::i64(1..)), Instant::now());
        let (etcd, client) = (self.client.etcd.clone(), &mut self.client);
        let value = serde_json::to_vec(&Leader { address: self.address, lease });
        let put = PutRequest { key: etcd.leader_key(), value: value.unwrap_or_default(), lease };
        let unchanged = [
            has_version(etcd.leader_key(), 0),
            has_version(etcd.state_key(), election.state_version),
        ];
        let won = async {
            let length = client.grant(lease, self.lease_length).await?;
            Ok(client.put_if(unchanged, put, []).await?.succeeded.then_some(length))
        };
        match won.await {
            Ok(won) => {
                self.failing_since = None;
                let begin = |length| {
                    Tenure::begin(etcd, lease, asked, length, election.state_version, self.patience)
                };
                won.map(begin).transpose().map_err(os("start the thread that keeps etcd's lease"))
            }
            Err(cause) => Ok(self.suffer(cause).await.map(|()| None)?),
        }
    }

    /// Gives up its lease, so that no standby need wait for that to end.
    pub async fn resign(&mut self) {
        if let Some(lease) = self.lease {
            drop(self.client.revoke(lease).await);
        }
    }

    async fn suffer(&mut self, cause: String) -> Result<(), EtcdError> {
        let (urls, patience) = (self.client.etcd.urls.clone(), self.patience);
        if self.client.is_refused {
            return Err(EtcdError::Refused { urls, cause });
        }
        if self.failing_since.is_none() {
            self.notices.send(Notice::Warning(format!("waiting for etcd at {urls}: {cause}")));
        }
        if self.failing_since.get_or_insert_with(Instant::now).elapsed() > patience {
            return Err(EtcdError::Unreachable { urls, patience, cause });
        }
        tokio::time::sleep(RETRY).await;
        Ok(())
    }
}

fn decode<T: DeserializeOwned>(
    key: &str,
    found: Option<&KeyValue>,
) -> Result<Option<T>, EtcdError> {
    let value = found.map(|found| serde_json::from_slice(&found.value)).transpose();
    value.map_err(|cause| EtcdError::Foreign { key: key.into(), cause })
}
