//! Decides on each call, before its body is read.
//!
//! Invariants:
//! - The secret itself is taken inside TLS only, so no client that works sends it in clear.
//! - A challenge belongs to one connection, so a proof that is overheard opens no other.

use std::sync::Arc;

use tonic::{Request, Status};

use super::admission::Ticket;
use crate::Secret;
use crate::secret::{hex, same};

const CHALLENGE: &str = "flockstep-challenge";
const PROOF: &str = "flockstep-proof";
const PREFIX: &[u8] = b"flockstep-grpc:";

/// The other end of a connection.
#[derive(Debug)]
pub(super) struct Caller {
    pub(super) ticket: Ticket,
    /// What each of its calls must prove, if anything.
    pub(super) demand: Option<Demand>,
}

#[derive(Debug)]
pub(super) struct Demand {
    pub(super) secret: Secret,
    pub(super) challenge: String,
    pub(super) encrypted: bool,
}

pub(super) fn guard(request: Request<()>) -> Result<Request<()>, Status> {
    let caller = request.extensions().get::<Arc<Caller>>();
    let caller = caller.ok_or_else(|| Status::internal("the call has no connection"))?;
    if let Some(demand) = &caller.demand {
        demand.check(&request).map_err(|cause| {
            let mut status = Status::unauthenticated(cause);
            let challenge = demand.challenge.parse().expect("it is hexadecimal");
            status.metadata_mut().insert(CHALLENGE, challenge);
            status
        })?;
    }
    caller.ticket.admit();
    Ok(request)
}

impl Demand {
    fn check(&self, request: &Request<()>) -> Result<(), &'static str> {
        let header = |name| request.metadata().get(name).map(|value| value.as_bytes());
        let bearer = header("authorization").and_then(|value| value.strip_prefix(b"Bearer "));
        let is_right = match (header(PROOF), bearer, self.encrypted) {
            (Some(proof), ..) => {
                let expected = self.secret.sign(&[PREFIX, self.challenge.as_bytes()]);
                let is_right = same(proof, hex(expected.as_ref()).as_bytes());
                let cause = "the proof is of another secret, or of another connection's challenge";
                return is_right.then_some(()).ok_or(cause);
            }
            (None, Some(secret), true) => same(secret, self.secret.expose().as_bytes()),
            (None, None, true) => return Err("send the run's secret as `authorization: Bearer`"),
            (None, _, false) => {
                return Err("this port has no TLS, so never send it the run's secret; \
                            answer `flockstep-challenge` in `flockstep-proof`");
            }
        };
        is_right.then_some(()).ok_or("that is not the run's secret")
    }
}
