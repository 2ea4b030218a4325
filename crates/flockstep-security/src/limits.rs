//! What every port allows. Each counts for one port.

use std::time::Duration;

/// How long a connection has to prove itself, from when it is accepted.
pub const AUTHENTICATE_WITHIN: Duration = Duration::from_secs(10);

/// The most connections that have yet to prove themselves. One more closes the oldest, so idle
/// ones keep nobody out.
pub const MAX_STRANGERS: usize = 256;

/// The most connections. Any more are turned away.
pub const MAX_CONNECTIONS: usize = 8192;

/// The most gRPC calls at once on one connection. Any more wait at the client.
pub const MAX_CALLS: u32 = 256;
