//! Single calls to etcd. Each has a time limit, and after a failure the next goes to another member.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use flockstep_security::grpc::root_cause;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use super::proto::auth_client::AuthClient;
use super::proto::compare::{Expected, Field};
use super::proto::kv_client::KvClient;
use super::proto::lease_client::LeaseClient;
use super::proto::watch_client::WatchClient;
use super::proto::{
    AuthenticateRequest, Compare, KeyValue, LeaseGrantRequest, LeaseRequest, PutRequest,
    RangeRequest, RequestOp, TxnRequest, WatchCreateRequest, WatchRequest,
};
use super::{Etcd, RETRY, User};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a watch is trusted. A member that is cut off says nothing, and looks like no news. It is
/// long, because the read that follows may wait for such a member while the others have news.
const WATCH_TIME: Duration = Duration::from_secs(30);

pub(super) struct Client {
    pub etcd: Etcd,
    pub timeout: Duration,
    /// Whether the last call failed for its user or password, which another try will not mend.
    pub is_refused: bool,
    member: usize,
    channels: Vec<Option<Channel>>,
}

/// Adds the token of a client that has signed in to each call.
struct Signature(Option<AsciiMetadataValue>);
type Signed = InterceptedService<Channel, Signature>;

impl Interceptor for Signature {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("token", token.clone());
        }
        Ok(request)
    }
}

/// What came of a transaction.
pub(super) struct Answer<const N: usize> {
    pub succeeded: bool,
    /// The revision of the whole store after it.
    pub revision: i64,
    /// The keys that were asked for. They are read only if nothing is written.
    pub found: [Option<KeyValue>; N],
}

pub(super) fn has_version(key: String, version: i64) -> Compare {
    Compare { target: Field::Mod.into(), key, expected: Some(Expected::ModRevision(version)) }
}

pub(super) fn has_lease(key: String, lease: i64) -> Compare {
    Compare { target: Field::Lease.into(), key, expected: Some(Expected::Lease(lease)) }
}

impl Client {
    pub(super) fn new(etcd: Etcd) -> Self {
        let (member, channels) = (etcd.answering.load(Relaxed), vec![None; etcd.endpoints.len()]);
        Self { etcd, timeout: CALL_TIMEOUT, is_refused: false, member, channels }
    }

    /// Reads `keys` at one instant, as a quorum has them.
    pub(super) async fn read<const N: usize>(
        &mut self,
        keys: [String; N],
    ) -> Result<Answer<N>, String> {
        self.transact(TxnRequest { success: reads(keys), ..TxnRequest::default() }).await
    }

    /// Makes the `put` if all of `compare` holds, and reads `keys` if not.
    pub(super) async fn put_if<const N: usize>(
        &mut self,
        compare: [Compare; 2],
        put: PutRequest,
        keys: [String; N],
    ) -> Result<Answer<N>, String> {
        let success = vec![RequestOp { request_put: Some(put), request_range: None }];
        self.transact(TxnRequest { compare: compare.into(), success, failure: reads(keys) }).await
    }

    async fn transact<const N: usize>(&mut self, txn: TxnRequest) -> Result<Answer<N>, String> {
        let call = |channel| async move { KvClient::new(channel).txn(txn).await };
        let answer = self.call(call).await?.into_inner();
        let mut found = answer.responses.into_iter().map(|op| op.response_range?.kvs.pop());
        Ok(Answer {
            succeeded: answer.succeeded,
            revision: answer.header.unwrap_or_default().revision,
            found: std::array::from_fn(|_| found.next().flatten()),
        })
    }

    /// Starts the lease `id`, and says how long it is. etcd has a least length of its own.
    pub(super) async fn grant(&mut self, id: i64, length: Duration) -> Result<Duration, String> {
        let request = LeaseGrantRequest { id, ttl: length.as_secs_f64().ceil() as i64 };
        let call = |channel| async move { LeaseClient::new(channel).lease_grant(request).await };
        Ok(seconds(self.call(call).await?.into_inner().ttl))
    }

    /// Starts the lease `id` over, and says how long it is. That is zero if it has ended.
    pub(super) async fn renew(&mut self, id: i64) -> Result<Duration, String> {
        let call = |channel| async move {
            let request = tokio_stream::once(LeaseRequest { id });
            LeaseClient::new(channel).lease_keep_alive(request).await?.into_inner().message().await
        };
        Ok(seconds(self.call(call).await?.ok_or("it gave no answer")?.ttl))
    }

    pub(super) async fn revoke(&mut self, id: i64) -> Result<(), String> {
        let request = LeaseRequest { id };
        let call = |channel| async move { LeaseClient::new(channel).lease_revoke(request).await };
        self.call(call).await.map(drop)
    }

    /// Returns when `key` may have changed since `revision`, and within [`WATCH_TIME`] anyway. It
    /// asks every member, as the host that took a leader with it may have had one of them, and goes
    /// on with the one that has the news.
    pub(super) async fn watch(&mut self, key: String, revision: i64) {
        let mut watches = JoinSet::new();
        for member in 0..self.channels.len() {
            let changed = changed(self.signed(member), key.clone(), revision);
            watches.spawn(async move { (member, changed.await) });
        }
        let news = async {
            while let Some(Ok((member, result))) = watches.join_next().await {
                let Err(status) = result else { return self.stay_with(member) };
                tracing::debug!(cause = root_cause(&status), "a watch on etcd failed");
                self.channels[member] = None;
            }
            tokio::time::sleep(RETRY).await;
        };
        drop(tokio::time::timeout(WATCH_TIME, news).await);
    }

    fn stay_with(&mut self, member: usize) {
        self.member = member;
        self.etcd.answering.store(member, Relaxed);
    }

    fn channel(&mut self, member: usize) -> Channel {
        let endpoint = &self.etcd.endpoints[member];
        let connect = || endpoint.clone().connect_timeout(self.timeout).connect_lazy();
        self.channels[member].get_or_insert_with(connect).clone()
    }

    fn token(&self) -> MutexGuard<'_, Option<AsciiMetadataValue>> {
        self.etcd.token.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn signed(&mut self, member: usize) -> Signed {
        let token = self.token().clone();
        Signed::new(self.channel(member), Signature(token))
    }

    /// Gets a token, if there is a user and no token.
    async fn sign_in(&mut self) -> Result<(), Status> {
        let user = self.etcd.user.clone().filter(|_| self.token().is_none());
        let Some(User { name, password }) = user else { return Ok(()) };
        let mut auth = AuthClient::new(self.channel(self.member));
        match auth.authenticate(AuthenticateRequest { name, password }).await {
            Ok(answer) => *self.token() = answer.into_inner().token.parse().ok(),
            // It has authentication off.
            Err(status) if status.code() == Code::FailedPrecondition => {}
            Err(status) => return Err(status),
        }
        Ok(())
    }

    async fn call<T, F: Future<Output = Result<T, Status>>>(
        &mut self,
        call: impl FnOnce(Signed) -> F,
    ) -> Result<T, String> {
        let (timeout, was_signed_in) = (self.timeout, self.token().is_some());
        self.is_refused = false;
        let call = async {
            self.sign_in().await?;
            call(self.signed(self.member)).await
        };
        let cause = match tokio::time::timeout(timeout, call).await {
            Ok(Ok(answer)) => {
                self.stay_with(self.member);
                return Ok(answer);
            }
            Ok(Err(status)) => {
                // A token may have run out, but a lack of rights lasts.
                self.is_refused = status.code() == Code::PermissionDenied
                    || (is_denied(&status) && !was_signed_in);
                if is_denied(&status) || is_outdated(&status) {
                    *self.token() = None;
                }
                root_cause(&status)
            }
            Err(_) => "it was silent".into(),
        };
        self.channels[self.member] = None;
        self.member = (self.member + 1) % self.channels.len();
        Err(cause)
    }
}

/// Whether etcd does not know the user, or does not let it do that.
fn is_denied(status: &Status) -> bool {
    // It gives these two a code that other errors have too.
    let known = ["authentication failed", "user name is empty"];
    status.code() == Code::PermissionDenied || known.iter().any(|it| status.message().contains(it))
}

/// Whether the token has ended, as it does after a while, and at any change to users or roles.
fn is_outdated(status: &Status) -> bool {
    let known = ["revision in header is old", "revision of auth store is old"];
    status.code() == Code::Unauthenticated || known.iter().any(|it| status.message().contains(it))
}

/// Returns once `key` has changed since `revision`.
async fn changed(channel: Signed, key: String, revision: i64) -> Result<(), Status> {
    let create_request = Some(WatchCreateRequest { key, start_revision: revision + 1 });
    // The watch lasts only as long as the stream of requests does.
    let requests =
        tokio_stream::once(WatchRequest { create_request }).chain(tokio_stream::pending());
    let mut news = WatchClient::new(channel).watch(requests).await?.into_inner();
    while let Some(news) = news.message().await?.filter(|news| !news.canceled) {
        if !news.events.is_empty() {
            return Ok(());
        }
    }
    Err(Status::cancelled("etcd ended the watch"))
}

fn reads<const N: usize>(keys: [String; N]) -> Vec<RequestOp> {
    let read = |key| RequestOp { request_range: Some(RangeRequest { key }), request_put: None };
    keys.map(read).into()
}

fn seconds(ttl: i64) -> Duration {
    Duration::from_secs(ttl.clamp(0, u32::MAX.into()) as u64)
}

#[cfg(test)]
mod tests {
    use flockstep_testing::soon;
    use tokio::net::TcpListener;

    use super::*;
    use crate::etcd::Certificates;

    #[tokio::test]
    async fn after_a_member_is_silent_the_next_call_goes_to_another() {
        let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let other = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let urls =
            [&silent, &other].map(|member| format!("http://{}", member.local_addr().unwrap()));
        let etcd = Etcd::new(&urls.join(","), "run", &Certificates::default()).unwrap();
        let mut client = Client::new(etcd);
        client.stay_with(0);
        client.timeout = Duration::from_millis(20);
        assert!(soon(client.read(["key".into()])).await.is_err());

        client.timeout = Duration::from_hours(1);
        tokio::select! {
            _ = client.read(["key".into()]) => panic!("neither member answers"),
            dialled = soon(other.accept()) => drop(dialled.unwrap()),
        }
    }
}
