//! What a process asks of its connections.

use std::net::{IpAddr, SocketAddr};

use crate::{HandshakeError, Secret, SecurityError, Tls, user};

/// What a process asks of the other end of each connection, and where it may listen. Both ends
/// must ask the same. Clones are cheap.
///
/// The default asks that the other end be this user's or root's. Only the kernel can vouch for that,
/// so it may listen on loopback only.
#[derive(Debug, Clone, Default)]
pub struct Security(Mode);

#[derive(Debug, Clone, Default)]
enum Mode {
    #[default]
    Loopback,
    Insecure,
    Secret(Secret),
    Tls(Secret, Tls),
}

impl Security {
    /// Asks nothing, and may listen anywhere. Whoever reaches a port can take over the run.
    pub fn insecure() -> Self {
        Self(Mode::Insecure)
    }

    /// Both ends prove `secret` when they connect. What follows is neither encrypted nor signed.
    pub fn with_secret(secret: Secret) -> Self {
        Self(Mode::Secret(secret))
    }

    /// Both ends show a certificate and prove `secret`, and what follows is encrypted.
    pub fn with_tls(secret: Secret, tls: Tls) -> Self {
        Self(Mode::Tls(secret, tls))
    }

    /// Fails if a port on `address` would be open to other hosts and nobody has asked for that.
    pub fn check_listen(&self, address: IpAddr) -> Result<(), SecurityError> {
        match self.0 {
            Mode::Loopback if !address.to_canonical().is_loopback() => {
                Err(SecurityError::Exposed(address))
            }
            _ => Ok(()),
        }
    }

    /// Under the default, fails if the `peer` end of a connection on loopback is another user's.
    /// The end that dials asks once it has been answered, as the socket has no owner before.
    pub fn check_user(&self, own: SocketAddr, peer: SocketAddr) -> Result<(), HandshakeError> {
        let on_loopback = [own, peer].iter().any(|end| end.ip().to_canonical().is_loopback());
        match self.0 {
            Mode::Loopback if on_loopback => user::check(own, peer),
            _ => Ok(()),
        }
    }

    /// The secret, if it has one.
    pub fn secret(&self) -> Option<&Secret> {
        match &self.0 {
            Mode::Loopback | Mode::Insecure => None,
            Mode::Secret(secret) | Mode::Tls(secret, _) => Some(secret),
        }
    }

    /// Whether connections are encrypted.
    pub fn has_tls(&self) -> bool {
        self.tls().is_some()
    }

    /// Whether it is [`Security::insecure`].
    pub fn is_insecure(&self) -> bool {
        matches!(self.0, Mode::Insecure)
    }

    /// The same but for TLS, for a socket that never leaves its host. Only `flockstep-comm` has one.
    #[must_use]
    pub fn without_tls(&self) -> Self {
        self.secret().map_or_else(|| self.clone(), |secret| Self::with_secret(secret.clone()))
    }

    pub(crate) fn tls(&self) -> Option<&Tls> {
        match &self.0 {
            Mode::Tls(_, tls) => Some(tls),
            _ => None,
        }
    }
}
