//! The settings of an endpoint.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use flockstep_core::config::Transport;
use flockstep_core::{RunId, WorkerId};
use flockstep_security::Security;

use crate::Policy;

/// The settings of one endpoint. Only `run`, `security` and `compress_above` must be the same on
/// its peers.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CommConfig {
    /// Endpoints of different runs refuse each other.
    pub run: RunId,
    /// This worker. No other in the run may have the same id.
    pub id: WorkerId,
    /// Where to listen. The default is a free port on loopback.
    pub listen: SocketAddr,
    /// The address that peers should dial, if it is not that of `listen`.
    pub advertise: Option<IpAddr>,
    /// The port that peers should dial, if another is forwarded to that of `listen`.
    pub advertise_port: Option<u16>,
    /// What peers must prove. The default asks nothing, and may listen on loopback only.
    pub security: Security,
    /// How tensors travel.
    pub transport: Transport,
    /// How long a peer may be silent while a task needs it. The default is 10 s.
    pub link_timeout: Duration,
    /// Which task goes first.
    pub policy: Policy,
    /// The most tasks that run at once. Critical tasks, probes and tree reductions do not count.
    pub concurrency_limit: Option<NonZeroUsize>,
    /// The most unfinished tasks, from 1 to 65,536. The default is 1,024.
    pub queue_limit: usize,
    /// The most bytes of tensors sent in a second, over all links together.
    pub bandwidth_limit: Option<NonZeroU64>,
    /// A tensor of no more bytes than this is never compressed. The default is 4 KiB.
    pub compress_above: usize,
    /// The most that a peer may send to a `Receive`, which names no size. The default is 1 TiB.
    pub max_receive_bytes: usize,
    /// The most memory for what int8 rounding has lost: an `f32` for each element of each tensor.
    /// Beyond it, the tensor that was reduced longest ago loses its feedback. The default is 4 GiB.
    pub max_residual_bytes: usize,
    /// How long a thread in `wait` polls with nothing to do before it sleeps. The default is
    /// 200 µs. The endpoint's own thread never polls.
    pub spin: Duration,
}

impl CommConfig {
    /// The default settings for worker `id` of `run`.
    pub fn new(run: RunId, id: WorkerId) -> Self {
        Self {
            run,
            id,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            advertise_port: None,
            security: Security::default(),
            transport: Transport::Auto,
            link_timeout: Duration::from_secs(10),
            policy: Policy::default(),
            concurrency_limit: None,
            queue_limit: 1024,
            bandwidth_limit: None,
            compress_above: 4 << 10,
            max_receive_bytes: 1 << 40,
            max_residual_bytes: 4 << 30,
            spin: Duration::from_micros(200),
        }
    }
}
