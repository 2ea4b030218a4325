//! The rules of membership that hold whether a scheduler trains or serves jobs.

use std::time::Duration;

use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::Registration;
use flockstep_core::{Revision, RunId};

/// Why `new` is no worker of `run`, if it is not. `namesake` is the address and the process of the
/// member that has its id.
pub(crate) fn stranger(
    new: &Registration,
    run: RunId,
    namesake: Option<(Peer, u32)>,
) -> Option<String> {
    if new.run != run {
        return Some(format!("it belongs to run {}, and this is run {run}", new.run));
    }
    let (peer, pid) = namesake.filter(|&old| old != (new.peer, new.pid))?;
    Some(format!("{} is already process {pid} at {}", peer.id, peer.address))
}

/// How the revision of `new` differs from `ours`, other than in the `allowed` keys.
pub(crate) fn differences(
    new: &Registration,
    ours: Option<&Revision>,
    allowed: &[String],
) -> Vec<String> {
    let found = ours.into_iter().flat_map(|ours| ours.differences(&new.revision, allowed));
    found.map(|difference| difference.to_string()).collect()
}

/// Why a member is evicted that has not been heard for `timeout`.
pub(crate) fn silence(timeout: Duration) -> String {
    format!("it was silent for {timeout:?} (--heartbeat-timeout)")
}
