//! Single calls to etcd. Each has a time limit, and after a failure the next goes to another member.

use std::time::Duration;

use tokio_stream::StreamExt;
use tonic::Status;
use tonic::transport::Channel;

use super::proto::compare::{Expected, Field};
use super::proto::kv_client::KvClient;
use super::proto::lease_client::LeaseClient;
use super::proto::watch_client::WatchClient;
use super::proto::{
    Compare, KeyValue, LeaseGrantRequest, LeaseRequest, PutRequest, RangeRequest, RequestOp,
    TxnRequest, WatchCreateRequest, WatchRequest,
};
use super::{Etcd, RETRY};
use crate::rpc::root_cause;

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a watch is trusted. A member that is cut off says nothing, and looks like no news.
const WATCH_TIME: Duration = Duration::from_secs(5);

pub(super) struct Client {
    pub etcd: Etcd,
    pub timeout: Duration,
    member: usize,
    channel: Option<Channel>,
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
        let member = fastrand::usize(..etcd.endpoints.len());
        Self { etcd, timeout: CALL_TIMEOUT, member, channel: None }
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
        let answer = self.call(self.timeout, call).await?.into_inner();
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
        Ok(seconds(self.call(self.timeout, call).await?.into_inner().ttl))
    }

    /// Starts the lease `id` over, and says how long it is. That is zero if it has ended.
    pub(super) async fn renew(&mut self, id: i64) -> Result<Duration, String> {
        let call = |channel| async move {
            let request = tokio_stream::once(LeaseRequest { id });
            LeaseClient::new(channel).lease_keep_alive(request).await?.into_inner().message().await
        };
        Ok(seconds(self.call(self.timeout, call).await?.ok_or("it gave no answer")?.ttl))
    }

    pub(super) async fn revoke(&mut self, id: i64) -> Result<(), String> {
        let request = LeaseRequest { id };
        let call = |channel| async move { LeaseClient::new(channel).lease_revoke(request).await };
        self.call(self.timeout, call).await.map(drop)
    }

    /// Returns when `key` may have changed since `revision`, and within [`WATCH_TIME`] anyway.
    pub(super) async fn watch(&mut self, key: String, revision: i64) {
        let create_request = Some(WatchCreateRequest { key, start_revision: revision + 1 });
        // The watch lasts only as long as the stream of requests does.
        let requests =
            tokio_stream::once(WatchRequest { create_request }).chain(tokio_stream::pending());
        let changed = |channel| async move {
            let mut news = WatchClient::new(channel).watch(requests).await?.into_inner();
            while let Some(news) = news.message().await?.filter(|news| !news.canceled) {
                if !news.events.is_empty() {
                    return Ok(());
                }
            }
            Err(Status::cancelled("etcd ended the watch"))
        };
        let quiet = |channel| async move {
            tokio::time::timeout(WATCH_TIME, changed(channel)).await.unwrap_or(Ok(()))
        };
        if let Err(cause) = self.call(2 * WATCH_TIME, quiet).await {
            tracing::debug!(cause, "a watch on etcd failed");
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn call<T, F: Future<Output = Result<T, Status>>>(
        &mut self,
        limit: Duration,
        call: impl FnOnce(Channel) -> F,
    ) -> Result<T, String> {
        let endpoint = &self.etcd.endpoints[self.member];
        let connect = || endpoint.clone().connect_timeout(self.timeout).connect_lazy();
        let channel = self.channel.get_or_insert_with(connect).clone();
        let cause = match tokio::time::timeout(limit, call(channel)).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => root_cause(&status),
            Err(_) => "it was silent".into(),
        };
        (self.member, self.channel) = ((self.member + 1) % self.etcd.endpoints.len(), None);
        Err(cause)
    }
}

fn reads<const N: usize>(keys: [String; N]) -> Vec<RequestOp> {
    let read = |key| RequestOp { request_range: Some(RangeRequest { key }), request_put: None };
    keys.map(read).into()
}

fn seconds(ttl: i64) -> Duration {
    Duration::from_secs(ttl.clamp(0, u32::MAX.into()) as u64)
}
