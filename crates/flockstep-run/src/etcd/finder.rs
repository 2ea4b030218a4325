//! Follows a run's leader, for a worker or a tool.

use std::fmt;
use std::future::pending;
use std::net::SocketAddr;

use tokio::sync::watch;

use super::client::Client;
use super::{Etcd, Leader, RETRY};

#[derive(Debug, Clone)]
pub struct Finder {
    etcd: Etcd,
    seen: watch::Receiver<Seen>,
}

#[derive(Debug)]
struct Seen {
    /// It stands while etcd is out of reach, as that scheduler may still reach it.
    leader: Option<Leader>,
    /// Why there is none.
    absence: String,
}

impl Finder {
    /// It follows on the current runtime, until its last clone is dropped.
    pub fn start(etcd: Etcd) -> Self {
        let (tell, seen) = watch::channel(Seen { leader: None, absence: "etcd is silent".into() });
        let client = Client::new(etcd.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = follow(client, &tell) => {}
                () = tell.closed() => {}
            }
        });
        Self { etcd, seen }
    }

    /// The leader's address, once there is a leader.
    pub async fn address(&self) -> SocketAddr {
        self.leader().await.address
    }

    /// Returns when the present leader, or else the next, leads no more.
    pub async fn deposed(&self) {
        let (leader, mut seen) = (self.leader().await, self.seen.clone());
        drop(seen.wait_for(|seen| seen.leader != Some(leader)).await);
    }

    /// Why no leader is known, if none is.
    pub fn absence(&self) -> Option<String> {
        let seen = self.seen.borrow();
        seen.leader.is_none().then(|| seen.absence.clone())
    }

    async fn leader(&self) -> Leader {
        let mut seen = self.seen.clone();
        let found = seen.wait_for(|seen| seen.leader.is_some()).await.ok().and_then(|s| s.leader);
        match found {
            Some(leader) => leader,
            None => pending().await,
        }
    }
}

impl fmt::Display for Finder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.etcd.fmt(f)
    }
}

async fn follow(mut client: Client, tell: &watch::Sender<Seen>) {
    let key = client.etcd.leader_key();
    loop {
        match client.read([key.clone()]).await {
            Ok(answer) => {
                let [found] = answer.found;
                let leader = found.and_then(|found| serde_json::from_slice(&found.value).ok());
                tell.send_replace(Seen { leader, absence: "no scheduler leads".into() });
                client.watch(key.clone(), answer.revision).await;
            }
            Err(cause) => {
                tell.send_modify(|seen| seen.absence = format!("etcd fails: {cause}"));
                // etcd takes a tenth of a second to check a password.
                tokio::time::sleep(if client.is_refused { 20 * RETRY } else { RETRY }).await;
            }
        }
    }
}
