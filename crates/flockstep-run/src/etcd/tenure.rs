//! One scheduler's time as the leader.
//!
//! A thread of its own renews the lease and writes the state, because the scheduler's thread blocks
//! while it makes things durable.

use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc as blocking};
use std::time::{Duration, Instant};

use flockstep_core::Event;
use tokio::sync::{mpsc, watch};

use super::client::{Client, has_lease, has_version};
use super::proto::PutRequest;
use super::{Etcd, RETRY, State};
use crate::run_dir::{Fence, Guard, Record, RunDirError};

/// The share of a lease that its holder counts on. The rest allows for clocks of different speeds.
const TRUSTED: f64 = 0.9;
/// etcd takes 1.5 MiB in one request by default. This leaves room for a patch and an ending.
const MAX_RECORD_BYTES: usize = 1 << 20;

/// The right to act as the run's scheduler. Dropping its last clone stops the renewals.
#[derive(Debug, Clone)]
pub struct Tenure {
    hold: Arc<watch::Sender<Hold>>,
    writes: mpsc::Sender<Write>,
}

#[derive(Debug)]
struct Hold {
    until: Instant,
    /// The lease is not renewed after this, so a scheduler that is stuck gives way.
    sign_by: Instant,
    /// Why the lease was last not renewed.
    trouble: Option<String>,
}

type Write = (Vec<u8>, blocking::SyncSender<()>);

/// What says whether a scheduler may still write to `dir`: its tenure, or else the directory's lease.
pub fn fence(dir: &Path, tenure: Option<Tenure>) -> Box<dyn Fence + Send + Sync> {
    if tenure.is_some() { Box::new(tenure) } else { Box::new(Guard::new(dir)) }
}

/// With no election, the directory's lock is enough.
impl Fence for Option<Tenure> {
    fn check(&self) -> Result<(), RunDirError> {
        self.as_ref().map_or(Ok(()), Tenure::check)
    }

    fn has_rivals(&self) -> bool {
        self.is_some()
    }
}

impl Tenure {
    /// The tenure of `lease`, which has `length` from when it was `asked` for.
    pub(super) fn begin(
        etcd: Etcd,
        lease: i64,
        asked: Instant,
        length: Duration,
        state_version: i64,
        first_sign: Duration,
    ) -> io::Result<Self> {
        let (until, sign_by) = (asked + length.mul_f64(TRUSTED), asked + first_sign.max(length));
        let hold = Arc::new(watch::Sender::new(Hold { until, sign_by, trouble: None }));
        let (writes, written) = mpsc::channel(1);
        let renewer = Renewer { etcd, lease, length, hold: Arc::clone(&hold) };
        let (started, start) = blocking::sync_channel(1);
        // The runtime is made on the thread, as it may not be dropped in an async context.
        std::thread::Builder::new().name("flockstep-etcd".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    drop(started);
                    runtime.block_on(renewer.keep(written, state_version));
                }
                Err(error) => drop(started.send(error)),
            }
        })?;
        start.recv().map_or(Ok(Self { hold, writes }), Err)
    }

    /// Why it is over, if it is.
    pub fn check(&self) -> Result<(), RunDirError> {
        let hold = self.hold.borrow();
        if Instant::now() < hold.until {
            return Ok(());
        }
        let why = hold.trouble.as_deref().unwrap_or("its lease was not renewed in time");
        Err(RunDirError::Deposed(why.into()))
    }

    pub async fn lapsed(&self) {
        lapsed(&self.hold).await;
    }

    /// A sign of life. The next must come `within` this time.
    pub fn sign(&self, within: Duration) {
        self.hold.send_modify(|hold| hold.sign_by = Instant::now() + within);
    }

    /// Whether etcd could hold one more patch beside `record`.
    pub(crate) fn has_room(record: &Record) -> bool {
        serde_json::to_vec(record).is_ok_and(|bytes| bytes.len() < MAX_RECORD_BYTES)
    }

    /// Makes the run's state durable in etcd. It blocks for a lease at most, and if it fails the
    /// tenure is over.
    pub fn write(&self, record: &Record, ended: Option<&Event>) -> Result<(), RunDirError> {
        let state = serde_json::to_vec(&State { record: record.clone(), ended: ended.cloned() });
        let state = state.map_err(|error| RunDirError::Deposed(error.to_string()))?;
        let (done, answer) = blocking::sync_channel(1);
        drop(self.writes.try_send((state, done)));
        answer.recv().or_else(|_| {
            self.hold.send_modify(|hold| hold.until = hold.until.min(Instant::now()));
            self.check()
        })
    }
}

async fn lapsed(hold: &watch::Sender<Hold>) {
    let mut hold = hold.subscribe();
    loop {
        let until = hold.borrow_and_update().until;
        if Instant::now() >= until {
            return;
        }
        drop(tokio::time::timeout_at(until.into(), hold.changed()).await);
    }
}

struct Renewer {
    etcd: Etcd,
    lease: i64,
    length: Duration,
    hold: Arc<watch::Sender<Hold>>,
}

impl Renewer {
    async fn keep(self, mut writes: mpsc::Receiver<Write>, state_version: i64) {
        tokio::select! {
            () = self.renew() => {}
            () = self.write(&mut writes, state_version) => {}
            () = lapsed(&self.hold) => {}
        }
        self.hold.send_modify(|hold| hold.until = hold.until.min(Instant::now()));
    }

    fn client(&self) -> Client {
        let mut client = Client::new(self.etcd.clone());
        // There must be time to try another member.
        client.timeout = client.timeout.min(self.length / 3);
        client
    }

    fn note(&self, trouble: impl Into<String>) {
        self.hold.send_modify(|hold| hold.trouble = Some(trouble.into()));
    }

    async fn renew(&self) {
        let (mut client, mut pause) = (self.client(), self.length / 4);
        loop {
            tokio::time::sleep(pause).await;
            let asked = Instant::now();
            if asked > self.hold.borrow().sign_by {
                return self.note("it was stuck for longer than --heartbeat-timeout");
            }
            // A member renews leases without a quorum, so the key is read through one too.
            let renewed = async {
                let length = client.renew(self.lease).await?;
                let [leader] = client.read([self.etcd.leader_key()]).await?.found;
                let is_ours = leader.is_some_and(|leader| leader.lease == self.lease);
                Ok::<_, String>(Some(length).filter(|length| is_ours && !length.is_zero()))
            };
            pause = match renewed.await {
                Ok(Some(length)) => {
                    self.hold.send_modify(|hold| {
                        if Instant::now() < hold.until {
                            (hold.until, hold.trouble) = (asked + length.mul_f64(TRUSTED), None);
                        }
                    });
                    self.length / 4
                }
                Ok(None) => return self.note("etcd has ended its lease"),
                Err(cause) => {
                    self.note(format!("etcd did not renew its lease: {cause}"));
                    RETRY
                }
            };
        }
    }

    async fn write(&self, writes: &mut mpsc::Receiver<Write>, mut version: i64) {
        let (mut client, key) = (self.client(), self.etcd.state_key());
        while let Some((value, done)) = writes.recv().await {
            let deadline = Instant::now() + self.length;
            let answer = loop {
                let ours = [
                    has_lease(self.etcd.leader_key(), self.lease),
                    has_version(key.clone(), version),
                ];
                let put = PutRequest { key: key.clone(), value: value.clone(), lease: 0 };
                match client.put_if(ours, put, [key.clone()]).await {
                    Ok(answer) => break answer,
                    Err(cause) => {
                        self.note(format!("etcd did not record the run's state: {cause}"))
                    }
                }
                if Instant::now() > deadline {
                    return;
                }
                tokio::time::sleep(RETRY).await;
            };
            version = match answer.found {
                _ if answer.succeeded => answer.revision,
                // An earlier try went through, and its answer was lost.
                [Some(found)] if found.value == value && found.mod_revision > version => {
                    found.mod_revision
                }
                _ => return self.note("etcd has ended its lease"),
            };
            done.send(()).ok();
        }
    }
}
